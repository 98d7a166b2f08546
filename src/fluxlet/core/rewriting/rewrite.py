"""Applying the registered rules to a jaxpr, and to the bodies of its calls, loops and branches."""

import collections
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, primitives

from fluxlet._jax_internals import edited, open_jaxpr
from fluxlet.core.rewriting.graph import Graph, Kind, Node, Replacement, kind_of

Rule = Callable[[Node, Graph], Replacement | None]
AnyJaxpr = TypeVar("AnyJaxpr", Jaxpr, ClosedJaxpr)

_RULES: dict[Kind, list[Rule]] = collections.defaultdict(list)

# The jaxprs of other primitives are scalar functions, or have derivatives of their own.
_WITH_BODIES = {
    primitives.closed_call_p,
    primitives.cond_p,
    primitives.jit_p,
    primitives.remat_p,
    primitives.scan_p,
    primitives.while_p,
}

# A body that many layers share must stay shared, so that JAX lowers it once. None means unchanged.
_bodies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def rewriting_is_on() -> bool:
    return os.environ.get("FLUXLET_REWRITE") != "0"


def rule(*kinds: Kind) -> Callable[[Rule], Rule]:
    """Register a function that may replace nodes of these kinds. Earlier rules are asked first."""

    def register(function: Rule) -> Rule:
        for kind in kinds:
            _RULES[kind].append(function)
        return function

    return register


def rewritten(jaxpr: AnyJaxpr) -> AnyJaxpr:
    """`jaxpr` after the pass, with the same inputs and outputs; itself if no rule applies."""
    graph = Graph(open_jaxpr(jaxpr))
    for equation in jaxpr.eqns:
        if equation.primitive in _WITH_BODIES:
            equation = _with_rewritten_bodies(equation)
        position = graph.add(equation)
        if kind_of(equation) in _RULES:
            _apply_rules(Node(equation, position), graph)
    equations = graph.equations()
    return jaxpr if _are_same(equations, jaxpr.eqns) else edited(jaxpr, eqns=equations)


def _apply_rules(node: Node, graph: Graph) -> None:
    for candidate in _RULES.get(node.kind, ()):
        if replacement := candidate(node, graph):
            return _apply_rules(graph.replace(node, replacement), graph)


def _with_rewritten_bodies(equation: JaxprEqn) -> JaxprEqn:
    params = {name: _body(value) for name, value in equation.params.items()}
    same = _are_same(params.values(), equation.params.values())
    return equation if same else equation.replace(params=params)


def _body(value: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], Jaxpr | ClosedJaxpr):
        branches = tuple(map(_body, value))
        return value if _are_same(branches, value) else branches
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _bodies:
        result = rewritten(value)  # type: ignore[type-var]
        _bodies[value] = None if result is value else result
    return _bodies[value] or value


def _are_same(these: Any, those: Any) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))

"""Walking a jaxpr, and the two kinds of rule that turn an equation into ONNX.

A *direct* rule adds nodes to the graph. A *rewrite* is a JAX function of the equation's operands
and parameters, in simpler operations or in `node`s, which is traced and translated in its turn. A
kernel or an Operation is rewritten as its own definition, unless it has a `named` rewrite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import jax
from jax.extend.core import Literal, Primitive

from fluxlet._jax_internals import AnyJaxpr, ArrayType, open_jaxpr, without_dead_code
from fluxlet.core.rewriting.operation import keeping_operations
from fluxlet.io.export.onnx.graph import Graph, Shape, Untranslatable, Value, computed_as, typed
from fluxlet.io.export.tracing import keeping_width

Rule = TypeVar("Rule", bound=Callable[..., Any])

_ENTRYWISE = ("Gelu", "Relu", "Sigmoid")
"""Nodes that run in any layout, and so in that of the convolution before them."""

_DIRECT: dict[str, Callable[..., Value | Sequence[Value]]] = {}
_REWRITES: dict[str, Callable[..., Any]] = {}
_NAMED: dict[str, Callable[..., Any]] = {}
_SPECIAL: dict[str, tuple[Callable[["Equation"], bool], Callable[..., Any]]] = {}


class Atom(Protocol):
    """A variable or a literal."""

    aval: ArrayType


class Equation(Protocol):
    """One of JAX's, whose operands and results are known to be arrays."""

    primitive: Primitive
    params: dict[str, Any]
    invars: Sequence[Atom]
    outvars: Sequence[Atom]


def _registering(table: dict[str, Any], *names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names, rule))
        return rule

    return register


direct = functools.partial(_registering, _DIRECT)
"""For `rule(graph, equation, *values)`, by the names of primitives."""

rewrite = functools.partial(_registering, _REWRITES)
"""For `rule(*arrays, **parameters)`, by the names of primitives."""

named = functools.partial(_registering, _NAMED)
"""For `rule(*arguments, **options)`, by the names of kernels and Operations. None declines."""


def instead(name: str, *, when: Callable[[Equation], bool]) -> Callable[[Rule], Rule]:
    """For a rewrite that takes the place of the primitive's direct rule in some equations."""

    def register(rule: Rule) -> Rule:
        _SPECIAL[name] = when, rule
        return rule

    return register


def translate(graph: Graph, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
    body = without_dead_code(open_jaxpr(jaxpr))
    constants = dict(zip(open_jaxpr(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=True))
    values = dict(zip(body.invars, inputs, strict=True))

    def read(atom: Any) -> Value:
        if not isinstance(atom, Literal) and atom in values:
            return values[atom]
        dtype = cast(Atom, atom).aval.dtype
        computed_as(dtype)  # NumPy could not even hold a random key.
        return graph.constant(atom.val if isinstance(atom, Literal) else constants[atom], dtype)

    equation: Any
    for equation in body.eqns:
        try:
            results = _results(graph, equation, list(map(read, equation.invars)))
            for variable, result in zip(equation.outvars, results, strict=True):
                values[variable] = typed(result, variable.aval)
        except Untranslatable as error:
            error.equations.insert(0, equation)
            raise
    return list(map(read, body.outvars))


def _results(graph: Graph, equation: Equation, inputs: list[Value]) -> Sequence[Value]:
    name, kinds = equation.primitive.name, [variable.aval for variable in equation.outvars]
    if kinds and all(0 in kind.shape for kind in kinds):
        # ONNX Runtime takes a broadcast from 1 to 0 for one that does nothing, and removes it.
        return [graph.empty(kind.shape, kind.dtype) for kind in kinds]
    if name in _SPECIAL and _SPECIAL[name][0](equation):
        return _rewritten(graph, _SPECIAL[name][1], equation, inputs)
    if name in _DIRECT:
        results = _DIRECT[name](graph, equation, *inputs)
        return [results] if isinstance(results, Value) else results
    if name not in _REWRITES:
        raise Untranslatable("ONNX has no counterpart of it")
    return _rewritten(graph, _REWRITES[name], equation, inputs)


def _rewritten(
    graph: Graph, rule: Callable[..., Any], equation: Equation, inputs: Sequence[Value]
) -> list[Value]:
    kinds = [ArrayType(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    every_kind = [*kinds, *(variable.aval for variable in equation.outvars)]
    with keeping_width(every_kind), keeping_operations():
        jaxpr = jax.make_jaxpr(lambda *arrays: rule(*arrays, **equation.params))(*kinds)
    results = translate(graph, jaxpr, inputs)
    return [graph.cast(x, v.aval.dtype) for x, v in zip(results, equation.outvars, strict=True)]


@rewrite("fluxlet_operation")
def _operation(*arrays: jax.Array, call: Any) -> Any:
    results = _by_name(call.operation.name, call.structure.unflatten(arrays), call.options)
    return call(*arrays) if results is None else results


@rewrite("fluxlet_kernel")
def _kernel(*arrays: jax.Array, function: Any) -> Any:
    results = _by_name(function.kernel.name, function.by_position(arrays), function.options)
    return function(*arrays) if results is None else results


def _by_name(name: str, arguments: Sequence[Any], options: Any) -> Any:
    return _NAMED[name](*arguments, **dict(options)) if name in _NAMED else None


_node_p = Primitive("onnx_node")
_node_p.def_abstract_eval(lambda *_, kind, **__: kind)


def node(
    name: str, *inputs: Any, shape: Shape | None = None, dtype: Any = None, **attributes: Any
) -> jax.Array:
    """In a rewrite, one of ONNX's operators. An input that is a tuple of sizes becomes int64.

    By default the result has the shape and the dtype of the first input.
    """
    kind = ArrayType(
        inputs[0].shape if shape is None else tuple(shape),
        inputs[0].dtype if dtype is None else dtype,
    )
    sizes = tuple(x if isinstance(x, tuple) else None for x in inputs)
    arrays = [x for x in inputs if not isinstance(x, tuple)]
    return _node_p.bind(*arrays, name=name, kind=kind, sizes=sizes, given=tuple(attributes.items()))


@direct("onnx_node")
def _node(graph: Graph, equation: Equation, *values: Value) -> Value:
    arrays, params = iter(values), equation.params
    inputs = [next(arrays) if s is None else graph.sizes.vector(s) for s in params["sizes"]]
    if params["name"] in _ENTRYWISE and inputs[0] in graph.transposes:
        source, order = graph.transposes[inputs[0]]
        return graph.transposed(graph.op(params["name"], source, **dict(params["given"])), order)
    return graph.op(params["name"], *inputs, **dict(params["given"]))

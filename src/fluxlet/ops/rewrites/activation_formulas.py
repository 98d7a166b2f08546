"""Recognising GELU and swish where they are written out, as `jax.nn.gelu` and many users do.

Each is `x * (a + b * gate(p(x)))`. A product is multiplied out as a polynomial in x and in its one
gate, so the order of its factors does not matter, and its coefficients are compared with theirs.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, primitives
from numpy.polynomial import Polynomial

from fluxlet._jax_internals import is_call_of
from fluxlet.core import Graph, Node, Replacement, Value, rule
from fluxlet.ops.activations import OPERATIONS
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT

_X, _ZERO = Polynomial([0, 1]), Polynomial([0])
_ROOT_HALF = math.sqrt(0.5)

# For each gate: the activation, the gate's argument, and the terms without the gate and with it.
_FORMULAS = {
    lax.logistic_p: ("swish", _X, _ZERO, _X),
    lax.erf_p: ("gelu_erf", _ROOT_HALF * _X, _X / 2, _X / 2),
    lax.erfc_p: ("gelu_erf", -_ROOT_HALF * _X, _ZERO, _X / 2),
    lax.tanh_p: ("gelu_tanh", math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3), _X / 2, _X / 2),
}
_JOINS = (lax.mul_p, lax.div_p, lax.add_p, lax.convert_element_type_p)
_MOST_STEPS = 20

Terms = tuple[Polynomial, Polynomial]
"""`first(x) + second(x) * gate`."""


@rule(lax.mul_p, lax.div_p)
def formula_as_activation(node: Node, graph: Graph) -> Replacement | None:
    kind = node.outputs[0].aval
    if kind.dtype not in EVERY_FLOAT or kind.weak_type or kind.ndim < 2:
        return None
    if not any(_gate_of(source) for _, source in _ancestors(node, graph, 4) if source):
        return None
    for x, _ in _ancestors(node, graph, 2):
        if x.aval == kind and (name := (reader := _Reader(graph, x)).activation_at(node)):
            return Replacement(OPERATIONS[name], (x,), {}, drops=tuple(reader.steps))
    return None


def _ancestors(node: Node, graph: Graph, depth: int) -> Iterator[tuple[Value, Node | None]]:
    for value in node.inputs:
        yield value, (source := graph.source(value))
        if depth > 1 and source and source.kind in _JOINS:
            yield from _ancestors(source, graph, depth - 1)


def _gate_of(node: Node) -> Any:
    if node.kind is primitives.jit_p and len(node.inputs) == len(node.outputs) == 1:
        return is_call_of(node.equation, jax.nn.sigmoid) and lax.logistic_p
    return node.kind in _FORMULAS and node.kind


class _OtherFormulaError(Exception):
    pass


class _Reader:
    """Multiplies out what is computed from `x` and numbers, and notes its `steps`."""

    def __init__(self, graph: Graph, x: Value) -> None:
        self.graph, self.x, self.dtype = graph, x, x.aval.dtype  # type: ignore[attr-defined]
        self.steps: list[Node] = []
        self.gates: list[tuple[Any, Polynomial]] = []

    def activation_at(self, node: Node) -> str | None:
        try:
            terms = self._result(node)
        except _OtherFormulaError:
            return None
        if len(self.gates) != 1:
            return None
        gate, argument = self.gates[0]
        name, *expected = _FORMULAS[gate]
        return name if all(map(self._is_close, (argument, *terms), expected)) else None

    def _is_close(self, found: Polynomial, expected: Polynomial) -> bool:
        # Constants are rounded to the array's type, or typed to seven digits.
        found, tolerance = found.trim(), max(float(jnp.finfo(self.dtype).eps), 1e-6)
        return len(found) == len(expected) and np.allclose(found.coef, expected.coef, tolerance, 0)

    def _terms(self, value: Value) -> Terms:
        if value is self.x:
            return _X, _ZERO
        if (
            isinstance(value, Literal)
            and np.ndim(value.val) == 0
            and not np.iscomplexobj(value.val)
        ):
            return Polynomial([float(value.val)]), _ZERO
        source = self.graph.source(value)
        if not source or len(self.steps) == _MOST_STEPS:
            raise _OtherFormulaError
        self.steps.append(source)
        return self._result(source)

    def _ungated(self, value: Value, *, is_number: bool = False) -> Polynomial:
        plain, gated = self._terms(value)
        if gated.coef.any() or (is_number and (len(plain) > 1 or not plain.coef[0] > 0)):
            raise _OtherFormulaError
        return plain

    def _result(self, node: Node) -> Terms:
        kind, inputs = node.kind, node.inputs
        if gate := _gate_of(node):
            self.gates.append((gate, self._ungated(inputs[0])))
            return _ZERO, _ZERO + 1
        is_cast = kind is lax.convert_element_type_p
        if is_cast and node.options["new_dtype"] in (self.dtype, np.float32):
            return self._terms(inputs[0])
        if kind is lax.neg_p:
            return -self._ungated(inputs[0]), _ZERO
        if kind is lax.integer_pow_p and 0 < node.options["y"] <= 3:
            return self._ungated(inputs[0]) ** node.options["y"], _ZERO
        if kind is lax.sqrt_p:
            return Polynomial(np.sqrt(self._ungated(inputs[0], is_number=True).coef)), _ZERO
        is_arithmetic = kind in (lax.add_p, lax.mul_p, lax.div_p)
        if not is_arithmetic or not jnp.issubdtype(node.outputs[0].aval.dtype, jnp.floating):
            raise _OtherFormulaError
        a, b = self._terms(inputs[0])
        if kind is lax.div_p:
            divisor = self._ungated(inputs[1], is_number=True).coef[0]
            return a / divisor, b / divisor
        # A gate that is read twice counts as two, so no product here has its square.
        c, d = self._terms(inputs[1])
        return (a + c, b + d) if kind is lax.add_p else (a * c, a * d + b * c)

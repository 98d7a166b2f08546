"""Rules for arithmetic, comparisons and casts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlet.io.export.onnx.graph import Graph, Value, is_narrow
from fluxlet.io.export.onnx.translation import Equation, direct, node, rewrite
from fluxlet.ops.dtypes import widened

_SAME_NAME = "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log mul neg"
_OPERATORS = {
    name: name.title() for name in f"{_SAME_NAME} sign sin sinh sqrt sub tan tanh".split()
}
_OPERATORS |= {"add_any": "Add", "eq": "Equal"}
_ORDERS = {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _each_entry(
    build: Callable[..., Value], graph: Graph, equation: Equation, *values: Value
) -> Value:
    """`build`, on operands that are neither broadcast nor, if possible, transposed.

    So what lies between two convolutions stays in their layout.
    """
    pairs = zip(values, equation.invars, strict=True)
    operands, shapes = zip(
        *(graph.expansions.get(x, (x, v.aval.shape)) for x, v in pairs), strict=True
    )
    operands = tuple(
        graph.cast(x, np.int32) if is_narrow(v.aval.dtype) else x
        for x, v in zip(operands, equation.invars, strict=True)
    )
    arrays = [x for x, shape in zip(operands, shapes, strict=True) if shape]
    if order := _shared_order(graph, arrays):
        back = np.argsort(order).tolist()
        sources = [graph.transposed(x, back) if x in arrays else x for x in operands]
        result = graph.transposed(build(graph, equation, *sources), order)
    else:
        result = build(graph, equation, *operands)
    kind = equation.outvars[0].aval
    result = graph.cast(result, kind.dtype) if is_narrow(kind.dtype) else result
    return graph.expanded(result, lax.broadcast_shapes(*shapes), kind.shape)


def _shared_order(graph: Graph, arrays: Sequence[Value]) -> tuple[int, ...] | None:
    varying = (x for x in arrays if x not in graph.arrays)
    orders = {graph.transposes[x][1] if x in graph.transposes else None for x in varying}
    return orders.pop() if len(orders) == 1 else None


def _elementwise(*names: str) -> Callable[[Callable[..., Value]], Any]:
    return lambda build: direct(*names)(functools.partial(_each_entry, build))


def _is_bool(equation: Equation) -> bool:
    return equation.invars[-1].aval.dtype == np.bool


@_elementwise(*_OPERATORS)
def _operator(graph: Graph, equation: Equation, *operands: Value) -> Value:
    return graph.op(_OPERATORS[equation.primitive.name], *operands)


@_elementwise(*_ORDERS)
def _comparison(graph: Graph, equation: Equation, *operands: Value) -> Value:
    numbers = (graph.cast(x, np.int32) if _is_bool(equation) else x for x in operands)
    return graph.op(_ORDERS[equation.primitive.name], *numbers)


@_elementwise("max", "min")
def _extreme(graph: Graph, equation: Equation, *operands: Value) -> Value:
    name = equation.primitive.name.title()
    return graph.op({"Max": "Or", "Min": "And"}[name] if _is_bool(equation) else name, *operands)


@_elementwise("and", "or", "xor", "not")
def _logic(graph: Graph, equation: Equation, *operands: Value) -> Value:
    prefix = "" if _is_bool(equation) else "Bitwise"
    return graph.op(prefix + equation.primitive.name.title(), *operands)


@_elementwise("rem")
def _remainder(graph: Graph, equation: Equation, x: Value, y: Value) -> Value:
    return graph.op("Mod", x, y, fmod=1)


@_elementwise("pow")
def _power(graph: Graph, equation: Equation, x: Value, y: Value) -> Value:
    return graph.op("Pow", x, graph.cast(y, equation.invars[0].aval.dtype))


@_elementwise("convert_element_type")
def _cast(graph: Graph, equation: Equation, x: Value) -> Value:
    return graph.cast(x, equation.params["new_dtype"])


@_elementwise("select_n")
def _select(graph: Graph, equation: Equation, which: Value, result: Value, *cases: Value) -> Value:
    by_number = equation.invars[0].aval.dtype != np.bool
    for index, case in enumerate(cases, start=1):
        chosen = which
        if by_number:
            chosen = graph.op("Equal", graph.cast(which, np.int32), graph.constant(index, np.int32))
        if _is_bool(equation):  # ONNX Runtime's Where takes no booleans.
            kept = graph.op("And", graph.op("Not", chosen), result)
            result = graph.op("Or", graph.op("And", chosen, case), kept)
        else:
            result = graph.op("Where", chosen, case, result)
    return result


@rewrite("integer_pow")
def _integer_power(x: jax.Array, *, y: int) -> jax.Array:
    if y < 0:
        return 1 / _integer_power(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    half = _integer_power(x, y=y // 2)
    return half * half * x if y % 2 else half * half


@rewrite("log1p")
def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    # The quotient undoes the rounding of the sum.
    total = 1 + x
    return jnp.where((total == 1) | (total == np.inf), x, jnp.log(total) * (x / (total - 1)))


@rewrite("erfc")
def _erfc(x: jax.Array, **_: Any) -> jax.Array:
    """In the tail `1 - erf(x)` cancels to 0, so a continued fraction takes over."""
    x = widened(x)
    start, depth = (2.0, 4) if x.dtype == np.float32 else (3.0, 16)
    tail = jnp.clip(x, start, 30.0)
    square = tail * tail
    fraction = square + (2 * depth + 0.5)
    for n in range(depth, 0, -1):
        fraction = square + (2 * n - 1.5) - n * (n - 0.5) / fraction
    small = tail / math.sqrt(math.pi) / fraction * jnp.exp(-square)
    return jnp.where(x > start, small, 1 - lax.erf(x))


@rewrite("round")
def _round(x: jax.Array, *, rounding_method: lax.RoundingMethod) -> jax.Array:
    even = node("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return jnp.where(jnp.abs(x - even) == 0.5, x + jnp.sign(x) / 2, even)


@rewrite("atan2")
def _atan2(y: jax.Array, x: jax.Array) -> jax.Array:
    y, x = jnp.broadcast_arrays(y, x)
    angle = jnp.arctan(jnp.where(jnp.abs(x) == jnp.abs(y), jnp.sign(x) * jnp.sign(y), y / x))
    return jnp.where(_has_minus(x), jnp.where(_has_minus(y), angle - np.pi, angle + np.pi), angle)


def _has_minus(x: jax.Array) -> jax.Array:
    return (x < 0) | (1 / x < 0)


@rewrite("shift_left")
def _shift_left(x: jax.Array, bits: jax.Array) -> jax.Array:
    return _shifted(x, bits, "LEFT")


@rewrite("shift_right_logical")
def _shift_right(x: jax.Array, bits: jax.Array) -> jax.Array:
    return _shifted(x, bits, "RIGHT")


@rewrite("shift_right_arithmetic")
def _shift_right_with_sign(x: jax.Array, bits: jax.Array) -> jax.Array:
    sign = -(x < 0).astype(x.dtype)
    return _shifted(x ^ sign, bits, "RIGHT") ^ sign


def _shifted(x: jax.Array, bits: jax.Array, direction: str) -> jax.Array:
    unsigned = [a.astype(f"u{x.dtype.itemsize}") for a in jnp.broadcast_arrays(x, bits)]
    unsigned = [a.astype(np.uint32) if is_narrow(a.dtype) else a for a in unsigned]
    moved = node("BitShift", *unsigned, direction=direction)
    return jnp.where(unsigned[1] < 8 * x.dtype.itemsize, moved.astype(x.dtype), 0)


_FORMULAS: dict[str, Callable[..., jax.Array]] = {
    "cbrt": lambda x, **_: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "exp2": lambda x, **_: jnp.exp(x * math.log(2)),
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),  # Nothing cancels near 0.
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    # ONNX Runtime's Sigmoid rounds small results to 0, which a logarithm then shows.
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "ne": lambda x, y: ~lax.eq(x, y),
    "rsqrt": lambda x, **_: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
    # Primitives that JAX 0.10 lacks.
    "cospi": lambda x, **_: jnp.cos(math.pi * x),
    "sinpi": lambda x, **_: jnp.sin(math.pi * x),
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *terms, **_: functools.reduce(lambda y, c: y * x + c, terms[::-1]),
    # JAX sorts with these.
    "lt_to": lambda x, y: lax.lt(x, y) | (lax.ne(y, y) & lax.eq(x, x)),
    "le_to": lambda x, y: lax.le(x, y) | lax.ne(y, y),
}
for _name, _formula in _FORMULAS.items():
    rewrite(_name)(_formula)

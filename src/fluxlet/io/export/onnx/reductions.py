"""Rules for sums, extremes, running totals, sorting and sliding windows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlet._jax_internals import eval_jaxpr, open_jaxpr
from fluxlet.io.export.onnx.graph import Graph, Untranslatable, Value, is_narrow
from fluxlet.io.export.onnx.sizes import is_known
from fluxlet.io.export.onnx.translation import Equation, direct, node, rewrite

Arrays = Sequence[jax.Array]

_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "prod", "max", "min")}
_REDUCTIONS |= {"reduce_or": "ReduceMax", "reduce_and": "ReduceMin"}
_RUNNING: dict[str, Any] = {
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}
_MOST_TAPS = 1024


def _as_numbers(graph: Graph, equation: Equation, x: Value) -> Value:
    """ONNX Runtime reduces and sorts neither booleans nor every type of integer."""
    dtype = equation.invars[0].aval.dtype
    if dtype == np.bool or is_narrow(dtype):
        return graph.cast(x, np.int32)
    return graph.cast(x, np.int64) if dtype == np.uint32 else x


@direct(*_REDUCTIONS)
def _reduce(graph: Graph, equation: Equation, x: Value) -> Value:
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    if name in ("reduce_or", "reduce_and") and dtype != np.bool:
        raise Untranslatable("ONNX has no bitwise reduction")
    if not equation.params["axes"]:
        return x
    numbers, axes = _as_numbers(graph, equation, x), graph.sizes.vector(equation.params["axes"])
    if name == "reduce_sum" and dtype.kind in "iu":  # ReduceSum saturates, where a cast wraps.
        numbers = graph.cast(x, np.int64)
    result = graph.op(_REDUCTIONS[name], numbers, axes, keepdims=0)
    if dtype == np.bool:  # The largest of no entries is negative.
        return graph.op("Greater", result, graph.constant(0, np.int32))
    if name in ("reduce_max", "reduce_min") and _is_float(equation):
        _, any_nan = _nans(graph, x, axes)
        return graph.op("Where", any_nan, graph.constant(np.nan, dtype), result)
    return result if numbers is x else graph.cast(result, dtype)


def _is_float(equation: Equation) -> bool:
    return jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)


def _nans(graph: Graph, x: Value, axes: Value) -> tuple[Value, Value]:
    """1 at each NaN, and whether `axes` hold any. ONNX Runtime's extremes may pass over one."""
    marks = graph.cast(graph.op("IsNaN", x), np.float32)
    return marks, graph.cast(graph.op("ReduceSum", marks, axes, keepdims=0), np.bool)


@direct("argmax", "argmin")
def _position(graph: Graph, equation: Equation, x: Value) -> Value:
    name, (axis,) = f"Arg{equation.primitive.name[3:].title()}", equation.params["axes"]
    found = graph.op(name, _as_numbers(graph, equation, x), axis=int(axis), keepdims=0)
    if _is_float(equation):
        marks, any_nan = _nans(graph, x, graph.sizes.vector([axis]))
        first_nan = graph.op("ArgMax", marks, axis=int(axis), keepdims=0)
        found = graph.op("Where", any_nan, first_nan, found)
    return graph.cast(found, equation.params["index_dtype"])


@direct("top_k")
def _top_k(graph: Graph, equation: Equation, x: Value) -> list[Value]:
    inputs = [_as_numbers(graph, equation, x), graph.sizes.vector([equation.params["k"]])]
    results = graph.ops("TopK", inputs, 2, axis=int(equation.params.get("axis", -1)))
    return [graph.cast(y, v.aval.dtype) for y, v in zip(results, equation.outvars, strict=True)]


@rewrite("sort")
def _sort(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> Arrays:
    """TopK keeps equal entries in order, so it can sort by each key, from the last to the first."""
    rows = [jnp.moveaxis(x, dimension, -1) for x in arrays]

    def by(descending: jax.Array) -> list[jax.Array]:
        order = lax.top_k(descending, descending.shape[-1])[1]
        return [node("GatherElements", x, order, axis=-1) for x in rows]

    for index in reversed(range(num_keys)):
        if jnp.issubdtype(rows[index].dtype, jnp.floating):
            rows = by(jnp.where(jnp.isnan(rows[index]), 0, -rows[index]))
            rows = by(~jnp.isnan(rows[index]))
        else:
            rows = by(~rows[index])
    return [jnp.moveaxis(x, -1, dimension) for x in rows]


@rewrite("cumsum")
def _cumsum(x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    numbers = x.astype(np.int32) if x.dtype.kind in "iu" and x.dtype.itemsize <= 4 else x
    return node("CumSum", numbers, np.int32(axis), reverse=int(reverse))


def _running(combine: Callable[..., Any], x: jax.Array, *, axis: int, reverse: bool) -> jax.Array:
    rows = jnp.moveaxis(lax.rev(x, [axis]) if reverse else x, axis, 0)

    def step(total: jax.Array, entry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        total = jnp.where(entry[0] == 0, total, combine(total, entry[1]))
        return total, total

    totals = jnp.moveaxis(lax.scan(step, rows[0], (jnp.arange(rows.shape[0]), rows))[1], 0, axis)
    return lax.rev(totals, [axis]) if reverse else totals


for _name, _combine in _RUNNING.items():
    rewrite(_name)(functools.partial(_running, _combine))


def _taps(
    x: jax.Array,
    fill: Any,
    *,
    window_dimensions: Any,
    window_strides: Any,
    padding: Any,
    base_dilation: Any,
    window_dilation: Any,
) -> list[jax.Array]:
    """For each place in the window, its entry in every window."""
    if not all(map(is_known, window_dimensions)) or math.prod(window_dimensions) > _MOST_TAPS:
        raise Untranslatable(f"its window is not fixed, or has over {_MOST_TAPS} entries")
    gaps = [(*pair, step - 1) for pair, step in zip(padding, base_dilation, strict=True)]
    x = lax.pad(x, jnp.asarray(fill, x.dtype), gaps)
    offsets = [range(0, n * d, d) for n, d in zip(window_dimensions, window_dilation, strict=True)]

    def tap(corner: tuple[int, ...]) -> jax.Array:
        ends = [n - o[-1] + c for n, o, c in zip(x.shape, offsets, corner, strict=True)]
        return lax.slice(x, corner, ends, window_strides)

    return list(map(tap, itertools.product(*offsets)))


@rewrite("reduce_window_sum")
def _window_sum(x: jax.Array, **window: Any) -> jax.Array:
    return functools.reduce(lax.add, _taps(x, 0, **window))


@rewrite("reduce_window_max")
def _window_max(x: jax.Array, **window: Any) -> jax.Array:
    least = jnp.iinfo(x.dtype).min if x.dtype.kind in "iu" else x.dtype != np.bool and -np.inf
    return functools.reduce(lax.max, _taps(x, least, **window))


@rewrite("reduce_window_min")
def _window_min(x: jax.Array, **window: Any) -> jax.Array:
    most = jnp.iinfo(x.dtype).max if x.dtype.kind in "iu" else np.inf
    return functools.reduce(lax.min, _taps(x, most, **window))


@rewrite("reduce_window")
def _window(*arrays: jax.Array, jaxpr: Any, consts: Any, **window: Any) -> Arrays:
    operands, fills = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
    combine = functools.partial(eval_jaxpr, open_jaxpr(jaxpr), consts)
    for _ in operands[0].shape:
        combine = jax.vmap(combine)  # type: ignore[assignment]
    taps = [_taps(x, fill, **window) for x, fill in zip(operands, fills, strict=True)]
    start = [jnp.broadcast_to(fill, taps[0][0].shape) for fill in fills]
    return functools.reduce(lambda a, b: combine(*a, *b), zip(*taps, strict=True), start)

"""Rules that only move, repeat or count entries."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlet.io.export.onnx.graph import SMALL, Graph, Value, is_narrow
from fluxlet.io.export.onnx.sizes import is_known
from fluxlet.io.export.onnx.translation import Equation, direct, node, rewrite

_BEFORE_THE_START = np.iinfo(np.int64).min


@direct("reshape", "squeeze")
def _reshape(graph: Graph, equation: Equation, x: Value) -> Value:
    shape = equation.invars[0].aval.shape
    if equation.primitive is lax.reshape_p and (order := equation.params["dimensions"]):
        x, shape = graph.transposed(x, order), tuple(shape[axis] for axis in order)
    return graph.reshaped(x, shape, equation.outvars[0].aval.shape)


@direct("transpose")
def _transpose(graph: Graph, equation: Equation, x: Value) -> Value:
    return graph.transposed(x, equation.params["permutation"])


@direct("broadcast_in_dim")
def _broadcast(graph: Graph, equation: Equation, x: Value) -> Value:
    old, new = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    sizes = dict(zip(equation.params["broadcast_dimensions"], old, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(new))) if old else ()
    return graph.expanded(graph.reshaped(x, old, aligned), aligned, new)


@direct("iota")
def _iota(graph: Graph, equation: Equation) -> Value:
    kind, axis = equation.outvars[0].aval, equation.params["dimension"]
    size = kind.shape[axis]
    if is_known(size) and size <= SMALL:
        steps = graph.constant(np.arange(size))
    else:
        steps = graph.op("Range", *map(graph.sizes.scalar, (0, size, 1)))
    aligned = tuple(size if index == axis else 1 for index in range(kind.ndim))
    line = graph.reshaped(graph.cast(steps, kind.dtype), (size,), aligned)
    return graph.expanded(line, aligned, kind.shape)


@direct("dim_as_value")
def _size(graph: Graph, equation: Equation) -> Value:
    return graph.cast(graph.sizes.scalar(equation.params["dim"]), equation.outvars[0].aval.dtype)


@direct("concatenate")
def _concatenate(graph: Graph, equation: Equation, *parts: Value) -> Value:
    return graph.op("Concat", *parts, axis=int(equation.params["dimension"]))


@direct("split")
def _split(graph: Graph, equation: Equation, x: Value) -> list[Value]:
    sizes, axis = equation.params["sizes"], int(equation.params["axis"])
    return graph.ops("Split", [x, graph.sizes.vector(sizes)], len(sizes), axis=axis)


@direct("rev")
def _reverse(graph: Graph, equation: Equation, x: Value) -> Value:
    return flipped(graph, x, equation.params["dimensions"])


def flipped(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    if x in graph.arrays:
        return graph.constant(np.flip(graph.arrays[x], tuple(axes)))
    backwards, ends = [-1] * len(axes), [_BEFORE_THE_START] * len(axes)
    return graph.op("Slice", x, *map(graph.sizes.vector, (backwards, ends, axes, backwards)))


@rewrite("slice")
def _slice(x: jax.Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> jax.Array:
    strides = strides or (1,) * x.ndim
    rows = zip(start_indices, limit_indices, itertools.count(), strides, strict=False)
    cut = [row for row in rows if row != (0, x.shape[row[2]], row[2], 1)]
    shape = jax.eval_shape(lambda x: lax.slice(x, start_indices, limit_indices, strides), x).shape
    return node("Slice", x, *zip(*cut, strict=True), shape=shape) if cut else x


@rewrite("pad")
def _pad(x: jax.Array, fill: jax.Array, *, padding_config: Any) -> jax.Array:
    for axis, (_, _, between) in enumerate(padding_config):
        x = _spread(x, fill, axis, between) if between else x
    before, after = ([row[side] for row in padding_config] for side in (0, 1))
    if all(amount == 0 for amount in before + after):
        return x
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    if is_narrow(x.dtype):
        x, fill = x.astype(np.int32), fill.astype(np.int32)
    return node("Pad", x, (*before, *after), fill, shape=shape)


def _spread(x: jax.Array, fill: jax.Array, axis: int, between: int) -> jax.Array:
    gaps = [(0, between * (index == axis + 1), 0) for index in range(x.ndim + 1)]
    spread = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), fill, gaps), axis, axis + 2)
    return lax.slice_in_dim(spread, 0, spread.shape[axis] - between, axis=axis)


@rewrite("tile")
def _tile(x: jax.Array, *, reps: Any) -> jax.Array:
    shape = tuple(size * count for size, count in zip(x.shape, reps, strict=True))
    return node("Tile", x, tuple(reps), shape=shape)


@rewrite("stack")
def _stack(*parts: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


@rewrite("unstack")
def _unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.squeeze(part, [axis]) for part in lax.split(x, [1] * x.shape[axis], axis)]


@rewrite("empty", "empty2")
def _empty(*, shape: Any = (), dtype: Any, **_: Any) -> jax.Array:
    return jnp.zeros(shape, dtype)

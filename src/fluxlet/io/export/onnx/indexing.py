"""Rules for gathers and scatters, which see the axes that they index as one axis of rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlet.io.export.onnx.graph import Shape, Untranslatable
from fluxlet.io.export.onnx.translation import node, rewrite

_Mode = lax.GatherScatterMode
_REDUCTIONS = {"": "none", "-add": "add", "-mul": "mul", "-min": "min", "-max": "max"}


class _Rows(NamedTuple):
    """Where the windows of a gather or a scatter lie.

    Attributes:
        order: The operand's axes: those that are indexed, then those that a window takes whole.
        shape: That of the operand as rows, `(rows, *whole axes)`.
        numbers: The row of each entry, `(*windows, *indexed axes)`. All are in range.
        fits: Whether the window was in range as given, with the same axes.
    """

    order: list[int]
    shape: Shape
    numbers: jax.Array
    fits: jax.Array


def _rows(
    shape: Shape, window: Shape, starts: jax.Array, axes: Sequence[int], batched: dict[int, int]
) -> _Rows:
    """`starts[..., i]` is along `axes[i]`. `batched` pairs the operand's axes with theirs."""
    given = [*axes, *batched]
    indexed = [a for a in range(len(shape)) if a in given or window[a] != shape[a]]
    whole = [a for a in range(len(shape)) if a not in indexed]
    grid, widths = starts.shape[:-1], [window[a] for a in indexed]
    starts = starts.astype(jnp.promote_types(starts.dtype, np.int32))

    def steps(size: Any, axis: int) -> jax.Array:
        line = [size if a == axis else 1 for a in range(len(grid) + len(indexed))]
        return lax.broadcasted_iota(starts.dtype, line, axis)

    numbers, fits = jnp.zeros((), starts.dtype), jnp.ones((), bool)
    for place, axis in enumerate(indexed):
        position = steps(window[axis], len(grid) + place)
        if axis in batched:
            position = steps(shape[axis], batched[axis])
        elif axis in axes:
            start = starts[..., axes.index(axis)].reshape(*grid, *[1] * len(indexed))
            inside = jnp.clip(start, 0, shape[axis] - window[axis])
            position, fits = (
                inside if window[axis] == 1 else inside + position,
                fits & (inside == start),
            )
        numbers = numbers * shape[axis] + position if place else position
    as_rows = math.prod(shape[a] for a in indexed), *(shape[a] for a in whole)
    numbers, fits = (jnp.broadcast_to(x, (*grid, *widths)) for x in (numbers, fits))
    return _Rows(indexed + whole, as_rows, numbers, fits)


def _with_whole_axes(x: jax.Array, rows: _Rows) -> jax.Array:
    return lax.broadcast_in_dim(x, (*x.shape, *rows.shape[1:]), range(x.ndim))


@rewrite("gather")
def _gather(
    x: jax.Array,
    starts: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: _Mode,
    fill_value: Any,
    **_: Any,
) -> jax.Array:
    window_axes, collapsed, axes, ours, theirs = dimension_numbers
    rows = _rows(x.shape, slice_sizes, starts, axes, dict(zip(ours, theirs, strict=True)))
    table = x.transpose(rows.order).reshape(rows.shape)
    y = node("Gather", table, rows.numbers, shape=(*rows.numbers.shape, *rows.shape[1:]))
    if mode == _Mode.FILL_OR_DROP:
        y = lax.select(_with_whole_axes(rows.fits, rows), y, jnp.full_like(y, fill_value))
    grid = starts.ndim - 1
    y = y.transpose(*range(grid), *(grid + np.argsort(rows.order)).tolist())
    y = lax.squeeze(y, [grid + axis for axis in (*collapsed, *ours)])
    return jnp.moveaxis(y, range(grid, y.ndim), window_axes)


def _scatter(
    reduction: str,
    x: jax.Array,
    starts: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: _Mode,
    update_jaxpr: Any = None,
    **_: Any,
) -> jax.Array:
    if reduction == "none" and update_jaxpr is not None:
        raise Untranslatable("ONNX cannot scatter with a function; use x.at[i].set(f(x[i]))")
    window_axes, inserted, axes, ours, theirs = dimension_numbers
    grid = starts.ndim - 1
    updates = jnp.moveaxis(updates, window_axes, range(grid, updates.ndim))
    updates = lax.expand_dims(updates, [grid + axis for axis in (*inserted, *ours)])
    rows = _rows(x.shape, updates.shape[grid:], starts, axes, dict(zip(ours, theirs, strict=True)))
    arranged = x.transpose(rows.order)
    table, numbers = arranged.reshape(rows.shape), rows.numbers.ravel()
    if mode != _Mode.CLIP:  # A window that does not fit goes to a spare row.
        table = jnp.concatenate([table, jnp.zeros((1, *rows.shape[1:]), x.dtype)])
        numbers = jnp.where(rows.fits.ravel(), numbers, rows.shape[0])
    numbers = _with_whole_axes(numbers, rows)
    updates = updates.transpose(*range(grid), *(grid + axis for axis in rows.order))
    y = _scattered(table, numbers, updates.reshape(numbers.shape), reduction)
    y = lax.slice_in_dim(y, 0, rows.shape[0]).reshape(arranged.shape)
    return y.transpose(np.argsort(rows.order).tolist())


def _scattered(x: jax.Array, rows: jax.Array, updates: jax.Array, reduction: str) -> jax.Array:
    if reduction != "none" and x.dtype in (np.bool, np.float16):  # ONNX Runtime lacks these.
        x, updates = x.astype(np.float32), updates.astype(np.float32)
    # Not ScatterND, whose threads in ONNX Runtime may race for a row that is named twice.
    y = node("ScatterElements", x, rows, updates, reduction=reduction)
    if reduction in ("min", "max") and jnp.issubdtype(x.dtype, jnp.floating):  # They drop a NaN.
        return jnp.where(_scattered(jnp.isnan(x), rows, jnp.isnan(updates), "add") > 0, np.nan, y)
    return y


for _suffix, _reduction in _REDUCTIONS.items():
    _names = f"scatter{_suffix}", f"scatter{_suffix}".replace("-", "_")
    rewrite(*_names)(functools.partial(_scatter, _reduction))


@rewrite("scatter-sub", "scatter_sub")
def _scatter_sub(x: jax.Array, starts: jax.Array, updates: jax.Array, **options: Any) -> jax.Array:
    return _scatter("add", x, starts, -updates, **options)


@rewrite("dynamic_slice")
def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Shape) -> jax.Array:
    axes = tuple(axis for axis in range(x.ndim) if slice_sizes[axis] != x.shape[axis])
    if not axes:
        return x
    first = [jnp.clip(starts[a].astype(np.int32), 0, x.shape[a] - slice_sizes[a]) for a in axes]
    ends = [start + slice_sizes[axis] for start, axis in zip(first, axes, strict=True)]
    return node(
        "Slice", x, *map(jnp.stack, (first, ends)), np.array(axes, np.int32), shape=slice_sizes
    )


@rewrite("dynamic_update_slice")
def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis])
    if not axes:
        return update
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), axes)
    corner = jnp.stack([starts[axis] for axis in axes])
    return _scatter("none", x, corner, update, dimension_numbers=numbers, mode=_Mode.CLIP)

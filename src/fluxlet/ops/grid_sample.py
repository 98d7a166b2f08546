"""Reading an image at positions that are themselves computed, as in warping by a flow."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.types import ArrayLike
from fluxlet.ops.activations import hard_tanh
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.resampling import INTERPOLATION_POINTS, cubic_weights

_MODES = [mode for mode in INTERPOLATION_POINTS if mode != "nearest-exact"]
_PADDING_MODES = ["zeros", "border", "reflection"]


class _Taps(NamedTuple):
    """The pixels that each point reads, along a last axis. One outside the image has index -1."""

    indices: jax.Array
    weights: jax.Array


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> jax.Array:
    """`x`, `(N, *spatial, C)`, at the points of `grid`, `(N, *points, axes)`: `(N, *points, C)`.

    As in PyTorch, a point names the last spatial axis first, as `(x, y)` or `(x, y, z)`. -1 and 1
    are the image's outer edges or, with `align_corners`, the centres of its corner pixels. `mode`
    is `"nearest"`, `"linear"` or `"cubic"`, or PyTorch's name for one. `padding_mode` says what
    lies outside: `"zeros"`, `"border"` or `"reflection"`. A point with a NaN gives NaN.

    >>> ramp = np.array([0.0, 4.0]).reshape(1, 1, 2, 1)
    >>> ops.grid_sample(ramp, np.array([[[0.5, 0.0]]]), align_corners=True).tolist()
    [[[3.0]]]
    """
    x, grid = as_float(x), widened(grid)
    _check(x, grid, mode, padding_mode)
    wide, sizes = widened(x), x.shape[1:-1]
    points = jax.lax.collapse(grid, 1, grid.ndim - 1).astype(jnp.result_type(wide, grid))
    options = INTERPOLATION_POINTS[mode], padding_mode, align_corners
    taps = _taps(points[..., -1:], sizes[0], *options)
    for axis, size in enumerate(sizes[1:], start=1):
        taps = _crossed(taps, _taps(points[..., -1 - axis, None], size, *options), size)
    y = _weighted_sums(jax.lax.collapse(wide, 1, x.ndim - 1), taps)
    return y.reshape(*grid.shape[:-1], x.shape[-1]).astype(x.dtype)


def _check(x: jax.Array, grid: jax.Array, mode: str, padding_mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"grid_sample's mode must be one of {_MODES}; got {mode!r}.")
    if padding_mode not in _PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {_PADDING_MODES}; got {padding_mode!r}.")
    if x.ndim < 3 or 0 in x.shape[1:-1]:
        raise ValueError(f"grid_sample expects pixels of shape (N, *spatial, C); got {x.shape}.")
    if grid.ndim < 2 or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ValueError(
            f"For an input of shape {x.shape}, grid_sample expects a grid of shape "
            f"({x.shape[0]}, *points, {x.ndim - 2}); got {grid.shape}."
        )


def _taps(unit: jax.Array, size: int, count: int, padding: str, align_corners: bool) -> _Taps:
    """The `count` neighbours of positions that run from -1 to 1 across `size` pixels."""
    position = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
    move_in = functools.partial(_moved_in, size=size, padding=padding, align_corners=align_corners)
    if padding != "reflection":
        # Nothing changes further out, and an infinite position would have no fraction.
        position = hard_tanh(position, -3, size + 2)
    if count == 4:
        pixels, weights = _cubic(position)
        pixels = move_in(pixels)
    else:
        pixels, weights = (_nearest if count == 1 else _linear)(move_in(position))
    return _Taps(jnp.where((pixels >= 0) & (pixels < size), pixels, -1).astype(np.int32), weights)


def _nearest(position: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.round(position), jnp.where(jnp.isnan(position), jnp.nan, 1)


def _linear(position: jax.Array) -> tuple[jax.Array, jax.Array]:
    first, offsets = jnp.floor(position), np.array([[[0, 1]]], np.float32)
    part = position - first
    return first + offsets, jnp.where(offsets == 0, 1 - part, part)


def _cubic(position: jax.Array) -> tuple[jax.Array, jax.Array]:
    second, offsets = jnp.floor(position), np.array([[[-1, 0, 1, 2]]], np.float32)
    distances = (offsets - (position - second)) * np.sign(offsets - 0.5)
    return second + offsets, jnp.where(np.abs(offsets - 0.5) < 1, *cubic_weights(distances))


def _moved_in(position: jax.Array, size: int, padding: str, align_corners: bool) -> jax.Array:
    if padding == "zeros":
        return position
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    if padding == "reflection" and span:
        position = low + span - jnp.abs((position - low) % (2 * span) - span)
    return hard_tanh(position, 0, size - 1)


def _crossed(outer: _Taps, inner: _Taps, size: int) -> _Taps:
    """Every pair of taps, where `inner` runs along a further axis of `size` pixels."""
    rows, columns = outer.indices[..., :, None], inner.indices[..., None, :]
    indices = jnp.where((rows < 0) | (columns < 0), -1, rows * size + columns)
    weights = outer.weights[..., :, None] * inner.weights[..., None, :]
    return _Taps(jax.lax.collapse(indices, 2), jax.lax.collapse(weights, 2))


def _weighted_sums(pixels: jax.Array, taps: _Taps) -> jax.Array:
    """From `(N, pixels, C)` to `(N, points, C)`."""
    rows = jax.lax.collapse(jnp.maximum(taps.indices, 0), 1)[..., None]
    values = jnp.take_along_axis(pixels, rows, 1, mode="promise_in_bounds")
    values = values.reshape(*taps.indices.shape, pixels.shape[-1])
    return (jnp.where(taps.indices[..., None] < 0, 0, values) * taps.weights[..., None]).sum(2)

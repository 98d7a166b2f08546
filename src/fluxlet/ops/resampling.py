"""Ops that change the spatial size of `(N, *spatial, C)`: padding, upsampling, pixel shuffle."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import check_not_traced
from fluxlet.core import as_array
from fluxlet.core.arrays import is_half
from fluxlet.core.types import ArrayLike
from fluxlet.ops.adaptive_windows import adaptive_mean
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.windows import checked_padding, per_axis

# Our names, which are PyTorch's, and NumPy's for the same thing.
_PAD_MODES: dict[str, Any] = {
    "constant": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}
INTERPOLATION_POINTS = {
    "nearest": 1,
    "nearest-exact": 1,
    "linear": 2,
    "bilinear": 2,
    "trilinear": 2,
    "cubic": 4,
    "bicubic": 4,
}
_UPSAMPLING_MODES = [*INTERPOLATION_POINTS, "area"]
Scale = float | Sequence[float]


def _spatial_rank(op: str, x: jax.Array) -> int:
    if x.ndim < 3:
        raise ValueError(f"{op} expects an input of shape (N, *spatial, C); got {x.shape}.")
    return x.ndim - 2


def pad(x: ArrayLike, padding: Any, *, mode: str = "constant", value: float = 0) -> jax.Array:
    """Pads the spatial axes of `(N, *spatial, C)`.

    `padding` is an int, one int for each axis, or a `(before, after)` pair for each; a negative
    size crops. `mode` is `"constant"` (with `value`), `"reflect"`, `"symmetric"`, `"replicate"` or
    `"circular"`.

    >>> ops.pad(np.arange(3).reshape(1, 3, 1), ((2, 1),), mode="reflect").ravel().tolist()
    [2, 1, 0, 1, 2, 1]
    """
    x = as_array(x)
    if mode not in _PAD_MODES:
        raise ValueError(f"pad's mode must be one of {list(_PAD_MODES)}; got {mode!r}.")
    pairs = checked_padding(padding, _spatial_rank("pad", x), minimum=-math.inf)
    if isinstance(pairs, str):
        raise ValueError(f"pad needs its padding in numbers; {padding!r} depends on a kernel.")
    for axis, pair in enumerate(pairs, start=1):
        x = _padded(x, axis, pair, mode, value)
    return x


def _padded(x: jax.Array, axis: int, pair: tuple[int, int], mode: str, value: float) -> jax.Array:
    # Not `jnp.pad`, whose gradient fails in float64 unless JAX's 64-bit mode is on.
    size, added = x.shape[axis], (max(pair[0], 0), max(pair[1], 0))
    first, last = added[0] - pair[0], added[1] - pair[1]
    if first + last > size:
        raise ValueError(f"A padding of {pair} crops more than the {size} pixels of axis {axis}.")
    if mode == "constant":
        shapes = ((*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in added)
        before, after = (jnp.full(shape, value, x.dtype) for shape in shapes)
        kept = jax.lax.slice_in_dim(x, first, size - last, axis=axis) if first + last else x
        return jnp.concatenate([before, kept, after], axis)
    if not any(pair):
        return x
    if mode == "circular" and first + last == size and any(added):
        raise ValueError(f"A padding of {pair} leaves no pixel of axis {axis} to repeat.")
    # As in PyTorch, a circle closes over what is left, while a reflection may show what is cropped.
    if mode == "circular":
        pixels = np.pad(np.arange(first, size - last), added, _PAD_MODES[mode])
    else:
        pixels = np.pad(np.arange(size), added, _PAD_MODES[mode])[first : size + sum(added) - last]
    return jnp.take(x, pixels, axis, mode="clip")


def check_upsampling(scale: Any, size: Any, mode: str, align_corners: bool) -> None:
    """Raises unless these are valid options of `upsample`."""
    if (scale is None) == (size is None):
        raise ValueError(f"Upsampling needs either scale or size; got {scale=} and {size=}.")
    check_not_traced("Upsampling", "scale", scale)
    if np.min(size if scale is None else scale) <= 0:
        raise ValueError(f"Upsampling needs a positive scale or size; got {scale=} and {size=}.")
    if mode not in _UPSAMPLING_MODES:
        raise ValueError(f"mode must be one of {_UPSAMPLING_MODES}; got {mode!r}.")
    if align_corners and INTERPOLATION_POINTS.get(mode, 1) == 1:
        raise ValueError(f"align_corners applies to linear and cubic upsampling, not to {mode}.")


def upsample(
    x: ArrayLike,
    scale: Scale | None = None,
    *,
    size: int | Sequence[int] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> jax.Array:
    """Resizes `(N, *spatial, C)` by `scale` or to `size`, as PyTorch's `interpolate` does.

    `mode` is `"nearest"`, `"linear"` or `"cubic"`, in any number of dimensions; `"bilinear"`,
    `"trilinear"` and `"bicubic"` are accepted for them. `"nearest-exact"` takes the pixel under
    each new one's centre, where `"nearest"` takes that under its first corner. `"area"` averages
    the pixels that each new one touches. `align_corners` lines up the centres of the corner pixels
    instead of their outer edges.

    >>> ops.upsample(np.array([0.0, 4.0]).reshape(1, 2, 1), 2, mode="linear").ravel().tolist()
    [0.0, 1.0, 3.0, 4.0]
    """
    check_upsampling(scale, size, mode, align_corners)
    if mode == "area":
        x = as_float(x)
        return adaptive_mean(x, [new for new, _ in _sizes_and_steps(x, scale, size)])
    points = INTERPOLATION_POINTS[mode]
    x = as_array(x) if points == 1 else as_float(x)
    y = widened(x) if is_half(x) else x
    for axis, (new, step) in enumerate(_sizes_and_steps(x, scale, size), start=1):
        if mode == "nearest":
            y = _nearest(y, axis, new, step)
        elif mode == "nearest-exact":
            y = _nearest_to_centres(y, axis, new, step)
        elif align_corners:
            y = _interpolated(y, axis, np.linspace(0, y.shape[axis] - 1, new), points)
        else:
            y = _interpolated(y, axis, (np.arange(new) + 0.5) * step - 0.5, points)
    return y.astype(x.dtype)


def _sizes_and_steps(x: jax.Array, scale: Any, size: Any) -> list[tuple[int, float]]:
    """For each axis, the new size and the distance in old pixels between two new ones."""
    rank, sizes = _spatial_rank("upsample", x), x.shape[1:-1]
    if scale is None:
        new_sizes = per_axis(size, rank, "size")
        return [(new, old / new) for old, new in zip(sizes, new_sizes, strict=True)]
    scales = (scale,) * rank if np.ndim(scale) == 0 else scale
    if len(scales) != rank:
        raise ValueError(f"upsample got {len(scales)} scales for an input of shape {x.shape}.")
    return [(math.floor(old * by), 1 / by) for old, by in zip(sizes, scales, strict=True)]


def _nearest(x: jax.Array, axis: int, new: int, step: float) -> jax.Array:
    old = x.shape[axis]
    # Like PyTorch, this ignores the fraction of a scale that rounds down to a size of 1x or 2x.
    if old and new % old == 0 and (new <= 2 * old or math.isclose(step * new, old)):
        # A broadcast, whose gradient is a sum where a gather's would be a scatter.
        return jnp.repeat(x, new // old, axis)
    return _pixels_under(x, axis, np.arange(new) * step)


def _nearest_to_centres(x: jax.Array, axis: int, new: int, step: float) -> jax.Array:
    old = x.shape[axis]
    if old and new % old == 0 and math.isclose(step * new, old):
        return jnp.repeat(x, new // old, axis)
    return _pixels_under(x, axis, (np.arange(new) + 0.5) * step)


def _pixels_under(x: jax.Array, axis: int, positions: np.ndarray) -> jax.Array:
    # The small term keeps a product such as 49 * (1 / 49) from falling just under a whole number.
    return jnp.take(x, (positions + 1e-9).astype(np.int32), axis, mode="clip")


def _interpolated(x: jax.Array, axis: int, positions: np.ndarray, points: int) -> jax.Array:
    """`x` at fractional `positions` along `axis`, from the nearest `points` pixels to each."""
    first = np.floor(positions).astype(np.int32) - (points // 2 - 1)
    shape = [-1 if other == axis else 1 for other in range(x.ndim)]
    terms = []
    for pixels in (first + offset for offset in range(points)):
        distance = np.abs(positions - pixels)
        weight = 1 - distance if points == 2 else np.where(distance <= 1, *cubic_weights(distance))
        values = jnp.take(x, pixels.clip(0, x.shape[axis] - 1), axis, mode="clip")
        terms.append(values * as_array(weight.reshape(shape), x.dtype))
    return sum(terms[1:], terms[0])


def cubic_weights(distance: Any, a: float = -0.75) -> tuple[Any, Any]:
    """Keys' cubic convolution kernel within a distance of 1, and from 1 to 2. `a` is PyTorch's."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return near, a * (distance**3 - 5 * distance**2 + 8 * distance - 4)


def pixel_shuffle(x: ArrayLike, factor: int) -> jax.Array:
    """Moves channels into space: `(N, H, W, C * factor**2)` to `(N, H * factor, W * factor, C)`.

    It serves any number of spatial axes, and orders the channels as PyTorch does.
    """
    x = as_array(x)
    rank = _spatial_rank("pixel_shuffle", x)
    batch, *sizes, channels = x.shape
    if factor < 1 or channels % factor**rank:
        raise ValueError(
            f"pixel_shuffle by {factor} expects (N, *spatial, C) with C a multiple of "
            f"{factor**rank}; got {x.shape}."
        )
    channels //= factor**rank
    blocks = x.reshape(batch, *sizes, channels, *[factor] * rank)
    interleaved = [axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i)]
    blocks = blocks.transpose(0, *interleaved, rank + 1)
    return blocks.reshape(batch, *(size * factor for size in sizes), channels)

"""Cutting `(N, *spatial, C)` into the patches under a sliding window, and adding them up again."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core import as_array
from fluxlet.core.arrays import is_half
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.resampling import pad
from fluxlet.ops.windows import Padding, Sizes, Window, per_axis


def unfold(
    x: ArrayLike, window: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> jax.Array:
    """Each window's entries as a row: `(N, *spatial, C)` to `(N, windows, C * prod(window))`.

    Windows are counted row by row, and padding is zeros. As in PyTorch, a row has all of the first
    channel's entries, then the second's.

    >>> ops.unfold(np.arange(4).reshape(1, 4, 1), (3,)).tolist()
    [[[0, 1, 2], [1, 2, 3]]]
    """
    x = as_array(x)
    if x.ndim < 3:
        raise ValueError(f"unfold expects an input of shape (N, *spatial, C); got {x.shape}.")
    checked = Window.over(x.shape[1:-1], window, stride, dilation, padding)
    # The gradient sums over the windows that overlap.
    return _patches(widened(x) if is_half(x) else x, checked).astype(x.dtype)


def fold(
    x: ArrayLike,
    output_size: Sizes,
    window: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
) -> jax.Array:
    """Adds rows like `unfold`'s into their places in `(N, *output_size, C)`.

    `output_size` or `window` must be a tuple, whose length is the number of spatial axes. Where
    windows overlap, this gives a sum and so does not undo `unfold`.

    >>> ops.fold(np.ones((1, 2, 3)), (4,), (3,)).ravel().tolist()
    [1.0, 2.0, 2.0, 1.0]
    """
    x = as_float(x)
    ranks = [len(sizes) for sizes in (output_size, window) if isinstance(sizes, tuple | list)]
    if not ranks:
        raise TypeError(f"fold expects output_size as a tuple, as (8, 8); got {output_size!r}.")
    sizes = per_axis(output_size, ranks[0], "output_size")
    checked = Window.over(sizes, window, stride, dilation, padding)
    count, taps = math.prod(checked.each("output")), math.prod(checked.each("kernel"))
    if x.ndim != 3 or x.shape[1] != count or x.shape[2] % taps:
        raise ValueError(
            f"To fold into {sizes}, expected an input of shape (N, {count}, C * {taps}); "
            f"got {x.shape}."
        )
    wide = widened(x)
    image = jnp.zeros_like(wide, shape=(x.shape[0], *sizes, x.shape[2] // taps))
    _, add_up = jax.vjp(functools.partial(_patches, window=checked), image)
    return add_up(wide)[0].astype(x.dtype)


def _patches(x: jax.Array, window: Window) -> jax.Array:
    batch, channels = x.shape[0], x.shape[-1]
    x = pad(x, window.padding)
    for number, axis in enumerate(window.axes, start=1):
        starts = np.arange(axis.output, dtype=np.int32)[:, None] * axis.stride
        pixels = starts + np.arange(axis.kernel, dtype=np.int32) * axis.dilation
        x = jnp.moveaxis(jnp.take(x, pixels, number, mode="clip"), number + 1, -1)
    count, taps = math.prod(window.each("output")), math.prod(window.each("kernel"))
    return x.reshape(batch, count, channels * taps)

"""Pooling over one to three spatial axes of `(N, *spatial, C)`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import check_not_traced
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.indexing import checked_indices, narrowed
from fluxlet.ops.kernels import pooling as kernels
from fluxlet.ops.kernels.sliding_windows import at_pixels, winners
from fluxlet.ops.resampling import pad
from fluxlet.ops.windows import Axis, Padding, Sizes, Window, padding_pairs, per_axis


def max_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window; `stride` defaults to `window`.

    Padding never wins, a NaN always does, and the first of equal maxima gets the gradient.
    `ceil_mode` keeps a last window that only partly fits. `return_indices` gives a pair, with each
    winner's position among the pixels of its image, counted row by row.

    >>> ops.max_pool(np.arange(6.0).reshape(1, 6, 1), (2,)).ravel().tolist()
    [1.0, 3.0, 5.0]
    """
    x = as_float(x)
    checked = _window(x, window, stride, padding, dilation, ceil_mode)
    (y,) = kernels.max_pool(x, window=checked)
    return (y, winners(x, checked)) if return_indices else y


def mean_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> jax.Array:
    """The mean of each window. Padding counts as zeros, unless `count_include_pad` is False.

    `ceil_mode` keeps a last window that only partly fits. What it overhangs never counts.
    """
    x = as_float(x)
    checked = _window(x, window, stride, padding, 1, ceil_mode)
    asked = padding_pairs(x.shape[1:-1], window, checked.each("stride"), 1, padding)
    if count_include_pad and asked != checked.padding:
        # The kernel counts all of its padding or none, so the part that counts becomes input.
        x, count_include_pad = pad(x, asked), False
        checked = Window(tuple(map(_with_padding_as_input, checked.axes, asked)))
    return kernels.mean_pool(x, window=checked, count_padding=bool(count_include_pad))[0]


def lp_pool(
    x: ArrayLike,
    norm_type: float,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> jax.Array:
    """`sum(x**p) ** (1 / p)` over each window, where `p` is `norm_type`.

    As in PyTorch no absolute value is taken, a sum of 0 has no gradient, and with `ceil_mode` the
    sum of a partial window is scaled up to that of a whole one. Infinity gives the largest `|x|`.

    >>> ops.lp_pool(np.array([3.0, 4.0]).reshape(1, 2, 1), 2, (2,)).item()
    5.0
    """
    check_not_traced("lp_pool", "norm_type", norm_type)
    if not norm_type > 0:
        raise ValueError(f"lp_pool expects a positive norm_type, then the window; got {norm_type}.")
    x = as_float(x)
    if norm_type == math.inf:
        return max_pool(jnp.abs(x), window, stride=stride, ceil_mode=ceil_mode)
    powers = widened(x) ** (int(norm_type) if norm_type % 1 == 0 else float(norm_type))
    sums = mean_pool(powers, window, stride=stride, ceil_mode=ceil_mode)
    sums *= math.prod(per_axis(window, x.ndim - 2, "the window"))
    roots = jnp.where(sums == 0, 1, sums) ** (1 / float(norm_type))
    return jnp.where(sums == 0, 0, roots).astype(x.dtype)


def max_unpool(
    x: ArrayLike,
    indices: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    output_size: Sizes | None = None,
) -> jax.Array:
    """Zeros, with each entry of `x` at the pixel that `max_pool(return_indices=True)` gave for it.

    `output_size` is the spatial shape before pooling. By default it is the smallest that gives the
    shape of `x`, so pass it unless the windows covered the input exactly. Of entries with one
    index the last is kept. An index out of range raises, or under compilation gives NaN.

    >>> y, indices = ops.max_pool(np.array([[[1.0], [3], [4], [2]]]), (2,), return_indices=True)
    >>> ops.max_unpool(y, indices, (2,)).ravel().tolist()
    [0.0, 3.0, 4.0, 0.0]
    """
    x = as_float(x)
    rank, stride = _rank(x, window), window if stride is None else stride
    if output_size is None:
        output_size = Window.producing(x.shape[1:-1], window, stride, 1, padding, 0).each("input")
    sizes = per_axis(output_size, rank, "output_size, the spatial shape alone,")
    pixels = math.prod(sizes)
    indices = narrowed(checked_indices(indices, pixels, f"index into an output of {sizes}"), pixels)
    if indices.shape != x.shape:
        raise ValueError(f"max_unpool expects indices of shape {x.shape}; got {indices.shape}.")
    valid = ((indices >= 0) & (indices < pixels)).all(range(1, rank + 1), keepdims=True)
    sources = _last_sources(indices, pixels).reshape(x.shape[0], *sizes, x.shape[-1])
    y = jnp.where(sources < 0, 0, at_pixels(widened(x), jnp.maximum(sources, 0)))
    return jnp.where(valid, y, jnp.nan).astype(x.dtype)


def max_pool_grad(
    dy: ArrayLike,
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> jax.Array:
    """The gradient of `sum(dy * max_pool(x, window))` for `x`."""
    x = as_float(x)
    checked = _window(x, window, stride, padding, dilation, ceil_mode)
    return kernels.max_pool_gradient(_cotangent(dy, x, checked), x, window=checked)[0]


def mean_pool_grad(
    dy: ArrayLike,
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
    ceil_mode: bool = False,
) -> jax.Array:
    """The gradient of `sum(dy * mean_pool(x, window))` for `x`."""
    x = as_float(x)
    checked = _window(x, window, stride, padding, 1, ceil_mode)
    dy = _cotangent(dy, x, checked)
    if ceil_mode:
        pool = functools.partial(
            mean_pool,
            window=window,
            stride=stride,
            padding=padding,
            count_include_pad=count_include_pad,
            ceil_mode=True,
        )
        return jax.vjp(pool, x)[1](dy)[0]
    return kernels.mean_pool_gradient(dy, window=checked, count_padding=bool(count_include_pad))[0]


def _rank(x: jax.Array, size: Sizes) -> int:
    rank = len(size) if isinstance(size, tuple | list) else x.ndim - 2
    if x.ndim != rank + 2 or not 1 <= rank <= 3:
        raise ValueError(
            "pooling expects an input of shape (N, *spatial, C) and a window with one size for "
            f"each of 1 to 3 spatial axes, but got shape {x.shape} and window {size}"
        )
    return rank


def _window(
    x: jax.Array,
    size: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
) -> Window:
    sizes, stride = x.shape[1 : 1 + _rank(x, size)], size if stride is None else stride
    window = Window.over(sizes, size, stride, dilation, padding, ceil_mode=ceil_mode)
    if any(map(_may_miss_the_input, window.axes)):
        raise ValueError(
            f"with padding {window.padding}, a window of {size} would hold nothing but padding"
        )
    return window


def _may_miss_the_input(axis: Axis) -> bool:
    if max(axis.before, axis.after) >= axis.extent or axis.input == 0:
        return True
    if axis.dilation == 1:
        return False
    # A dilated window can also step over a short input.
    starts = np.arange(axis.output) * axis.stride - axis.before
    return bool((starts[starts < 0] % axis.dilation >= axis.input).any())


def _with_padding_as_input(axis: Axis, pair: tuple[int, int]) -> Axis:
    return axis._replace(input=axis.input + sum(pair), before=0, after=axis.after - pair[1])


def _last_sources(indices: jax.Array, pixels: int) -> jax.Array:
    """For `(N, pixels, C)`: the position of the last of `indices` to name each pixel, or -1."""
    flat = jax.lax.collapse(indices, 1, indices.ndim - 1)
    examples, positions, channels = (
        jax.lax.broadcasted_iota(np.int32, flat.shape, i) for i in range(3)
    )
    nobody = jnp.full((flat.shape[0], pixels, flat.shape[2]), -1, np.int32)
    return nobody.at[examples, flat, channels].max(positions, mode="drop")


def _cotangent(dy: ArrayLike, x: jax.Array, window: Window) -> jax.Array:
    dy, expected = as_float(dy), (x.shape[0], *window.each("output"), x.shape[-1])
    if dy.shape != expected:
        raise ValueError(f"expected dy to have the pooled shape {expected}, but got {dy.shape}")
    return dy.astype(x.dtype)

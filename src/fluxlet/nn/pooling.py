"""Pooling over the spatial axes of `(N, *spatial, C)`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.nn._arguments import checked_window, spatial_input
from fluxlet.nn._layer import Layer
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.pooling import max_pool, mean_pool
from fluxlet.ops.windows import Padding, Sizes, checked_padding, per_axis


class MaxPool(Layer):
    """The largest entry of each window. `stride` defaults to `window`, whose length is the rank.

    >>> nn.MaxPool((2, 2))(np.ones((1, 6, 4, 3))).shape
    (1, 3, 2, 3)
    """

    def __init__(
        self, window: Sequence[int], *, stride: Sizes | None = None, padding: Padding = 0
    ) -> None:
        self.window = _checked_geometry(self, window, stride, padding)
        self.stride, self.padding = stride, padding

    def __call__(self, x: Any) -> jax.Array:
        x = spatial_input(as_float(x), len(self.window))
        return max_pool(x, self.window, stride=self.stride, padding=self.padding)


class MeanPool(Layer):
    """The mean of each window. Padding counts as zeros, unless `count_include_pad` is false."""

    def __init__(
        self,
        window: Sequence[int],
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
    ) -> None:
        self.window = _checked_geometry(self, window, stride, padding)
        self.stride, self.padding, self.count_include_pad = stride, padding, count_include_pad

    def __call__(self, x: Any) -> jax.Array:
        return mean_pool(
            spatial_input(as_float(x), len(self.window)),
            self.window,
            stride=self.stride,
            padding=self.padding,
            count_include_pad=self.count_include_pad,
        )


def _checked_geometry(layer: Layer, window: Any, stride: Any, padding: Any) -> tuple[int, ...]:
    window = checked_window(layer, "window", window)
    checked_padding(padding, len(window))
    if stride is not None:
        per_axis(stride, len(window), "stride")
    return window


class _AdaptivePool(Layer):
    def __init__(self, size: Sequence[int]) -> None:
        self.size = checked_window(self, "size", size)

    def _gathered(self, x: Any) -> tuple[jax.Array, list[np.ndarray]]:
        """`x` with its windows laid side by side, and for each axis which entries are their own.

        Windows are PyTorch's, which may overlap. Short ones repeat their last entry.
        """
        x, owned = _with_pixels(spatial_input(as_float(x), len(self.size))), []
        for axis, new in enumerate(self.size, start=1):
            old, steps = x.shape[axis], np.arange(new)[:, None]
            starts, ends = steps * old // new, -(-(steps + 1) * old // new)
            pixels = starts + np.arange((ends - starts).max())
            owned.append(pixels < ends)
            if old % new:
                x = jnp.take(x, np.minimum(pixels, ends - 1).ravel(), axis, mode="clip")
        return x, owned


class AdaptiveMaxPool(_AdaptivePool):
    """Max-pools any input to the spatial shape `size`, a tuple whose length is the rank."""

    def __call__(self, x: Any) -> jax.Array:
        x, owned = self._gathered(x)
        return max_pool(x, tuple(own.shape[1] for own in owned))


class AdaptiveMeanPool(_AdaptivePool):
    """Mean-pools any input to the spatial shape `size`, a tuple whose length is the rank.

    >>> nn.AdaptiveMeanPool((2, 3))(np.ones((1, 7, 5, 4))).shape
    (1, 2, 3, 4)
    """

    def __call__(self, x: Any) -> jax.Array:
        x, owned = self._gathered(x)
        y = widened(x)
        for axis, own in enumerate(owned, start=1):
            windows = y.reshape(*y.shape[:axis], *own.shape, *y.shape[axis + 1 :])
            y = windows.mean(axis + 1, where=own.reshape(own.shape + (1,) * (y.ndim - axis - 1)))
        return y.astype(x.dtype)


class GlobalMaxPool(Layer):
    """The largest entry of each channel: `(N, *spatial, C)` to `(N, C)`."""

    def __call__(self, x: Any) -> jax.Array:
        x = _with_pixels(spatial_input(as_float(x)))
        pixels = math.prod(x.shape[1:-1])
        # Not `jnp.max`, which would share the gradient among equal maxima.
        return max_pool(x.reshape(x.shape[0], pixels, x.shape[-1]), (pixels,))[:, 0]


class GlobalMeanPool(Layer):
    """The mean of each channel: `(N, *spatial, C)` to `(N, C)`."""

    def __call__(self, x: Any) -> jax.Array:
        x = _with_pixels(spatial_input(as_float(x)))
        return x.mean(tuple(range(1, x.ndim - 1)))


def _with_pixels(x: jax.Array) -> jax.Array:
    if 0 in x.shape[1:-1]:
        raise ValueError(f"Expected at least one pixel to pool; got an input of shape {x.shape}.")
    return x

"""Pooling over the spatial axes of `(N, *spatial, C)`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import checked_window, spatial_input
from fluxlet.nn._layer import Layer
from fluxlet.ops.adaptive_windows import adaptive_mean, side_by_side
from fluxlet.ops.dtypes import as_float
from fluxlet.ops.pooling import max_pool, mean_pool
from fluxlet.ops.windows import Padding, Sizes, checked_padding, per_axis


class MaxPool(Layer):
    """The largest entry of each window, with the options of `ops.max_pool`.

    `stride` defaults to `window`, whose length is the rank.

    >>> nn.MaxPool((2, 2))(np.ones((1, 6, 4, 3))).shape
    (1, 3, 2, 3)
    """

    dilation: Sizes = 1
    ceil_mode = return_indices = False

    def __init__(
        self,
        window: Sequence[int],
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        self.window = _checked_geometry(self, window, stride, padding)
        per_axis(dilation, len(self.window), "dilation")
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.ceil_mode, self.return_indices = ceil_mode, return_indices

    def __call__(self, x: ArrayLike) -> Any:
        return max_pool(
            spatial_input(as_float(x), len(self.window)),
            self.window,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            ceil_mode=self.ceil_mode,
            return_indices=self.return_indices,
        )


class MeanPool(Layer):
    """The mean of each window, with the options of `ops.mean_pool`."""

    ceil_mode = False

    def __init__(
        self,
        window: Sequence[int],
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        count_include_pad: bool = True,
        ceil_mode: bool = False,
    ) -> None:
        self.window = _checked_geometry(self, window, stride, padding)
        self.stride, self.padding, self.count_include_pad = stride, padding, count_include_pad
        self.ceil_mode = ceil_mode

    def __call__(self, x: ArrayLike) -> jax.Array:
        return mean_pool(
            spatial_input(as_float(x), len(self.window)),
            self.window,
            stride=self.stride,
            padding=self.padding,
            count_include_pad=self.count_include_pad,
            ceil_mode=self.ceil_mode,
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

    def _input(self, x: ArrayLike) -> jax.Array:
        return _with_pixels(spatial_input(as_float(x), len(self.size)))


class AdaptiveMaxPool(_AdaptivePool):
    """Max-pools any input to the spatial shape `size`, a tuple whose length is the rank.

    `return_indices` is as in `ops.max_pool`.
    """

    return_indices = False

    def __init__(self, size: Sequence[int], *, return_indices: bool = False) -> None:
        super().__init__(size)
        self.return_indices = return_indices

    def __call__(self, x: ArrayLike) -> Any:
        x = self._input(x)
        windows, owned = side_by_side(x, self.size)
        window = tuple(own.shape[1] for own in owned)
        if not self.return_indices:
            return max_pool(windows, window)
        y, winners = max_pool(windows, window, return_indices=True)
        pixels = jnp.arange(math.prod(x.shape[1:-1]), dtype=np.int32).reshape(1, *x.shape[1:-1], 1)
        return y, side_by_side(pixels, self.size)[0].ravel()[winners]


class AdaptiveMeanPool(_AdaptivePool):
    """Mean-pools any input to the spatial shape `size`, a tuple whose length is the rank.

    >>> nn.AdaptiveMeanPool((2, 3))(np.ones((1, 7, 5, 4))).shape
    (1, 2, 3, 4)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        return adaptive_mean(self._input(x), self.size)


class GlobalMaxPool(Layer):
    """The largest entry of each channel: `(N, *spatial, C)` to `(N, C)`."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = _with_pixels(spatial_input(as_float(x)))
        pixels = math.prod(x.shape[1:-1])
        # Not `jnp.max`, which would share the gradient among equal maxima.
        return max_pool(x.reshape(x.shape[0], pixels, x.shape[-1]), (pixels,))[:, 0]


class GlobalMeanPool(Layer):
    """The mean of each channel: `(N, *spatial, C)` to `(N, C)`."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = _with_pixels(spatial_input(as_float(x)))
        return x.mean(tuple(range(1, x.ndim - 1)))


def _with_pixels(x: jax.Array) -> jax.Array:
    if 0 in x.shape[1:-1]:
        raise ValueError(f"Expected at least one pixel to pool; got an input of shape {x.shape}.")
    return x

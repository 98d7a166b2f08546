"""Layers that standardise their input, then scale it by `weight` and shift it by `bias`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import checked_size
from fluxlet.core import Buffer, as_array, uses_batch_statistics
from fluxlet.core.arrays import is_half
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import (
    as_shape,
    check_last_axes,
    checked_activation,
    checked_features,
    spatial_input,
)
from fluxlet.nn._layer import Bias, Init, InputSize, Weighted, activated, in_type_of
from fluxlet.nn.init import ones, zeros
from fluxlet.ops.activations import Activation
from fluxlet.ops.batch_norm import batch_norm
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.group_norm import group_norm
from fluxlet.ops.kernels.statistics import are_statistics, blended
from fluxlet.ops.layer_norm import layer_norm, rms_norm


class _Normalisation(Weighted):
    def _configure(self, activation: Activation | None, affine: bool, eps: float) -> None:
        if not eps >= 0:
            raise ValueError(f"{type(self).__name__} expects an eps of 0 or more; got {eps}.")
        self.activation, self.affine, self.eps = checked_activation(self, activation), affine, eps

    def _create_affine(self, shape: tuple[int, ...], init: Init, bias: Bias) -> None:
        if self.affine:
            self._create(init, shape, bias, shape)
        else:
            self.weight = self.bias = None

    def _input(self, x: ArrayLike) -> jax.Array:
        """`x` in the weight's type, unless that is a half precision, which would lose digits."""
        if self.weight is None:
            return as_float(x)
        keeps_digits = is_half(self.weight) and getattr(x, "dtype", None) != self.weight.dtype
        return in_type_of(jnp.float32 if keeps_digits else self.weight, x)

    def _output(self, y: jax.Array) -> jax.Array:
        narrows = is_half(self.weight) and getattr(y, "dtype", None) == jnp.float32
        return y.astype(self.weight.dtype) if narrows else y

    def _settings(self) -> dict[str, Any]:
        return {name: v for name, v in super()._settings().items() if self.affine or name != "bias"}


class _Tracking(_Normalisation):
    """Normalises each channel, and may keep running statistics for use outside training."""

    mean: Any
    var: Any
    batches: Any = None
    momentum: Any

    def _track(self, track_stats: bool, momentum: float | None) -> None:
        is_cumulative = momentum is None and isinstance(self, BatchNorm)
        if not is_cumulative and (momentum is None or not 0 <= momentum <= 1):
            raise ValueError(f"{type(self).__name__} expects a momentum in [0, 1]; got {momentum}.")
        self.track_stats, self.momentum = track_stats, momentum

    def _build(self, channels: int, init: Init, bias: Bias) -> None:
        self.channels = channels
        self._create_affine((channels,), init, bias)
        self.mean = Buffer(zeros(channels), full_precision=True) if self.track_stats else None
        self.var = Buffer(ones(channels), full_precision=True) if self.track_stats else None
        if self.track_stats and self.momentum is None:
            self.batches = Buffer(np.zeros((), np.int32))

    def _is_tracked(self) -> bool:
        return self.track_stats and self.mean is not None

    def _by_running_statistics(self, x: jax.Array) -> jax.Array:
        options = {"mean": self.mean, "var": self.var, "eps": self.eps}
        y = batch_norm(x, self.weight, self.bias, **options, activation=self.activation)
        return self._output(y)

    def _next_share(self) -> Any:
        """How far the running statistics move towards this batch's."""
        if self.batches is not None:
            self.batches.set_value(self.batches + 1)
        if self.momentum is not None:
            return self.momentum
        if self.batches is None:
            raise ValueError(
                "A momentum of None needs a count of the batches. Build the layer with "
                "momentum=None, or give it one: layer.batches = fl.Buffer(0)."
            )
        return 1 / as_array(self.batches, self.mean.dtype)

    def _update(self, mean: jax.Array, biased_var: jax.Array, count: int) -> None:
        buffers, share, correction = (self.mean, self.var), self._next_share(), count / (count - 1)
        old, new = [as_array(b) for b in buffers], jax.lax.stop_gradient([mean, biased_var])
        if all(map(are_statistics, old, new)) and isinstance(share * correction, float):
            moved = blended(old, new, 1 - share, (share, share * correction))
        else:
            pairs = zip(old, (new[0], new[1] * correction), strict=True)
            moved = [(1 - share) * a + share * b.astype(a.dtype) for a, b in pairs]
        for buffer, value in zip(buffers, moved, strict=True):
            buffer.set_value(value)


class BatchNorm(_Tracking):
    """Standardises each channel of `(N, *spatial, C)` or `(N, C)` over the batch and space.

    In training it uses the batch's statistics, and moves the Buffers `mean` and `var` a share
    `momentum` of the way to them (to the unbiased variance). In testing, or when frozen, it uses
    those Buffers. Without `track_stats` it always uses the batch's. With `momentum=None` they are
    the plain average of all batches so far, which the Buffer `batches` counts.

    >>> norm = fl.trainmode(nn.BatchNorm(1, eps=0))
    >>> norm(np.array([[4.0], [6.0]])).tolist(), norm.mean.value.tolist()
    ([[-1.0], [1.0]], [0.5])
    """

    def __init__(
        self,
        channels: InputSize,
        activation: Activation | None = None,
        *,
        affine: bool = True,
        track_stats: bool = True,
        momentum: float | None = 0.1,
        eps: float = 1e-5,
        bias: Bias = True,
        init: Init = ones,
    ) -> None:
        self.channels = checked_size(self, "channels", channels, inferable=True)
        self._configure(activation, affine, eps)
        self._track(track_stats, momentum)
        self._build_or_wait(self.channels, init=init, bias=bias)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = _batch(self._input(x), self.channels)
        if self._is_tracked() and not uses_batch_statistics(self):
            return self._by_running_statistics(x)
        count = math.prod(x.shape[:-1])
        if count == 1:
            raise ValueError(
                f"Expected more than one value for each channel; got an input of shape {x.shape}. "
                "Drop a last batch of one with DataLoader(partial=False), or use GroupNorm."
            )
        y, mean, var = batch_norm(
            x, self.weight, self.bias, eps=self.eps, activation=self.activation, return_stats=True
        )
        if self._is_tracked() and count != 0:
            self._update(mean, var, count)
        return self._output(y)


class InstanceNorm(_Tracking):
    """Standardises each channel of each example of `(N, *spatial, C)` over space.

    The options are `BatchNorm`'s, but by default it has no weights and no running statistics.
    """

    def __init__(
        self,
        channels: InputSize,
        activation: Activation | None = None,
        *,
        affine: bool = False,
        track_stats: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        bias: Bias = True,
        init: Init = ones,
    ) -> None:
        self.channels = checked_size(self, "channels", channels, inferable=True)
        self._configure(activation, affine, eps)
        self._track(track_stats, momentum)
        self._build_or_wait(self.channels, init=init, bias=bias)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = spatial_input(self._input(x), channels=self.channels)
        if self._is_tracked() and not uses_batch_statistics(self):
            return self._by_running_statistics(x)
        count, space = math.prod(x.shape[1:-1]), tuple(range(1, x.ndim - 1))
        if count == 1:
            raise ValueError(f"Expected more than one pixel; got an input of shape {x.shape}.")
        if self._is_tracked() and x.size != 0:
            self._update(widened(x).mean(space).mean(0), widened(x).var(space).mean(0), count)
        y = group_norm(x, self.channels, self.weight, self.bias, eps=self.eps)
        return activated(self._output(y), None, self.activation)


class GroupNorm(_Normalisation):
    """Standardises each example of `(N, *spatial, C)` over space and each group of channels.

    >>> nn.GroupNorm(2, 6)(np.ones((4, 5, 5, 6))).shape
    (4, 5, 5, 6)
    """

    def __init__(
        self,
        groups: int,
        channels: InputSize,
        activation: Activation | None = None,
        *,
        affine: bool = True,
        eps: float = 1e-5,
        bias: Bias = True,
        init: Init = ones,
    ) -> None:
        self.groups = checked_size(self, "groups, which comes before channels,", groups)
        self.channels = checked_size(self, "channels", channels, inferable=True)
        self._configure(activation, affine, eps)
        self._build_or_wait(self.channels, init=init, bias=bias)

    def _build(self, channels: int, init: Init, bias: Bias) -> None:
        if channels % self.groups:
            raise ValueError(
                "GroupNorm(groups, channels) expects channels that are a multiple of the groups; "
                f"got {self.groups} groups and {channels} channels."
            )
        self.channels = channels
        self._create_affine((channels,), init, bias)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = _batch(self._input(x), self.channels)
        y = group_norm(x, self.groups, self.weight, self.bias, eps=self.eps)
        return activated(self._output(y), None, self.activation)


class _PerVector(_Normalisation):
    def _build(self, size: Any, init: Init, bias: Bias) -> None:
        self.size = size
        self._create_affine(as_shape(size), init, bias)

    def _normalised(self, op: Any, x: ArrayLike, *weights: Any) -> jax.Array:
        x, shape = self._input(x), as_shape(self.size)
        check_last_axes(x, shape)
        vectors = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
        flat = (None if w is None else jnp.ravel(as_array(w)) for w in weights)
        y = op(vectors, *flat, eps=self.eps).reshape(x.shape)
        return activated(self._output(y), None, self.activation)


class LayerNorm(_PerVector):
    """Standardises over the last axis or, if `size` is a shape, over the last few.

    >>> nn.LayerNorm(2, eps=0)(np.array([[1000.0, 1002.0]])).tolist()
    [[-1.0, 1.0]]
    """

    def __init__(
        self,
        size: InputSize | Sequence[int],
        activation: Activation | None = None,
        *,
        affine: bool = True,
        eps: float = 1e-5,
        bias: Bias = True,
        init: Init = ones,
    ) -> None:
        self.size = checked_features(self, size)
        self._configure(activation, affine, eps)
        self._build_or_wait(self.size, init=init, bias=bias)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._normalised(layer_norm, x, self.weight, self.bias)


class RMSNorm(_PerVector):
    """`x / sqrt(mean(x**2) + eps) * weight`, over the axes that a `LayerNorm` would take."""

    def __init__(
        self,
        size: InputSize | Sequence[int],
        *,
        affine: bool = True,
        eps: float = 1e-6,
        init: Init = ones,
    ) -> None:
        self.size = checked_features(self, size)
        self._configure(None, affine, eps)
        self._build_or_wait(self.size, init=init, bias=False)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return self._normalised(rms_norm, x, self.weight)


def _batch(x: jax.Array, channels: int) -> jax.Array:
    if x.ndim < 2:
        raise ValueError(f"Expected a batch, of shape (N, ..., {channels}); got {x.shape}.")
    check_last_axes(x, (channels,), "N, ...")
    return x

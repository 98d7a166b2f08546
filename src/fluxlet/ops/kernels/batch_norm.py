"""BatchNorm's kernels. Each direction is sums, then a pass over the data, with a psum between."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops import activations
from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary
from fluxlet.ops.kernels.dispatch.custom_backward import Arrays, with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, shard_count, sum_over_shards

Smooth = activations.Activation | None


def normalize(
    x: jax.Array, mean: Any, var: Any, weight: Any, bias: Any, *, eps: Any, relu: bool
) -> jax.Array:
    """In plain JAX, which XLA fuses with a residual sum that follows."""
    scale = jax.lax.rsqrt(var + eps)
    y = (widened(x) - _over(x, mean)) * _over(x, scale if weight is None else scale * weight)
    y = (y if bias is None else y + _over(x, bias)).astype(x.dtype)
    return activations.relu(y) if relu else y


def plain_normalize_batch(
    x: jax.Array, weight: Any, bias: Any, *, eps: Any, relu: bool, activation: Smooth = None
) -> Arrays:
    wide, axes = widened(x), range(x.ndim - 1)
    mean = wide.mean(axes)
    var = jnp.square(wide - _over(x, mean)).mean(axes)
    y = normalize(x, mean, var, weight, bias, eps=eps, relu=relu)
    return activation(y) if activation else y, mean, var


def _over(x: jax.Array, per_channel: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(per_channel, x.ndim)


def _call(kernel: str, *arrays: Any, activation: Smooth, **options: Any) -> Sequence[jax.Array]:
    if activation is None:
        return library.call(kernel, *arrays, **options)
    return library.call(f"gated_{kernel}", *arrays, activation=activation.__name__, **options)


def _native_normalize_batch(
    x: jax.Array, weight: Any, bias: Any, *, eps: float, relu: bool, activation: Smooth = None
) -> Arrays:
    channels = x.shape[-1:]
    mean, var = library.call("batch_moments", [x], [channels, channels])
    if shard_count() > 1:
        overall = sum_over_shards(mean) / shard_count()
        mean, var = overall, sum_over_shards(var + jnp.square(mean - overall)) / shard_count()
    if not (relu or activation):  # Then a residual sum usually follows, and XLA fuses the two.
        return normalize(x, mean, var, weight, bias, eps=eps, relu=False), mean, var
    inputs = [x, mean, var, weight, bias]
    (y,) = _call("batch_normalize", inputs, [x], eps=eps, relu=relu, activation=activation)
    return y, mean, var


def _gradients(
    x: Any,
    mean: Any,
    var: Any,
    weight: Any,
    bias: Any,
    dy: Any,
    *,
    eps: float,
    relu: bool,
    activation: Smooth = None,
) -> Arrays:
    """Those of x, weight and bias, given the moments of `x`."""
    if relu:
        dy = jnp.where(normalize(x, mean, var, weight, bias, eps=eps, relu=False) <= 0, 0, dy)
    if activation:
        y = normalize(x, mean, var, weight, bias, eps=eps, relu=False)
        (dy,) = jax.vjp(activation, widened(y))[1](widened(dy))
    dy, axes, count = widened(dy), range(x.ndim - 1), x.size // max(x.shape[-1], 1)
    scale = jax.lax.rsqrt(var + eps)
    standard = (widened(x) - _over(x, mean)) * _over(x, scale)
    dweight, dbias = (dy * standard).sum(axes), dy.sum(axes)
    dx = dy - _over(x, dbias / count) - standard * _over(x, dweight / count)
    dx *= _over(x, scale if weight is None else scale * weight)
    return dx.astype(x.dtype), dweight, dbias


def _native_gradients(
    x: jax.Array, *others: Any, activation: Smooth = None, **options: Any
) -> Arrays:
    channels, inputs = x.shape[-1:], [x, *others]
    sums = _call("batch_norm_sums", inputs, [channels, channels], activation=activation, **options)
    sums = sum_over_shards(sums)
    options["shards"] = shard_count()
    (dx,) = _call("batch_norm_gradient", [*inputs, *sums], [x], activation=activation, **options)
    return dx, *sums


def _outline(x: jax.Array, *_: Any, **__: Any) -> Arrays:
    per_channel = jax.lax.full_like(widened(x), 0, shape=x.shape[-1:])
    return x, per_channel, per_channel


_forward_kernel = Kernel(
    "batch_norm",
    plain_normalize_batch,
    [CpuLibrary(_native_normalize_batch, EVERY_FLOAT)],
    Split((0,), (0,)),
    _outline,
)
_backward_kernel = Kernel(
    "batch_norm_grad",
    _gradients,
    [CpuLibrary(_native_gradients, EVERY_FLOAT)],
    Split((0, 5), (0,)),
    _outline,
)


def _forward(x: jax.Array, weight: Any, bias: Any, **options: Any) -> tuple[Arrays, Any]:
    y, mean, var = _forward_kernel(x, weight, bias, **options)
    return (y, mean, var), (x, mean, var, weight, bias)


def _backward(saved: Any, dy: Any, dmean: Any, dvar: Any, **options: Any) -> Arrays:
    x, mean, *_ = saved
    dx, dweight, dbias = _backward_kernel(
        *saved, jnp.zeros_like(x) if dy is None else dy, **options
    )
    count = x.size // max(x.shape[-1], 1)
    if dmean is not None:
        dx += _over(x, dmean / count)
    if dvar is not None:
        dx += (x - _over(x, mean)) * _over(x, 2 * dvar / count)
    return dx, dweight, dbias


normalize_batch = with_backward("normalize_batch", _forward, _backward)

gated_batch_norm = with_backward("gated_batch_norm", _forward, _backward)
"""The same with a smooth `activation` in the place of `relu`. No further activation joins it."""

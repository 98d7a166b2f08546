"""GroupNorm and the activation after it, as one kernel each way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.activations import Activation
from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards

Array = jax.Array


def plain_group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    groups: int,
    eps: Any,
    activation: Activation | None,
) -> tuple[Array]:
    """The definition, in plain JAX."""
    grouped = widened(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    axes = (*range(1, x.ndim - 1), x.ndim)
    centred = grouped - grouped.mean(axes, keepdims=True)
    variance = jnp.square(centred).mean(axes, keepdims=True)
    y = (centred * jax.lax.rsqrt(variance + eps)).reshape(x.shape)
    if weight is not None:
        y *= jax.lax.broadcast_to_rank(weight.astype(y.dtype), y.ndim)
    if bias is not None:
        y += jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    return ((activation(y) if activation else y).astype(x.dtype),)


def _group_norm_grad(
    x: Array, weight: Array | None, bias: Array | None, dy: Array, **options: Any
) -> tuple[Array, Array, Array]:
    ones = jnp.ones(x.shape[-1], widened(x).dtype)
    weight = ones if weight is None else weight.astype(ones.dtype)
    bias = jnp.zeros_like(ones) if bias is None else bias.astype(ones.dtype)
    return jax.vjp(functools.partial(plain_group_norm, **options), x, weight, bias)[1]((dy,))


def _call(
    kernel: str,
    arrays: Sequence[Any],
    outputs: Sequence[library.Output],
    *,
    activation: Activation | None,
    **options: Any,
) -> Sequence[Array]:
    x, weight, bias, *others = arrays
    inputs = x, in_float32(weight), in_float32(bias), *others
    name = activation.__name__ if activation else "identity"
    return library.call(kernel, inputs, outputs, activation=name, **options)


def _native(*arrays: Any, **options: Any) -> Sequence[Array]:
    return _call("group_norm", arrays, arrays[:1], **options)


def _native_grad(*arrays: Any, **options: Any) -> Sequence[Array]:
    channels = arrays[0].shape[-1:]
    dx, *sums = _call("group_norm_grad", arrays, [arrays[0], channels, channels], **options)
    return dx, *sum_over_shards(sums)


def _grad_outline(x: Array, *_: Any, **__: Any) -> tuple[Array, Array, Array]:
    per_channel = jax.lax.full_like(widened(x), 0, shape=x.shape[-1:])
    return x, per_channel, per_channel


_value = Kernel(
    "group_norm",
    plain_group_norm,
    [CpuLibrary(_native, EVERY_FLOAT)],
    Split((0,), (0,), separable=True),
    lambda x, *_, **__: (x,),
)
_gradient = Kernel(
    "group_norm_grad",
    _group_norm_grad,
    [CpuLibrary(_native_grad, EVERY_FLOAT)],
    Split((0, 3), (0,)),
    _grad_outline,
)

group_norm = with_backward(
    "group_norm",
    lambda *inputs, **options: (_value(*inputs, **options), inputs),
    lambda inputs, dy, **options: _gradient(*inputs, dy, **options),
)
"""`plain_group_norm`, for a Python number `eps` and an activation that is in `FUSABLE`."""

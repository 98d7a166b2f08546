"""LayerNorm and RMSNorm in one pass over each row, each way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.lowering import sum_over_shards

Array = jax.Array


def plain_layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, eps: Any, centre: bool
) -> tuple[Array]:
    """The definition, in plain JAX. Without `centre` it is RMSNorm."""
    y = widened(x)
    if centre:
        y -= y.mean(-1, keepdims=True)
    y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + eps)
    if weight is not None:
        y *= jax.lax.broadcast_to_rank(weight.astype(y.dtype), y.ndim)
    if bias is not None:
        y += jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    return (y.astype(x.dtype),)


def _layer_norm_grad(
    x: Array, weight: Array | None, dy: Array, **options: Any
) -> tuple[Array, Array, Array]:
    ones = jnp.ones(x.shape[-1], widened(x).dtype)
    forward = functools.partial(plain_layer_norm, **options)
    weight = ones if weight is None else weight.astype(ones.dtype)
    return jax.vjp(forward, x, weight, ones)[1]((dy,))


def _sizes(x: Array, centre: bool) -> tuple[int, int, bool]:
    return x.size // x.shape[-1], x.shape[-1], centre


def _native(
    x: Array, weight: Array | None, bias: Array | None, *, eps: float, centre: bool
) -> Sequence[Array]:
    return library.call("layer_norm", (x, weight, bias), [x.shape], _sizes(x, centre), [eps])


def _native_grad(
    x: Array, weight: Array | None, dy: Array, *, eps: float, centre: bool
) -> Sequence[Array]:
    shapes = [x.shape, x.shape[-1:], x.shape[-1:]]
    dx, *sums = library.call("layer_norm_grad", (x, weight, dy), shapes, _sizes(x, centre), [eps])
    return dx, *sum_over_shards(sums)


_value = Kernel(plain_layer_norm, _native, split_inputs=(0,), split_outputs=(0,), separable=True)
_gradient = Kernel(_layer_norm_grad, _native_grad, split_inputs=(0, 2), split_outputs=(0,))


def _forward(x: Array, weight: Array | None, bias: Array | None, **options: Any) -> Any:
    return _value(x, weight, bias, **options), (x, weight)


def _backward(residuals: Any, dy: Array, **options: Any) -> Sequence[Array]:
    return _gradient(*residuals, dy, **options)


layer_norm = with_backward("layer_norm", _forward, _backward)
"""`plain_layer_norm`, for `x` of rank 2 or more and a Python number `eps`."""

"""LayerNorm and RMSNorm in one pass over each row, each way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards
from fluxlet.ops.kernels.gpu import reductions
from fluxlet.ops.kernels.gpu.arranged import as_rounded, on_gpus, stored

Array = jax.Array


def plain_layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, eps: Any, centre: bool
) -> tuple[Array]:
    """The definition, in plain JAX. Without `centre` it is RMSNorm."""
    y = widened(x)
    if centre:
        y -= y.mean(-1, keepdims=True)
    y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + eps)
    return (scaled_and_shifted(y, weight, bias).astype(x.dtype),)


def scaled_and_shifted(y: Array, weight: Array | None, bias: Array | None) -> Array:
    """`y * weight + bias` along the last axis, in the type of `y`."""
    if weight is not None:
        y *= jax.lax.broadcast_to_rank(weight.astype(y.dtype), y.ndim)
    if bias is not None:
        y += jax.lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
    return y


def _layer_norm_grad(
    x: Array, weight: Array | None, dy: Array, **options: Any
) -> tuple[Array, Array, Array]:
    ones = jnp.ones(x.shape[-1], widened(x).dtype)
    forward = functools.partial(plain_layer_norm, **options)
    weight = ones if weight is None else weight.astype(ones.dtype)
    return jax.vjp(forward, x, weight, ones)[1]((dy,))


def _grad_on_gpu(
    x: Array, weight: Array | None, dy: Array, *, eps: float, centre: bool
) -> Sequence[Array]:
    """A pass for each row's sums, and one for the rest."""
    wide, passed = widened(stored(x)), as_rounded(dy)
    scaled = passed if weight is None else passed * widened(weight).reshape(*[1] * (x.ndim - 1), -1)
    if centre:
        means, products = reductions.row_moments((wide, scaled))
        mean, drift = (each[..., None] for each in means)
        wide, drifted = wide - mean, scaled - drift
    else:
        totals = reductions.sums((wide * wide, wide * scaled), [x.ndim - 1])
        products, drifted = tuple(total / x.shape[-1] for total in totals), scaled
    scale = jax.lax.rsqrt(products[0] + eps)
    scale, along = (each[..., None] for each in (scale, products[1] * scale))
    standard = wide * scale
    dx = ((drifted - standard * along) * scale).astype(x.dtype)
    # XLA gives a kernel two sums of columns at most, and a dense layer's bias may take one.
    return dx, *(terms.sum(range(x.ndim - 1)) for terms in (passed * standard, passed))


def _native(
    x: Array, weight: Array | None, bias: Array | None, *, eps: float, centre: bool
) -> Sequence[Array]:
    inputs = x, in_float32(weight), in_float32(bias)
    return library.call("layer_norm", inputs, [x], eps=float(eps), centre=centre)


def _native_grad(
    x: Array, weight: Array | None, dy: Array, *, eps: float, centre: bool
) -> Sequence[Array]:
    outputs: list[library.Output] = [x, x.shape[-1:], x.shape[-1:]]
    dx, *totals = library.call(
        "layer_norm_grad", (x, in_float32(weight), dy), outputs, eps=float(eps), centre=centre
    )
    return dx, *sum_over_shards(totals)


_value = Kernel(
    "layer_norm",
    plain_layer_norm,
    [CpuLibrary(_native, EVERY_FLOAT)],
    Split((0,), (0,), separable=True),
)
_gradient = Kernel(
    "layer_norm_grad",
    _layer_norm_grad,
    [CpuLibrary(_native_grad, EVERY_FLOAT), *on_gpus(_grad_on_gpu)],
    Split((0, 2), (0,)),
)


def _forward(x: Array, weight: Array | None, bias: Array | None, **options: Any) -> Any:
    return _value(x, weight, bias, **options), (x, weight)


def _backward(residuals: Any, dy: Array, **options: Any) -> Sequence[Array]:
    return _gradient(*residuals, dy, **options)


layer_norm = with_backward("layer_norm", _forward, _backward)
"""`plain_layer_norm`, for `x` of rank 2 or more and a Python number `eps`."""

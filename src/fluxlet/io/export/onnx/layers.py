"""Fluxlet's kernels that ONNX has an operator or a usual spelling for, which runtimes speed up."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.io.export.onnx.products import matmul, pads
from fluxlet.io.export.onnx.sizes import is_known
from fluxlet.io.export.onnx.translation import named, node, rewrite
from fluxlet.ops.dtypes import repeated_over, widened
from fluxlet.ops.kernels.conv.primitive import convolve
from fluxlet.ops.kernels.norm_ending import finished
from fluxlet.ops.kernels.plain_attention import own_keys, visible_keys, with_lengths
from fluxlet.ops.windows import Window

Array = jax.Array


@named("relu", "stored_relu")
def _relu(x: Array) -> Array | None:
    return node("Relu", x) if jnp.issubdtype(x.dtype, jnp.floating) else None


@named("gelu_erf")
def _gelu(x: Array) -> Array:
    return node("Gelu", widened(x))


@named("gelu_tanh")
def _approximate_gelu(x: Array) -> Array:
    return node("Gelu", widened(x), approximate="tanh")


@named("swish")
def _swish(x: Array) -> Array:
    return widened(x) * node("Sigmoid", widened(x))


@rewrite("fluxlet_mean")
def _counted_mean(mean: Array, *_: Array, size: int) -> Array:
    return mean


@named("dense")
def _dense(
    x: Array, w: Array, b: Any, *, transposed: bool, activation: Any = None, slopes: bool = False
) -> Array | None:
    if slopes:
        return None
    y = matmul(x, (w.T if transposed else w).astype(x.dtype))
    y = y if b is None else node("Add", y, b.astype(x.dtype))
    return activation(y) if activation else y


@named("conv_with_epilogue", "conv_bias_relu")
def _conv(x: Array, w: Array, b: Array | None, *, conv: Any, relu: bool) -> Array | None:
    y = convolve(x, w, conv)
    y = y if b is None else y + repeated_over(b.astype(y.dtype), y)
    return _relu(y) if relu else y


@named("normalize")
def _batch_norm(x: Array, *others: Any, eps: float, activation: Any, **_: Any) -> list[Array]:
    mean, var, weight, bias, residual = others
    wide = _channels_first(widened(x))
    vectors = _vector(weight, 1, x), _vector(bias, 0, x), mean, var
    y = node("BatchNormalization", wide, *(v.astype(wide.dtype) for v in vectors), epsilon=eps)
    y = finished(_channels_last(y), residual, activation)
    return [y] if residual is None or activation is None else [y, y]


@named("layer_norm")
def _layer_norm(x: Array, weight: Any, bias: Any, *, eps: float, centre: bool) -> Array | None:
    if not centre:
        return None
    vectors = (v.astype(x.dtype) for v in (_vector(weight, 1, x), _vector(bias, 0, x)))
    return node("LayerNormalization", x, *vectors, epsilon=float(eps))


def _vector(given: Array | None, default: int, x: Array) -> Any:
    return np.full(x.shape[-1], default, x.dtype) if given is None else given


@named("max_pool")
def _max_pool(x: Array, *, window: Window) -> Array | None:
    if not _has_plain_padding(window):
        return None
    x = _channels_first(x)
    largest = functools.partial(
        _pooled, "MaxPool", window=window, dilations=window.each("dilation")
    )

    def mended(y: Array) -> Array:
        kinds = largest(jnp.where(jnp.isnan(x), 2, x > -np.inf).astype(np.float32))
        return jnp.where(kinds == 2, np.nan, jnp.where(kinds == 0, -np.inf, y))

    # ONNX Runtime's MaxPool passes over NaN and minus infinity. A sum shows cheaply if x has any.
    return _channels_last(jax.lax.cond(jnp.isfinite(x.sum()), lambda y: y, mended, largest(x)))


@named("mean_pool")
def _mean_pool(x: Array, *, window: Window, count_padding: bool) -> Array | None:
    if not _has_plain_padding(window):
        return None
    y = _pooled("AveragePool", _channels_first(x), window, count_include_pad=int(count_padding))
    return _channels_last(y)


def _has_plain_padding(window: Window) -> bool:
    return all(is_known(n) and 0 <= n < a.kernel for a in window.axes for n in (a.before, a.after))


def _pooled(name: str, x: Array, window: Window, **options: Any) -> Array:
    options |= {"kernel_shape": window.each("kernel"), "strides": window.each("stride")}
    shape = *x.shape[:2], *window.each("output")
    return node(name, x, shape=shape, pads=pads(window.padding), **options)


def _channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


def _channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


@named("attention")
def _attention(*inputs: Any, causal: bool, window: int, **options: Any) -> Array | None:
    q, k, v, mask, bias, seeds, lengths = inputs
    if seeds is not None or "differentiated" in options:  # The kernel has more results.
        return None
    queries, keys, q = q.shape[1], k.shape[1], widened(q)
    scores = _by_head(q.swapaxes(1, 2), widened(k).transpose(0, 2, 3, 1))
    scores *= 1 / math.sqrt(q.shape[3])
    sees_itself = mask is None and bias is None and lengths is None and queries == keys
    mask = with_lengths(mask, lengths, keys)
    if (mask := visible_keys(mask, own_keys(queries, keys), keys, causal, window)) is not None:
        bias = jnp.where(mask, 0 if bias is None else bias, np.array(-np.inf, q.dtype))
    alive = None
    if bias is not None and not sees_itself:  # A query that may attend to no key gives zeros.
        alive = (bias != -np.inf).any(-1, keepdims=True)
        bias = jnp.where(alive, bias, 0)
    scores = scores if bias is None else scores + bias.astype(q.dtype)
    y = _by_head(node("Softmax", scores).astype(v.dtype), v.swapaxes(1, 2))
    return (y if alive is None else y * alive.astype(y.dtype)).swapaxes(1, 2)


def _by_head(a: Array, b: Array) -> Array:
    """`a @ b`, where each head of `b` serves some neighbouring heads of `a`."""
    (n, heads, *sizes), shared = a.shape, b.shape[1]
    if heads == shared:
        return matmul(a, b)
    grouped = matmul(a.reshape(n, shared, heads // shared, *sizes), b[:, :, None])
    return jax.lax.collapse(grouped, 1, 3)

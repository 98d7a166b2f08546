"""Attention in tiles on the CPU, through cuDNN on NVIDIA GPUs, and in plain JAX elsewhere.

Every function here takes `q, k, v, mask, bias, seeds`. The mask and the bias have four axes, and
`seeds`, one for each query of each head, are given if there is dropout.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.handles.random import avalanche
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.lowering import sum_over_shards
from fluxlet.ops.kernels.gpu import cudnn_attention

Array = jax.Array
_INPUTS = 6


def _scores(q: Array, k: Array, mask: Array | None, bias: Array | None, causal: bool) -> Array:
    """`(N, heads, T, S)`, in at least float32."""
    (n, queries, heads, size), (_, keys, key_heads, _) = q.shape, k.shape
    wide = jnp.promote_types(q.dtype, jnp.float32)
    grouped = q.reshape(n, queries, key_heads, heads // key_heads, size)
    scores = jnp.einsum("ntkgd,nskd->nkgts", grouped, k, preferred_element_type=wide)
    scores = scores.reshape(n, heads, queries, keys) / math.sqrt(size)
    if bias is not None:
        scores += bias.astype(wide)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    if causal:
        scores = jnp.where(jnp.tri(queries, keys, keys - queries, dtype=bool), scores, -jnp.inf)
    return scores


def _hashes(seeds: Array, keys: int) -> Array:
    """Random bits for each weight, which any tile can find again."""
    positions = jax.lax.broadcasted_iota(np.uint32, (*seeds.shape, keys), seeds.ndim)
    return avalanche(seeds[..., None] + positions * np.uint32(0x9E3779B9))


def _drop_below(dropout: float) -> np.uint32:
    return np.uint32(int(dropout * 2**32))


def _mix(weights: Array, v: Array) -> Array:
    (n, heads, queries, keys), (_, _, key_heads, size) = weights.shape, v.shape
    grouped = weights.astype(v.dtype).reshape(n, key_heads, heads // key_heads, queries, keys)
    return jnp.einsum("nkgts,nskd->ntkgd", grouped, v).reshape(n, queries, heads, size)


def _attention(*inputs: Any, causal: bool, dropout: float) -> tuple[Array, Array, Array]:
    """The output, and the peaks and shares that native/attention/problem.h describes."""
    q, k, v, mask, bias, seeds = inputs
    scores = _scores(q, k, mask, bias, causal)
    peaks = jax.lax.stop_gradient(scores).max(-1, initial=-jnp.inf)
    peaks = jnp.where(peaks == -jnp.inf, 0, peaks)
    weights = jnp.exp(scores - peaks[..., None])
    totals = weights.sum(-1)
    shares = jnp.where(totals == 0, 0, 1 / jnp.where(totals == 0, 1, totals))
    weights *= shares[..., None]
    if seeds is not None:
        dropped = _hashes(seeds, k.shape[1]) < _drop_below(dropout)
        weights = jnp.where(dropped, 0, weights / (1 - dropout))
    return _mix(weights, v), peaks, shares


def _attention_grad(*arrays: Any, **options: Any) -> tuple[Array, ...]:
    def output(*qkv: Array) -> Array:
        return _attention(*qkv, *arrays[3:_INPUTS], **options)[0]

    return jax.vjp(output, *arrays[:3])[1](arrays[-1])


def _attention_grad_bias(*arrays: Any, **options: Any) -> tuple[Array, ...]:
    def output(bias: Array) -> Array:
        return _attention(*arrays[:4], bias, arrays[5], **options)[0]

    return jax.vjp(output, arrays[4])[1](arrays[-1])


def _on_cuda(*inputs: Any, **options: Any) -> Sequence[Array]:
    y, *statistics = _attention(*inputs, **options)
    # No backward pass on a GPU reads the statistics, so XLA drops the plain scores with them.
    fused = cudnn_attention.attention(*inputs, causal=options["causal"])
    return (y if fused is None else fused[0]), *statistics


def _grad_on_cuda(*arrays: Any, **options: Any) -> Sequence[Array]:
    fused = cudnn_attention.attention(*arrays[:_INPUTS], causal=options["causal"])
    return _attention_grad(*arrays, **options) if fused is None else fused[1](arrays[-1])


def _steps(x: Array | None) -> list[int]:
    shape = (1,) * 4 if x is None else x.shape
    return [math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0 for axis in range(4)]


def _call(
    kernel: str, arrays: Sequence[Any], shapes: Sequence[Any], *, causal: bool, dropout: float
) -> Sequence[Array]:
    q, _, v, mask, bias = arrays[:5]
    (n, queries, heads, size), (_, keys, key_heads, value_size) = q.shape, v.shape
    sizes = (n, queries, keys, heads, key_heads, size, value_size)
    ints = (*sizes, causal, int(_drop_below(dropout)), *_steps(mask), *_steps(bias))
    return library.call(kernel, arrays, shapes, ints, [1 / (1 - dropout)])


def _native(*inputs: Any, **options: Any) -> Sequence[Array]:
    (n, queries, heads, _), value_size = inputs[0].shape, inputs[2].shape[-1]
    shapes = [(n, queries, heads, value_size), (n, heads, queries), (n, heads, queries)]
    return _call("attention", inputs, shapes, **options)


def _native_grad(*arrays: Any, **options: Any) -> Sequence[Array]:
    return _call("attention_grad", arrays, [x.shape for x in arrays[:3]], **options)


def _native_grad_bias(*arrays: Any, **options: Any) -> Sequence[Array]:
    return _call("attention_grad_bias", arrays, [arrays[4].shape], **options)


def _summed_grad_bias(*arrays: Any, **options: Any) -> Sequence[Array]:
    return sum_over_shards(_native_grad_bias(*arrays, **options))


@functools.cache
def _kernels_for(shared: tuple[int, ...]) -> tuple[Callable[..., tuple[Array, ...]], ...]:
    """The three passes, for when all examples share the inputs at these positions."""
    split = tuple(index for index in range(_INPUTS + 4) if index not in shared)
    if 4 in shared:
        grad_bias = Kernel(_attention_grad_bias, _summed_grad_bias, split)
    else:
        grad_bias = Kernel(_attention_grad_bias, _native_grad_bias, split, (0,), separable=True)
    return (
        Kernel(_attention, _native, split, (0, 1, 2), cuda=_on_cuda, separable=True),
        Kernel(_attention_grad, _native_grad, split, (0, 1, 2), cuda=_grad_on_cuda, separable=True),
        grad_bias,
    )


def _kernels(inputs: Sequence[Any]) -> tuple[Callable[..., tuple[Array, ...]], ...]:
    batch = inputs[0].shape[0]
    shared = (i for i in (3, 4) if inputs[i] is None or inputs[i].shape[0] != batch)
    return _kernels_for(tuple(shared))


def _forward(*inputs: Any, **options: Any) -> Any:
    y, *statistics = _kernels(inputs)[0](*inputs, **options)
    return (y,), (*inputs, y, *statistics)


def _backward(residuals: Any, dy: Array, **options: Any) -> Sequence[Array | None]:
    _, grad, grad_bias = _kernels(residuals)
    # A call of its own, so that XLA drops it unless the bias is trained.
    dbias = None if residuals[4] is None else grad_bias(*residuals, dy, **options)[0]
    return *grad(*residuals, dy, **options), None, dbias, None


attention = with_backward("attention", _forward, _backward)
"""`(q, k, v, mask, bias, seeds, *, causal, dropout) -> (y,)`."""

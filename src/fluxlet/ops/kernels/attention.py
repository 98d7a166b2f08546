"""Attention in tiles on the CPU, through cuDNN on NVIDIA GPUs, and in plain JAX elsewhere.

Every function here takes `q, k, v, mask, bias, seeds`. The mask and the bias have four axes, and
`seeds`, one for each query of each head, are given if there is dropout. A `window` of 0 is none.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.arrays import is_half
from fluxlet.core.handles.random import avalanche
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards
from fluxlet.ops.kernels.gpu import cudnn_attention

Array = jax.Array
_BIAS, _INPUTS = 4, 6


def scores_of(
    q: Array, k: Array, mask: Array | None, bias: Array | None, causal: bool, window: int
) -> Array:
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
    if window:
        distances = jnp.arange(keys - queries, keys)[:, None] - jnp.arange(keys)[None]
        scores = jnp.where(abs(distances) < window, scores, -jnp.inf)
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


def _attention(
    *inputs: Any, causal: bool, window: int, dropout: float
) -> tuple[Array, Array, Array]:
    """The output, and the peaks and shares that native/attention/problem.h describes."""
    q, k, v, mask, bias, seeds = inputs
    scores = scores_of(q, k, mask, bias, causal, window)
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


def _attention_grad_bias(*arrays: Any, shared: bool, **options: Any) -> tuple[Array, ...]:
    def output(bias: Array) -> Array:
        return _attention(*arrays[:4], bias, arrays[5], **options)[0]

    return jax.vjp(output, arrays[4])[1](arrays[-1])


def _call(
    kernel: str,
    arrays: Sequence[Any],
    outputs: Sequence[Any],
    *,
    causal: bool,
    window: int,
    dropout: float,
) -> Sequence[Array]:
    drop_below, keep_factor = int(_drop_below(dropout)), 1 / (1 - dropout)
    return library.call(
        kernel,
        arrays,
        outputs,
        causal=bool(causal),
        window=window,
        drop_below=drop_below,
        keep_factor=keep_factor,
        **library.product_options(arrays[0]),
    )


def _in_types_taken(arrays: Sequence[Any]) -> list[Any]:
    """Half precision stays if q, k and v share it. The bias is float32."""
    stays = arrays[0].dtype == arrays[1].dtype == arrays[2].dtype
    half = [i for i, array in enumerate(arrays) if array is not None and is_half(array)]
    return [
        in_float32(a) if i in half and (i == _BIAS or not stays) else a
        for i, a in enumerate(arrays)
    ]


def _native(*given: Any, **options: Any) -> Sequence[Array]:
    inputs = _in_types_taken(given)
    (n, queries, heads, _), v = inputs[0].shape, inputs[2]
    y, statistic = library.like(v, (n, queries, heads, v.shape[-1])), (n, heads, queries)
    return _call("attention", inputs, [y, statistic, statistic], **options)


def _native_grad(*arrays: Any, **options: Any) -> Sequence[Array]:
    return _call(
        "attention_grad", _in_types_taken(arrays), [a.shape for a in arrays[:3]], **options
    )


def _native_grad_bias(*arrays: Any, shared: bool, **options: Any) -> Sequence[Array]:
    dbias = _call("attention_grad_bias", _in_types_taken(arrays), [arrays[_BIAS].shape], **options)
    return sum_over_shards(dbias) if shared else dbias


_value = Kernel(
    "attention", _attention, [CpuLibrary(_native, EVERY_FLOAT), cudnn_attention.forward(_attention)]
)
_gradient = Kernel(
    "attention_grad",
    _attention_grad,
    [CpuLibrary(_native_grad, EVERY_FLOAT), cudnn_attention.BACKWARD],
)
_bias_gradient = Kernel(
    "attention_grad_bias", _attention_grad_bias, [CpuLibrary(_native_grad_bias, EVERY_FLOAT)]
)


def _split(arrays: Sequence[Any]) -> Split:
    """Every array has the batch as its first axis, but for a mask or bias that examples share."""
    batch = arrays[0].shape[0]
    inputs = tuple(i for i, x in enumerate(arrays) if x is not None and x.shape[0] == batch)
    return Split(inputs, (0, 1, 2), separable=True)


def _forward(*inputs: Any, **options: Any) -> Any:
    y, *statistics = _value.call_split(_split(inputs), *inputs, **options)
    return (y,), (*inputs, y, *statistics)


def _backward(residuals: Any, dy: Array, **options: Any) -> Sequence[Array | None]:
    arrays, dbias = (*residuals, dy), None
    split = _split(arrays)
    if arrays[_BIAS] is not None:  # A call of its own, so that XLA drops it unless it is trained.
        shared = _BIAS not in split.inputs
        bias_split = Split(split.inputs) if shared else split
        (dbias,) = _bias_gradient.call_split(bias_split, *arrays, shared=shared, **options)
    return *_gradient.call_split(split, *arrays, **options), None, dbias, None


attention = with_backward("attention", _forward, _backward)
"""`(q, k, v, mask, bias, seeds, *, causal, window, dropout) -> (y,)`."""

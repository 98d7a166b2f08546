"""Scaled dot-product attention."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._checks import check_not_traced
from fluxlet.core import as_array, next_key
from fluxlet.ops.kernels import attention as kernels


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: bool = False,
    dropout: float = 0.0,
    key: jax.Array | None = None,
) -> jax.Array:
    """`softmax(q kᵀ / sqrt(d) + bias) v` for each head, of shape `(N, T, heads, d_v)`.

    A query that may attend to no key gives zeros, and finite gradients. On the CPU the scores are
    never stored, so memory grows only linearly with the length. Hidden keys may hold
    anything, but hidden values must be finite, since they may be multiplied by zero.

    Args:
        q: Queries, `(N, T, heads, d)`.
        k: Keys, `(N, S, key_heads, d)`. Each key head serves `heads // key_heads` neighbouring
            query heads.
        v: Values, `(N, S, key_heads, d_v)`.
        mask: Booleans that broadcast to `(N, heads, T, S)`; `True` attends.
        bias: Numbers added to the scores, which broadcast to `(N, heads, T, S)`.
        causal: Hides later keys. The last query is aligned to the last key, so query `t` sees
            the keys up to `t + S - T`.
        dropout: The probability of dropping each attention weight.
        key: The random key for `dropout`; by default `fl.next_key()`.

    Examples:
        >>> q = k = np.zeros((1, 3, 1, 4))
        >>> v = np.array([2.0, 4.0, 9.0]).reshape(1, 3, 1, 1)
        >>> [round(y, 3) for y in ops.attention(q, k, v, causal=True).ravel().tolist()]
        [2.0, 3.0, 5.0]
    """
    q, k, v = as_array(q), as_array(k), as_array(v)
    _check_inputs(q, k, v)
    check_not_traced("attention", "dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"attention expects a dropout in [0, 1), but got {dropout}")
    dtype = jnp.result_type(q, k, v)
    q, k, v = q.astype(dtype), k.astype(dtype), v.astype(dtype)
    scores_shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    mask, bias = _checked_mask(mask, scores_shape), _checked_bias(bias, scores_shape)
    seeds = None
    if dropout:
        seeds = jax.random.bits(next_key() if key is None else key, scores_shape[:3], jnp.uint32)
    return kernels.attention(q, k, v, mask, bias, seeds, causal=causal, dropout=float(dropout))[0]


def _check_inputs(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    got = f"but got q {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention expects arrays of shape (N, T, heads, d), {got}")
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"attention expects one value for each key, {got}")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or q.shape[3] == 0:
        raise ValueError(f"attention expects q and k to share N and a positive d, {got}")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(
            f"attention expects the query heads to be a multiple of the key heads, {got}; "
            "the order of the axes is (N, T, heads, d)"
        )
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"attention expects a floating-point {name}, but got {x.dtype}")


def _checked_mask(mask: Any, scores_shape: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    mask = as_array(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"attention expects a boolean mask in which True attends, but got {mask.dtype}; "
            "compare it with zero, or pass numbers to be added to the scores as `bias`"
        )
    return _with_four_axes("mask", mask, scores_shape)


def _checked_bias(bias: Any, scores_shape: tuple[int, ...]) -> jax.Array | None:
    if bias is None:
        return None
    bias = as_array(bias)
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(
            f"attention expects a floating-point bias, but got {bias.dtype}; "
            "pass booleans as `mask`"
        )
    return _with_four_axes("bias", bias, scores_shape)


def _with_four_axes(name: str, x: jax.Array, scores_shape: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(n not in (1, full) for n, full in zip(shape, scores_shape, strict=True)):
        raise ValueError(
            f"attention expects a {name} that broadcasts to (N, heads, T, S) = {scores_shape}, "
            f"but got {x.shape}; index one of shape (N, S) with [:, None, None, :]"
        )
    return x.reshape(shape)

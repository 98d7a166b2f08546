"""Scaled dot-product attention."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._checks import check_not_traced, checked_count
from fluxlet.core import as_array, next_key
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import widened
from fluxlet.ops.indexing import checked_lengths
from fluxlet.ops.kernels import attention as kernels
from fluxlet.ops.kernels.plain_attention import scores_of, with_lengths

with_ordinary_keys = jax.make_user_context(default_value=False)
"""`with with_ordinary_keys(True)` promises finite hidden keys, which a GPU then need not clear."""


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    key_lengths: ArrayLike | None = None,
    window: int | None = None,
    scale: Any = None,
    dropout: float = 0.0,
    key: jax.Array | None = None,
) -> jax.Array:
    """`softmax(scale * q kᵀ + bias) v` for each head, of shape `(N, T, heads, d_v)`.

    A query that may attend to no key gives zeros, and finite gradients. The scores are not stored,
    so memory grows only linearly with the length. Hidden keys may hold anything, but hidden values
    must be finite, since they may be multiplied by zero.

    Args:
        q: Queries, `(N, T, heads, d)`.
        k: Keys, `(N, S, key_heads, d)`. Each key head serves `heads // key_heads` neighbouring
            query heads.
        v: Values, `(N, S, key_heads, d_v)`.
        mask: Booleans that broadcast to `(N, heads, T, S)`; `True` attends.
        bias: Numbers added to the scores, which broadcast to `(N, heads, T, S)`.
        causal: Hides later keys. The last query is aligned to the last key, so query `t` sees
            the keys up to `t + S - T`.
        key_lengths: `(N,)`. Hides each example's keys from this index on.
        window: Hides the keys that are this far from a query or further, aligned as for `causal`.
            With `causal`, a query sees `window` keys, its own among them.
        scale: By default `1 / sqrt(d)`.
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
    q, k, v = _rescaled(q, scale).astype(dtype), k.astype(dtype), v.astype(dtype)
    shape = scores_shape(q, k)
    mask, bias = checked_mask(mask, shape), checked_bias(bias, shape)
    seeds, lengths = None, _lengths(key_lengths, shape)
    if dropout:
        seeds = jax.random.bits(next_key() if key is None else key, shape[:3], jnp.uint32)
    options = {"causal": causal, "window": _window(window, shape), "dropout": float(dropout)}
    if with_ordinary_keys.value:
        options["ordinary_keys"] = True
    return kernels.attention(q, k, v, mask, bias, seeds, lengths, **options)[0]


def attention_weights(
    q: jax.Array,
    k: jax.Array,
    *,
    mask: ArrayLike | None,
    bias: ArrayLike | None,
    causal: bool,
    key_lengths: ArrayLike | None,
    window: int | None,
    scale: Any,
) -> jax.Array:
    """The weights that `attention` gives the values, `(N, heads, T, S)`, before any dropout."""
    shape = scores_shape(q, k)
    mask, bias = checked_mask(mask, shape), checked_bias(bias, shape)
    mask = with_lengths(mask, _lengths(key_lengths, shape), shape[3])
    scores = scores_of(_rescaled(q, scale), k, mask, bias, causal, _window(window, shape))
    return jax.nn.softmax(scores, where=scores != -jnp.inf).astype(q.dtype)


def scores_shape(q: jax.Array, k: jax.Array) -> tuple[int, ...]:
    return q.shape[0], q.shape[2], q.shape[1], k.shape[1]


def _rescaled(q: jax.Array, scale: Any) -> jax.Array:
    """`q`, such that the kernels' own `1 / sqrt(d)` gives `scale`, which may then be trained."""
    if scale is None:
        return q
    if jnp.ndim(scale):
        raise ValueError(f"attention expects one number as its scale, but got {jnp.shape(scale)}")
    wide = widened(q)
    return (wide * (as_array(scale, wide.dtype) * math.sqrt(q.shape[3]))).astype(q.dtype)


def _window(window: int | None, shape: tuple[int, ...]) -> int:
    """The kernels' window: 0 if it would hide nothing."""
    size = 0 if window is None else checked_count(window, "window", least=1)
    is_free = any(map(jax.export.is_symbolic_dim, shape[2:]))
    return size if is_free or size < max(shape[2:]) else 0


def _lengths(key_lengths: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """Clipped, since traced lengths are not checked, and cuDNN would read as far as they say."""
    if key_lengths is None:
        return None
    batch, *_, keys = shape
    lengths = checked_lengths(key_lengths, batch, keys, "key_lengths")
    return jnp.clip(lengths, 0, keys).astype(jnp.int32)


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


def checked_mask(mask: ArrayLike | None, scores_shape: tuple[int, ...]) -> jax.Array | None:
    """`mask` with four axes."""
    if mask is None:
        return None
    mask = as_array(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"attention expects a boolean mask in which True attends, but got {mask.dtype}; "
            "compare it with zero, or pass numbers to be added to the scores as `bias`"
        )
    return _with_four_axes("mask", mask, scores_shape)


def checked_bias(bias: ArrayLike | None, scores_shape: tuple[int, ...]) -> jax.Array | None:
    """`bias` with four axes."""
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
    if x.ndim in (2, 3) and x.shape[0] == scores_shape[0] > 1:
        _warn_of_two_readings(name, x.shape)
    return x.reshape(shape)


def _warn_of_two_readings(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) == 2:
        axes, this = "(T, S)", f"{name}[None, None]"
        other = f"For padding, (N, S), pass key_lengths or {name}[:, None, None, :]."
    else:
        axes, this = "(heads, T, S)", f"{name}[None]"
        other = f"For (N, T, S), pass {name}[:, None]."
    warnings.warn(
        f"A {name} of shape {shape} is read as {axes}, but its first axis is also as long as the "
        f"batch. {other} To keep this reading and silence this, pass {this}.",
        stacklevel=5,
    )

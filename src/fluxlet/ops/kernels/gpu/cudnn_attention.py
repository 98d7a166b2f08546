"""Attention with our rules, in the terms of cuDNN's. The arguments are ../plain_attention.py's.

cuDNN hides keys cheaply by lengths, and by causality and its window if they align to the first key.
Anything else becomes a `T x S` bias in half precision, whose gradient it always computes. It
promises nothing for a row with no key, nor for any result past a length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlet.ops.kernels.dispatch.shards import devices_in_mesh
from fluxlet.ops.kernels.plain_attention import own_keys, peaks_of, visible_keys, with_lengths

Array = jax.Array

# A bias this far below its row's largest hides a key. It is half of what JAX adds to hide one in
# float16, and cuDNN mishandles large numbers other than JAX's powers of two.
_FAR_BELOW = 2**14
_LARGEST_BIAS = 2**30


class _Mode(NamedTuple):
    causal: bool = False
    window: int = 0
    differentiated: bool = False
    ordinary_keys: bool = False


def objection(*inputs: Any, causal: bool, window: int, **_: Any) -> str | None:
    """Why cuDNN cannot take inputs of these types, and what the user could do about it."""
    q, k, v, mask, bias, seeds, lengths = inputs
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return (
            f"it takes float16 and bfloat16, not {q.dtype}. Train with precision='bf16', or "
            "convert the model with fl.bf16"
        )
    if seeds is not None:
        return (
            "JAX does not offer its dropout on the attention weights. Set each "
            "MultiHeadAttention's dropout to 0; other dropout can stay"
        )
    if any(capability < 8 for capability in _compute_capabilities()):
        return "its fused attention needs an Ampere or later GPU"
    if (size := max(q.shape[3], v.shape[3])) > _largest_head():
        return f"it takes heads of up to {_largest_head()} features, not {size}. Use more heads"
    mode = _Mode(causal, window)
    if _needs_bias(q, k, mask, bias, mode) and _is_bias_huge(q, k, mask, bias, lengths):
        return (
            "it would need the mask or bias as an array of over 2 GiB. Hide keys only with "
            "key_lengths, causal and a causal window, or use a smaller batch"
        )
    return _refusal(q.dtype, size)


def _compute_capabilities() -> list[float]:
    """With no GPU here the program is for another machine, and nothing is known."""
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return [float(getattr(gpu, "compute_capability", 0)) for gpu in gpus]


def _largest_head() -> int:
    """JAX allows 256 on later cards too, where cuDNN's backward pass may then refuse it."""
    return 256 if set(_compute_capabilities()) == {9.0} else 128


def _is_bias_huge(q: Any, k: Any, mask: Any, bias: Any, lengths: Any) -> bool:
    shapes = [x.shape[:2] for x in (mask, bias) if x is not None]
    examples, heads = jnp.broadcast_shapes((1 if lengths is None else q.shape[0], 1), *shapes)
    on_each = math.ceil(examples / devices_in_mesh())
    return on_each * heads * q.shape[1] * k.shape[1] > _LARGEST_BIAS


def _refusal(dtype: Any, size: int) -> str | None:
    x = jax.ShapeDtypeStruct((1, 2, 1, size), dtype)
    try:
        jax.eval_shape(lambda x: _fused(x, x, x, _Mode()), x)
    except RuntimeError as error:
        return f"JAX says: {str(error).rstrip('.')}. Install Fluxlet's cuda extra"
    return None


def with_pull_back(*inputs: Any, **options: Any) -> tuple[Array, Callable[[Array], Sequence[Any]]]:
    """The result, and a function from its gradient to those of q, k, v and the bias."""
    q, k, v, mask, bias, *others = inputs

    def attend(q: Array, k: Array, v: Array, bias: Array | None) -> Array:
        return attention(q, k, v, mask, bias, *others, differentiated=True, **options)

    return jax.vjp(attend, q, k, v, bias)


def attention(
    *inputs: Any,
    causal: bool,
    window: int,
    differentiated: bool = False,
    ordinary_keys: bool = False,
    **_: Any,
) -> Array:
    q, k, v, mask, bias, _, lengths = inputs
    causal = causal and q.shape[1] > 1  # One query sees every key.
    mode = _Mode(causal, window, differentiated, ordinary_keys)
    if _needs_bias(q, k, mask, bias, mode):
        return _with_bias(q, k, v, mask, bias, lengths, mode)
    if mask is not None:
        return _with_visible_keys_first(q, k, v, with_lengths(mask, lengths, k.shape[1]), mode)
    return _fused(q, k, v, mode) if lengths is None else _with_lengths(q, k, v, lengths, mode)


def _needs_bias(q: Any, k: Any, mask: Any, bias: Any, mode: _Mode) -> bool:
    queries, keys = q.shape[1], k.shape[1]
    if bias is not None:
        return True
    if mask is not None:  # For one query, a bias costs less than reordering the keys.
        return mask.shape[1:3] != (1, 1) or mode.causal or mode.window > 0 or queries == 1
    return queries != keys if mode.causal and queries > 1 else mode.window > 0


def _fused(
    q: Array,
    k: Array,
    v: Array,
    mode: _Mode,
    *,
    mask: Array | None = None,
    bias: Array | None = None,
    lengths: Array | None = None,
    query_lengths: Array | None = None,
) -> Array:
    """cuDNN's own attention, on arrays that are padded to sizes that it takes.

    It has one head size, a multiple of 8, and wants two keys. JAX trains on even lengths only.
    """
    (examples, queries, _, size), (_, keys, _, value_size) = q.shape, v.shape
    multiple, width = 2 if mode.differentiated else 1, _rounded_up(max(size, value_size), 8)
    rows, columns = _rounded_up(queries, multiple), max(_rounded_up(keys, multiple), 2)
    if lengths is None and columns > keys and not mode.causal:
        lengths = jnp.full(examples, keys, jnp.int32)
    attend: Callable[..., Array] = jax.nn.dot_product_attention
    y = attend(
        _padded(q, {1: rows, 3: width}),
        *(_padded(x, {1: columns, 3: width}) for x in (k, v)),
        bias=None if bias is None else _padded(bias, {2: rows, 3: columns}),
        mask=None if mask is None else _padded(mask, {2: rows, 3: columns}, True),
        scale=1 / math.sqrt(size),
        is_causal=mode.causal,
        query_seq_lengths=query_lengths,
        key_value_seq_lengths=lengths,
        local_window_size=(mode.window - 1, 0) if mode.window else None,
        implementation="cudnn",
    )
    return y[:, :queries, :, :value_size]


def _with_lengths(q: Array, k: Array, v: Array, lengths: Array, mode: _Mode) -> Array:
    """It copies neither k nor v, which may be a whole cache."""
    queries, at_least_one = q.shape[1], jnp.maximum(lengths, 1)
    # The queries after these have left the last key behind.
    reach = jnp.minimum(at_least_one + (mode.window or queries) - 1, queries)
    with_keys = jnp.where(lengths > 0, reach, 0)
    q, k, v = _trained_up_to(with_keys, q), _trained_up_to(lengths, k), _trained_up_to(lengths, v)
    y = _fused(q, k, v, mode, lengths=at_least_one, query_lengths=reach)
    return jnp.where(_before(with_keys, queries), y, 0)


def _with_visible_keys_first(q: Array, k: Array, v: Array, mask: Any, mode: _Mode) -> Array:
    """Without causality the keys' order does not matter, so their mask can become lengths.

    Hidden keys and values become zeros, so an example with no key can attend to one of those.
    """
    visible = jnp.broadcast_to(mask[:, 0, 0], k.shape[:2])
    lengths = visible.sum(1, dtype=jnp.int32)
    places = jnp.where(visible, visible.cumsum(1, dtype=jnp.int32) - 1, k.shape[1])
    examples, sources = jnp.indices(places.shape, jnp.int32)
    sources = jnp.full_like(places, k.shape[1]).at[examples, places].set(sources, mode="drop")
    k, v = (_reordered(x, sources, places) for x in (k, v))
    return _fused(q, k, v, mode, lengths=jnp.maximum(lengths, 1))


def _taken(x: Array, sources: Array) -> Array:
    """Each example's rows at its `sources`, with zeros for one that is past the end."""
    return jax.vmap(functools.partial(jnp.take, axis=0, mode="fill", fill_value=0))(x, sources)


@jax.custom_vjp
def _reordered(x: Array, sources: Array, places: Array) -> Array:
    """Its gradient is a gather too, where JAX's would clear an array and scatter into it."""
    return _taken(x, sources)


_reordered.defvjp(
    lambda x, sources, places: (_taken(x, sources), places),
    lambda places, dy: (_taken(dy, places), None, None),
)


def _with_bias(
    q: Array, k: Array, v: Array, mask: Any, bias: Any, lengths: Any, mode: _Mode
) -> Array:
    """A row with no key is given them all, and its result is cleared."""
    queries, keys = q.shape[1], k.shape[1]
    real, own = with_lengths(mask, lengths, keys), own_keys(queries, keys)
    visible = visible_keys(real, own, keys, mode.causal, mode.window)
    visible = jnp.ones((1, 1, queries, keys), bool) & (True if visible is None else visible)
    if (mask is not None or mode.window) and not mode.ordinary_keys:
        k = _without_unseen(k, visible)
    if bias is not None:
        bias, visible = _near_zero(bias, visible, q.dtype)
    # Lengths and causality are in the mask already, but let cuDNN skip tiles.
    if lengths is not None:
        k, v = _trained_up_to(lengths, k), _trained_up_to(lengths, v)
        lengths = jnp.maximum(lengths, 1)
    mode = mode._replace(causal=mode.causal and queries == keys, window=0)
    has_key = visible.any(3, keepdims=True)
    y = _fused(q, k, v, mode, mask=visible | ~has_key, bias=bias, lengths=lengths)
    return jnp.where(has_key.swapaxes(1, 2), y, 0)


def _without_unseen(k: Array, visible: Array) -> Array:
    """Zeros for the keys that no query sees: adding to a score hides neither NaN nor a huge one."""
    examples, heads, _, keys = visible.shape
    seen = visible.reshape(examples, min(heads, k.shape[2]), -1, keys).any(2)
    return jnp.where(seen.swapaxes(1, 2)[..., None], k, 0)


def _near_zero(bias: Array, visible: Array, dtype: Any) -> tuple[Array, Array]:
    """The bias less each row's largest, and the keys that it leaves visible.

    That changes no weight, and half precision then keeps the most digits where weights are large.
    """
    bias = jnp.where(visible, bias.astype(jnp.promote_types(bias.dtype, jnp.float32)), -jnp.inf)
    bias -= peaks_of(bias)
    hidden = bias < -_FAR_BELOW
    return jnp.where(hidden, 0, bias).astype(dtype), ~hidden


def _before(lengths: Array, count: int) -> Array:
    return (jnp.arange(count)[None] < lengths[:, None])[..., None, None]


def _trained_up_to(lengths: Array, x: Array) -> Array:
    """`x`, whose gradient is zero past each length. XLA leaves nothing of it going forward."""
    return jnp.where(_before(lengths, x.shape[1]), x, jax.lax.stop_gradient(x))


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _padded(x: Array, sizes: dict[int, int], value: Any = 0) -> Array:
    """`x` with these sizes along these axes."""
    extra = [(0, sizes.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), extra)

"""Multi-head attention."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._checks import checked_callable, checked_size
from fluxlet._jax_internals import Tracer
from fluxlet.core import RandomStream, as_array, is_unsized, using_stream
from fluxlet.core.types import ArrayLike
from fluxlet.nn._cache_masks import cached_bias, cached_mask_and_lengths
from fluxlet.nn._keywords import AnyLayer
from fluxlet.nn._layer import Initialiser, InputSize, Sized, first_weight
from fluxlet.nn.init import glorot_uniform
from fluxlet.nn.kv_cache import KeysAndValues, KVCache
from fluxlet.nn.linear import Dense
from fluxlet.nn.positions import RotaryPositions
from fluxlet.ops.attention import attention, attention_weights, scores_shape
from fluxlet.ops.dropout import checked_probability


class MultiHeadAttention(Sized):
    """Projects queries, keys and values into heads, attends, and projects the result.

    The projections are the `Dense` layers `query`, `key`, `value` and `output`. Any callable of
    the same sizes can take the place of one.

    Args:
        size: The features of the queries and of the result, or `...` for `fl.autosize`.
        heads: The number of heads, which divides `size` unless `head_size` is given.
        bias: Whether the projections have biases.
        dropout: The probability of dropping each attention weight while training.
        key_heads: Fewer heads for keys and values, each shared by a group of query heads.
        key_size: The features of the keys, if they are not `size`.
        value_size: The features of the values, if they are not `key_size`.
        head_size: The features of each head, if they are not `size // heads`.
        scale: The factor of the scores; by default `1 / sqrt(head_size)`.
        window: A query sees only the keys that are less than this far from it.
        query_norm: A layer for the queries, `(N, T, heads, head_size)`, before `rotary`.
        key_norm: Likewise for the keys.
        rotary: `True` or a `RotaryPositions`, to turn queries and keys by their positions.
        init: The projections' initialiser.

    Examples:
        >>> nn.MultiHeadAttention(16, 4)(np.ones((2, 5, 16)), causal=True).shape
        (2, 5, 16)
    """

    # For pickles that lack them.
    head_size: int | None = None
    scale: float | None = None
    window: int | None = None
    query_norm: AnyLayer | None = None
    key_norm: AnyLayer | None = None

    def __init__(
        self,
        size: InputSize,
        heads: int,
        *,
        bias: bool = True,
        dropout: float = 0,
        key_heads: int | None = None,
        key_size: int | None = None,
        value_size: int | None = None,
        head_size: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        query_norm: AnyLayer | None = None,
        key_norm: AnyLayer | None = None,
        rotary: bool | RotaryPositions = False,
        init: Initialiser = glorot_uniform,
    ) -> None:
        self.size = checked_size(self, "size", size, inferable=True)
        self.heads = checked_size(self, "heads", heads)
        if key_heads is not None and heads % checked_size(self, "key_heads", key_heads):
            raise ValueError(f"key_heads must divide the {heads} heads; got {key_heads}.")
        if not isinstance(bias, bool) or hasattr(init, "shape"):
            raise TypeError(
                "MultiHeadAttention has four projections, so bias is a bool and init an "
                "initialiser. Assign a weight to one of them: layer.query.weight = ..."
            )
        self.bias, self.dropout = bias, checked_probability(dropout, "dropout")
        self.key_heads, self.key_size, self.value_size = key_heads, key_size, value_size
        self.head_size = None if head_size is None else checked_size(self, "head_size", head_size)
        self.window = None if window is None else checked_size(self, "window", window)
        self.scale = scale
        for name, norm in (("query_norm", query_norm), ("key_norm", key_norm)):
            setattr(self, name, None if norm is None else checked_callable(self, name, norm))
        self.rotary = RotaryPositions() if rotary is True else rotary
        self.random = RandomStream() if dropout else None
        self._build_or_wait(self.size, init=init)

    def _size_from(self, x: Any, k: Any = None, v: Any = None, *others: Any, **_: Any) -> None:
        k = x if k is None else k
        size, key_size, value_size = (jnp.shape(a)[-1] for a in (x, k, k if v is None else v))
        self.key_size = self.key_size or (None if key_size == size else key_size)
        self.value_size = self.value_size or (None if value_size == key_size else value_size)
        self._build_for(x)

    def _build(self, size: int, init: Initialiser) -> None:
        if self.head_size is None and size % self.heads:
            raise ValueError(
                f"The size must be a multiple of the {self.heads} heads, unless head_size is "
                f"given; got {size}."
            )
        self.size, key_size = size, self.key_size or size
        inner, shared = self._head * self.heads, self._head * (self.key_heads or self.heads)
        self.query = Dense(size, inner, bias=self.bias, init=init)
        self.key = Dense(key_size, shared, bias=self.bias, init=init)
        self.value = Dense(self.value_size or key_size, shared, bias=self.bias, init=init)
        self.output = Dense(inner, size, bias=self.bias, init=init)

    @property
    def _head(self) -> int:
        return self.head_size or self.size // self.heads

    def _describe(self) -> str | None:
        return super()._describe() if self._is_as_built() else None

    def _is_as_built(self) -> bool:
        """Whether the constructor's arguments say all that there is to print."""
        return is_unsized(self) or all(
            is_plain_dense(layer, self.bias) and layer.activation is None
            for layer in (self.query, self.key, self.value, self.output)
        )

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty `KVCache` for this layer, with room for `capacity` tokens of each example."""
        self._check_sized()
        sizes = checked_size(self, "batch", batch), checked_size(self, "capacity", capacity)
        shape = (*sizes, self.key_heads or self.heads, self._head)
        return KVCache(shape, first_weight(self.key, self).dtype)

    def cross_cache(self, k: Any, v: Any = None) -> KVCache:
        """A `KVCache` of an encoder's output. Calls that are given it need no `k` or `v`."""
        self._check_sized()
        return KVCache._of(*self._keys_and_values(k, v))

    def __call__(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        mask: ArrayLike | None = None,
        causal: bool = False,
        cache: KVCache | None = None,
        key_lengths: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        return_weights: bool = False,
    ) -> Any:
        """Attends from `q`, `(N, T, size)`, to `k` and `v`, `(N, S, features)`.

        Args:
            q: The queries.
            k: The keys; by default `q`.
            v: The values; by default `k`.
            mask: Booleans that broadcast to `(N, heads, T, S)`; `True` attends.
            causal: Hides later keys. The last query is aligned to the last key.
            cache: In self-attention, the keys and values join those it holds, and `S` counts them
                all; under `fl.jit` it is the cache's capacity. In cross-attention they are stored
                once.
            key_lengths: `(N,)`. Hides each example's keys from this index on.
            bias: Numbers added to the scores, which broadcast as `mask` does.
            positions: Those of these tokens for `rotary`, `(N, T)` or `(T,)`. By default they count
                on from the cache's length.
            return_weights: Also returns each head's weights before dropout, `(N, heads, T, S)`.
        """
        mask, window = _unambiguous(mask), self.window
        queries = self._split(self.query, q, self.query_norm)
        if cache is not None and _is_cross(q, k, causal, cache):
            self._check_needs_no_order(causal)
            stores, end = self._stored_once(cache, k, v)
            keys, values = (store[:, :end] for store in stores)
        else:
            keys, values = self._keys_and_values(q if k is None else k, v)
            start: Any = 0 if cache is None else cache.length.value
            end = start + keys.shape[1]
            queries, keys = self._turned(queries, keys, start, positions)
            if cache is not None:
                _check_no_lengths(key_lengths)
                keys, values = stores = cache._extended(keys, values)
                scores = scores_shape(queries, keys)
                mask, key_lengths = cached_mask_and_lengths(mask, causal, window, end, scores)
                bias, causal, window = cached_bias(bias, end, scores), False, None
        options = {"mask": mask, "bias": bias, "causal": causal, "key_lengths": key_lengths}
        y, weights = self._attend(queries, keys, values, return_weights, window=window, **options)
        if cache is not None and not cache._complete:
            cache._keep(*stores, end)
        if weights is None:
            return y
        return y, weights if isinstance(end, Tracer) else weights[..., : int(end)]

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, with_weights: bool, **options: Any
    ) -> tuple[jax.Array, jax.Array | None]:
        drop = self.dropout if self.dropout and self.training else 0
        with self._own_randomness():
            y = attention(q, k, v, scale=self.scale, dropout=drop, **options)
        weights = attention_weights(q, k, scale=self.scale, **options) if with_weights else None
        return self.output(y.reshape(*y.shape[:2], self.heads * self._head)), weights

    def _keys_and_values(self, k: Any, v: Any) -> KeysAndValues:
        keys = self._split(self.key, k, self.key_norm)
        return keys, self._split(self.value, k if v is None else v)

    def _split(self, projection: AnyLayer, x: Any, norm: AnyLayer | None = None) -> jax.Array:
        y = projection(x)
        if y.ndim != 3:
            raise ValueError(f"Expected inputs of shape (N, T, features); got {jnp.shape(x)}.")
        y = y.reshape(*y.shape[:2], y.shape[2] // self._head, self._head)
        return y if norm is None else norm(y)

    def _turned(
        self, q: jax.Array, k: jax.Array, start: Any, positions: ArrayLike | None
    ) -> tuple[jax.Array, jax.Array]:
        if not callable(self.rotary):
            return q, k
        if positions is None:
            return self.rotary(q, start + k.shape[1] - q.shape[1]), self.rotary(k, start)
        return self.rotary(q, positions=positions), self.rotary(k, positions=positions)

    def _stored_once(self, cache: KVCache, k: Any, v: Any) -> tuple[KeysAndValues, Any]:
        """The cache's stores for cross-attention, and the number of keys in them."""
        if not cache._complete:
            count = jnp.shape(k)[1]
            return cache._holding(count, lambda: self._keys_and_values(k, v)), count
        if k is not None and jnp.shape(k)[:2] != cache.keys.shape[:2]:
            raise ValueError(
                f"The cache holds {cache.keys.shape[:2]} keys, but k is {jnp.shape(k)}. "
                "Make a cross_cache for each input."
            )
        return (cache.keys.value, cache.values.value), cache.keys.shape[1]

    def _check_needs_no_order(self, causal: bool) -> None:
        if causal or self.window or callable(self.rotary):
            raise ValueError(
                "A cache for cross-attention does not count the queries, so it cannot serve "
                "causal, window or rotary. Call this layer without a cache."
            )

    def _check_sized(self) -> None:
        if is_unsized(self):
            raise ValueError("A cache needs the layer's size: call fl.autosize first.")

    def _own_randomness(self) -> AbstractContextManager:
        return nullcontext() if self.random is None else using_stream(self.random)


def is_plain_dense(layer: object, bias: bool) -> bool:
    return type(layer) is Dense and not is_unsized(layer) and (layer.bias is not None) == bias


def _is_cross(q: Any, k: Any, causal: bool, cache: KVCache) -> bool:
    """Whether the keys are another sequence, rather than more of the one that is cached."""
    if cache._complete or k is None or k is q or causal:
        return cache._complete
    if jnp.shape(k) == jnp.shape(q):
        warnings.warn(
            "k has the shape of q, so it is taken as new tokens and added to the cache. To silence "
            "this, leave k out or pass causal=True; for cross-attention, use layer.cross_cache(k).",
            stacklevel=4,
        )
    return jnp.shape(k) != jnp.shape(q)


def _check_no_lengths(key_lengths: ArrayLike | None) -> None:
    if key_lengths is not None:
        raise ValueError(
            "key_lengths cannot describe a cache, where new tokens follow the padding. Pass a mask "
            "of its slots, (N, 1, 1, capacity)."
        )


def _unambiguous(mask: ArrayLike | None) -> jax.Array | None:
    if mask is None:
        return None
    mask = as_array(mask)
    if mask.dtype != bool:
        raise TypeError(f"Expected a boolean mask, in which True attends; got {mask.dtype}.")
    if mask.ndim == 3 and mask.shape[0] != 1:
        raise ValueError(
            f"A mask of shape {mask.shape} is ambiguous. Give it the axes (N, heads, T, S): "
            "mask[:, None] if it has one for each example, mask[None] for each head."
        )
    return mask

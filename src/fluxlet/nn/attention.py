"""Multi-head attention."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._checks import checked_size
from fluxlet._jax_internals import Tracer
from fluxlet.core import RandomStream, as_array, is_unsized, using_stream
from fluxlet.nn._layer import Initialiser, Sized
from fluxlet.nn.init import glorot_uniform
from fluxlet.nn.kv_cache import KVCache
from fluxlet.nn.linear import Dense
from fluxlet.nn.positions import RotaryPositions
from fluxlet.ops.attention import attention
from fluxlet.ops.dropout import checked_probability


class MultiHeadAttention(Sized):
    """Projects queries, keys and values into heads, attends, and projects the result.

    The projections are the `Dense` layers `query`, `key`, `value` and `output`.

    Args:
        size: The features of the queries and of the result, or `...` for `fl.autosize`.
        heads: The number of heads, which divides `size`.
        bias: Whether the projections have biases.
        dropout: The probability of dropping each attention weight while training.
        key_heads: Fewer heads for keys and values, each shared by a group of query heads.
        key_size: The features of the keys, if they are not `size`.
        value_size: The features of the values, if they are not `key_size`.
        rotary: `True` or a `RotaryPositions`, to turn queries and keys by their positions.
        init: The projections' initialiser.

    Examples:
        >>> nn.MultiHeadAttention(16, 4)(np.ones((2, 5, 16)), causal=True).shape
        (2, 5, 16)
    """

    def __init__(
        self,
        size: Any,
        heads: int,
        *,
        bias: bool = True,
        dropout: float = 0,
        key_heads: int | None = None,
        key_size: int | None = None,
        value_size: int | None = None,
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
        if size % self.heads:
            raise ValueError(f"The size must be a multiple of the {self.heads} heads; got {size}.")
        shared = size // self.heads * (self.key_heads or self.heads)
        key_size = self.key_size or size
        self.size = size
        self.query = Dense(size, size, bias=self.bias, init=init)
        self.key = Dense(key_size, shared, bias=self.bias, init=init)
        self.value = Dense(self.value_size or key_size, shared, bias=self.bias, init=init)
        self.output = Dense(size, size, bias=self.bias, init=init)

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty `KVCache` for this layer, with room for `capacity` tokens of each example."""
        if is_unsized(self):
            raise ValueError("A cache needs the layer's size: call fl.autosize first.")
        sizes = checked_size(self, "batch", batch), checked_size(self, "capacity", capacity)
        shape = (*sizes, self.key_heads or self.heads, self.size // self.heads)
        return KVCache(shape, self.key.weight.dtype)

    def __call__(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        mask: Any = None,
        causal: bool = False,
        cache: KVCache | None = None,
    ) -> jax.Array:
        """Attends from `q`, `(N, T, size)`, to `k` and `v`, `(N, S, features)`.

        `k` defaults to `q`, and `v` to `k`. `mask` broadcasts to `(N, heads, T, S)`, and `True`
        attends. With a `cache`, the keys and values join those it holds, and `S` counts them all;
        under `fl.jit` it is the cache's capacity.
        """
        k = q if k is None else k
        v = k if v is None else v
        q, k, v = self._split(self.query, q), self._split(self.key, k), self._split(self.value, v)
        mask = _unambiguous(mask)
        start = 0 if cache is None else cache.length.value
        end = start + k.shape[1]
        if callable(self.rotary):
            q, k = self.rotary(q, end - q.shape[1]), self.rotary(k, start)
        if cache is not None:
            k, v = cache._extended(k, v)
            mask, causal = _cached_mask(mask, causal, q.shape[1], end, k.shape[1]), False
        drop = self.dropout if self.training else 0
        with self._own_randomness():
            y = attention(q, k, v, mask=mask, causal=causal, dropout=drop)
        if cache is not None:
            cache._keep(k, v, end)
        return self.output(y.reshape(*y.shape[:2], self.size))

    def _own_randomness(self) -> AbstractContextManager:
        return nullcontext() if self.random is None else using_stream(self.random)

    def _split(self, projection: Dense, x: Any) -> jax.Array:
        y = projection(x)
        if y.ndim != 3:
            raise ValueError(f"Expected inputs of shape (N, T, features); got {jnp.shape(x)}.")
        head = self.size // self.heads
        return y.reshape(*y.shape[:2], y.shape[2] // head, head)


def _unambiguous(mask: Any) -> jax.Array | None:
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


def _cached_mask(
    mask: jax.Array | None, causal: bool, queries: int, end: Any, capacity: int
) -> jax.Array:
    """`mask` over a whole cache that holds `end` tokens, hiding its unused slots too."""
    last_seen = end - 1 + (jnp.arange(1 - queries, 1) if causal else jnp.zeros(1, jnp.int32))
    visible = jnp.arange(capacity)[None, :] <= last_seen[:, None]
    if mask is None:
        return visible
    mask = jnp.atleast_2d(mask)
    keys = capacity if isinstance(end, Tracer) else int(end)
    if mask.shape[-1] not in (1, keys, capacity) or mask.shape[-2] not in (1, queries):
        raise ValueError(
            f"Expected a mask that broadcasts to (N, heads, {queries}, {keys}); got {mask.shape}. "
            "It covers the cached tokens too and, under fl.jit, the cache's whole capacity."
        )
    if mask.shape[-1] > 1:
        mask = jnp.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, capacity - mask.shape[-1])])
    return mask & jax.lax.broadcast_to_rank(visible, mask.ndim)

"""The keys and values that attention has already computed."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core import Buffer, Module, assign, cond
from fluxlet.ops.kernels.cache import write_to_cache

KeysAndValues = tuple[jax.Array, jax.Array]


class KVCache(Module):
    """What one attention layer has seen so far, so that generation feeds it only new tokens.

    `KVCache()` starts empty and grows as needed, which only an uncompiled call can do. Under
    `fl.jit`, use `attention.new_cache(batch, capacity)`: its shape is fixed, so no token compiles
    anything new. Tokens past its capacity then give NaN, and never overwrite earlier ones unseen.

    In cross-attention the first call stores the keys and values, and the others reuse them.

    Attributes:
        keys: A Buffer of shape `(N, capacity, key_heads, d)`.
        values: Likewise.
        length: A Buffer that counts the tokens held, and so is the next token's position.

    Examples:
        >>> attention, cache = nn.MultiHeadAttention(8, 2), nn.KVCache()
        >>> prompt = attention(np.ones((1, 5, 8)), causal=True, cache=cache)
        >>> attention(np.ones((1, 1, 8)), causal=True, cache=cache).shape, int(cache.length.value)
        ((1, 1, 8), 6)
    """

    _complete = False

    def __init__(self, shape: tuple[int, ...] = (0, 0, 0, 0), dtype: Any = jnp.float32) -> None:
        if not isinstance(shape, tuple) or len(shape) != 4:
            raise TypeError(
                f"KVCache expects a shape (N, capacity, key_heads, d); got {shape!r}. "
                "attention.new_cache(batch, capacity) fills in the rest."
            )
        zeros = jnp.zeros(shape, dtype)
        self.keys, self.values = Buffer(zeros), Buffer(zeros)
        self.length = Buffer(np.int32(0))

    def reset(self) -> None:
        """Forgets every token, and keeps the capacity."""
        if self._complete:
            raise ValueError("This cache holds one input's keys; make another with cross_cache.")
        for buffer in (self.keys, self.values, self.length):
            buffer.set_value(jnp.zeros(buffer.shape, buffer.dtype))

    @classmethod
    def _of(cls, keys: jax.Array, values: jax.Array) -> Self:
        """A cache to which nothing is ever added."""
        cache = cls()
        cache.keys, cache.values = Buffer(keys), Buffer(values)
        cache.length, cache._complete = Buffer(np.int32(keys.shape[1])), True
        return cache

    def _holding(self, count: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        """Both stores, starting with the `count` tokens of `project()` unless they already do."""
        stores, length = (self.keys.value, self.values.value), self.length.value

        def filled() -> KeysAndValues:
            keys, values = project()
            return _written(stores[0], keys, 0), _written(stores[1], values, 0)

        def filled_in_type() -> KeysAndValues:
            keys, values = filled()
            return keys.astype(self.keys.dtype), values.astype(self.values.dtype)

        if isinstance(length, Tracer):
            return cond(length == count, lambda: stores, filled_in_type)
        return stores if length == count else filled()

    def _extended(self, keys: jax.Array, values: jax.Array) -> KeysAndValues:
        """Both stores with `(N, T, key_heads, d)` after the tokens held. It changes nothing."""
        start = self.length.value
        return _written(self.keys.value, keys, start), _written(self.values.value, values, start)

    def _keep(self, keys: jax.Array, values: jax.Array, length: jax.Array | int) -> None:
        if self.keys.size == 0 and self.keys.dtype != keys.dtype:
            self.keys, self.values = Buffer(keys), Buffer(values)
        assign({self.keys: keys, self.values: values, self.length: length})


def _written(store: jax.Array, new: jax.Array, start: jax.Array | int) -> jax.Array:
    if not isinstance(new, Tracer) and not isinstance(start, Tracer):
        store = _with_room(store, int(start), new)
    _check_fits(store, new)
    # A write past the end is moved back over earlier tokens: NaN makes that show.
    new = jnp.where(start + new.shape[1] > store.shape[1], jnp.nan, new)
    return write_to_cache(store.astype(new.dtype), new, start)


def _with_room(store: jax.Array, length: int, new: jax.Array) -> jax.Array:
    capacity, needed = store.shape[1], length + new.shape[1]
    if needed <= capacity:
        return store
    # A power of two, so that few shapes are ever compiled.
    grown = 1 << (needed - 1).bit_length()
    if capacity == 0:
        return jnp.zeros((new.shape[0], grown, *new.shape[2:]), new.dtype)
    return jnp.pad(store, ((0, 0), (0, grown - capacity), (0, 0), (0, 0)))


def _check_fits(store: jax.Array, new: jax.Array) -> None:
    batch, capacity, *head = store.shape
    if (batch, *head) != (new.shape[0], *new.shape[2:]) or new.shape[1] > capacity:
        raise ValueError(
            f"A cache of shape {store.shape} cannot hold keys of shape {new.shape}, both "
            "(N, tokens, key_heads, d). Make one with attention.new_cache(batch, capacity)."
        )

"""Masks and biases over the slots of a `KVCache`, of which the first `end` are in use."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._jax_internals import Tracer
from fluxlet.core import as_array
from fluxlet.core.types import Shape
from fluxlet.ops.attention import checked_bias, checked_mask


def cached_mask_and_lengths(
    mask: Any, causal: bool, window: int | None, end: jax.Array, scores: Shape
) -> tuple[jax.Array | None, jax.Array | None]:
    """Together they do the work of `mask`, causality and the window, and hide the unused slots."""
    mask = checked_mask(_padded("mask", mask, end, scores), scores)
    batch, _, queries, capacity = scores
    if window is not None or (causal and queries != 1):
        mask = _in_order(mask, causal, window, end, scores)
        if mask.shape[0] != batch:  # Lengths would make a copy of it for each example.
            return mask, None
    return mask, jnp.full(batch, jnp.minimum(end, capacity))


def _in_order(
    mask: jax.Array | None, causal: bool, window: int | None, end: jax.Array, scores: Shape
) -> jax.Array:
    *_, queries, capacity = scores
    own = end - queries + jnp.arange(queries)
    last_seen = own[:, None] if causal else end.reshape(1, 1) - 1
    visible = (jnp.arange(capacity)[None] <= last_seen)[None, None]
    if window is not None:
        places = _places(mask, capacity)
        visible &= abs(places[:, own, None] - places[:, None])[:, None] < window
    return visible if mask is None else mask & visible


def cached_bias(bias: Any, end: jax.Array, scores: Shape) -> jax.Array | None:
    return checked_bias(_padded("bias", bias, end, scores), scores)


def _places(mask: jax.Array | None, capacity: int) -> jax.Array:
    """Each slot's place in its row, `(N or 1, capacity)`.

    Padding takes none, since a short prompt's padding lies between it and its continuation.
    """
    if mask is None or mask.shape[1:] != (1, 1, capacity):
        return jnp.arange(capacity)[None]
    return jnp.cumsum(mask[:, 0, 0], -1)


def _padded(name: str, x: Any, end: jax.Array, scores: Shape) -> jax.Array | None:
    if x is None:
        return None
    x, (*_, queries, capacity) = jnp.atleast_1d(as_array(x)), scores
    keys = capacity if isinstance(end, Tracer) else int(end)
    if x.shape[-1] not in (1, keys, capacity):
        raise ValueError(
            f"Expected a {name} that broadcasts to (N, heads, {queries}, {keys}); got {x.shape}. "
            "It covers the cached tokens too and, under fl.jit, the cache's whole capacity."
        )
    if x.shape[-1] == 1:
        return x
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, capacity - x.shape[-1])])

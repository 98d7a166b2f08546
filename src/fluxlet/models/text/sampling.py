"""Choosing the next token from a language model's logits."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SIGN = np.uint32(1 << 31)


def check_sampling(temperature: float, top_k: int | None, top_p: float | None) -> None:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"Expected a finite temperature of 0 or more; got {temperature}.")
    if top_k is not None and not isinstance(top_k, numbers.Integral):
        raise TypeError(f"Expected an integer top_k, or None; got {top_k!r}.")
    if top_k is not None and top_k < 1:
        raise ValueError(f"Expected a top_k of 1 or more, or None for every token; got {top_k}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"Expected a top_p in (0, 1], or None for every token; got {top_p}.")


@jax.jit
def sample(logits: jax.Array, key: jax.Array, temperature: Any, top_k: Any, top_p: Any) -> Any:
    """A token for each row of `logits`. As in transformers, `top_p` acts on what `top_k` leaves."""
    logits = logits.astype(jnp.float32)
    gaps = logits - logits.max(-1, keepdims=True)
    logits = jnp.where(gaps == 0, 0, gaps / temperature)
    if top_k is not None:
        logits = _keep_largest(logits, jnp.ones_like(logits), top_k)
    if top_p is not None:
        logits = _keep_largest(logits, jax.nn.softmax(logits), top_p)
    return jax.random.categorical(key, logits)


def _keep_largest(logits: jax.Array, weights: jax.Array, total: Any) -> jax.Array:
    """Masks all but the fewest largest logits whose `weights` reach `total`. Equals stay together.

    Finding the threshold bit by bit is quicker than a sort, and `total` need not be a constant.
    """
    bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
    ranks = jnp.where(bits & _SIGN, ~bits, bits | _SIGN)  # Integers in the order of the floats.

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (_SIGN >> index.astype(jnp.uint32))
        reached = jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True) >= total
        return jnp.where(reached, higher, threshold)

    threshold = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[..., :1]))
    return jnp.where(ranks >= threshold, logits, -jnp.inf)

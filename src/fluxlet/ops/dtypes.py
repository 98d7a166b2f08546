"""The float type in which an op computes."""

import jax
import jax.numpy as jnp

from fluxlet.core import as_array
from fluxlet.core.arrays import is_half
from fluxlet.core.types import ArrayLike


def as_float(x: ArrayLike) -> jax.Array:
    """`x` as an array, with integers and booleans turned to float32."""
    x = as_array(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def widened(x: ArrayLike) -> jax.Array:
    """`x` in at least float32: half precision overflows in powers and loses long sums."""
    x = as_float(x)
    return x.astype(jnp.float32) if is_half(x) else x


def repeated_over(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, ready to broadcast against `like`, with its gradient summed in at least float32.

    The rewrite pass does the same for users' code. Ours must also be right under `jax.grad` alone.
    """
    if not is_half(x):
        return jax.lax.broadcast_to_rank(x, like.ndim)
    return jnp.broadcast_to(widened(x), jnp.broadcast_shapes(x.shape, like.shape)).astype(x.dtype)

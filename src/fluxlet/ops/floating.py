"""The float type in which an op computes."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import as_array


def as_float(x: Any) -> jax.Array:
    """`x` as an array, with integers and booleans turned to float32."""
    x = as_array(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32)


def widened(x: Any) -> jax.Array:
    """`x` in at least float32: half precision overflows in powers and loses long sums."""
    x = as_float(x)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x

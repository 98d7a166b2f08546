"""The float type in which an op computes, and the floats that it must know to compile."""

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


def check_not_traced(op: str, name: str, value: Any) -> None:
    """Raises if an option that decides what is compiled is not known until the program runs."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{op} must know its {name} to compile, but a float that is passed to a compiled "
            "function is traced. Close over the number, or keep it in an attribute of the model."
        )

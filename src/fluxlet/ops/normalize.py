"""Scaling vectors to a length of 1."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fluxlet._checks import check_not_traced
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float, widened


def normalize(
    x: ArrayLike, p: float = 2, axis: int | Sequence[int] = -1, *, eps: float = 1e-12
) -> jax.Array:
    """`x / max(norm, eps)`, with the `p`-norm along `axis`. A vector of zeros stays zero.

    >>> ops.normalize(np.array([[0.0, -4.0], [0.0, 0.0]])).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    check_not_traced("normalize", "p", p)
    if not p > 0:
        raise ValueError(f"normalize expects a positive p, then the axis; got p={p}.")
    x = as_float(x)
    wide = widened(x)
    return (wide / jnp.maximum(_norm(wide, float(p), axis), eps)).astype(x.dtype)


def _norm(x: jax.Array, p: float, axis: int | Sequence[int]) -> jax.Array:
    if p == math.inf:
        return jnp.abs(x).max(axis, keepdims=True, initial=0)
    powers = jnp.square(jnp.abs(x)) if p == 2 else _power(jnp.abs(x), p)
    return _power(powers.sum(axis, keepdims=True), 1 / p)


def _power(x: jax.Array, p: float) -> jax.Array:
    """With a slope of 0 at 0, where a root's is infinite."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** p)

"""Dropout and its random masks."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from fluxlet._jax_internals import Tracer
from fluxlet.core import next_key
from fluxlet.core.handles.random import avalanche
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float, widened


def checked_probability(p: Any, name: str = "p") -> Any:
    """`p`, unless it is known to lie outside `[0, 1]`."""
    if not isinstance(p, Tracer) and not 0 <= p <= 1:
        raise ValueError(f"{name} is a probability, so it must lie in [0, 1]; got {p}.")
    return p


def keep_mask(key: jax.Array, shape: tuple[int, ...], p: Any) -> jax.Array:
    """Booleans that are False with probability `p`.

    Each is a keyed hash of its position. Unlike `jax.random.bernoulli`, whose cipher runs as a
    loop of its own on CPU, the hash fuses into the loop that applies the mask.
    """
    words = jax.random.key_data(key)
    positions = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    bits = avalanche(avalanche(positions ^ words[0]) + words[1])
    # 24 bits convert to float32 exactly.
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) >= p * 2.0**24


def dropout(
    x: ArrayLike,
    p: float = 0.5,
    *,
    training: bool = True,
    shared_axes: int | Sequence[int] = (),
    key: jax.Array | None = None,
) -> jax.Array:
    """Zeroes each entry with probability `p` and divides the rest by `1 - p`.

    The mask is constant along `shared_axes`: `(1, 2)` drops whole channels of images. `key`
    defaults to `fl.next_key()`. With `training=False` this returns `x`.
    """
    x, p = as_float(x), checked_probability(p)
    if not training or (isinstance(p, int | float) and p == 0):
        return x
    shared = normalize_axis_tuple(shared_axes, x.ndim, "shared_axes")
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(x.shape))
    keep = keep_mask(next_key() if key is None else key, shape, p)
    wide = widened(x)
    scale = 1 / (1 - p + (p == 1))
    # A product, not a selection, so that dropping an entry does not hide its NaN.
    return (wide * (keep.astype(wide.dtype) * scale)).astype(x.dtype)

"""Ops that take integer indices, none of which is ever clamped or wrapped to another entry."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core import Operation, as_array
from fluxlet.core.arrays import is_half
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import widened


def checked_indices(
    indices: ArrayLike, count: int, noun: str, *, ignore: int | None = None
) -> jax.Array:
    """`indices` as an integer array. Where their values are known, they must be in range."""
    checked = as_array(indices)
    if not jnp.issubdtype(checked.dtype, jnp.integer):
        raise TypeError(f"Each {noun} must be an integer; got {checked.dtype}.")
    if not isinstance(checked, Tracer) and checked.is_fully_addressable:
        values = np.asarray(checked)
        stray = values[((values < 0) | (values >= count)) & (values != ignore)]
        if stray.size:
            raise ValueError(f"Each {noun} must lie in 0 to {count - 1}; got {stray[0]}.")
    # A narrow or unsigned type cannot be compared with every count and every ignored value.
    return checked if checked.dtype.itemsize > 4 else checked.astype(jnp.int32)


def checked_lengths(
    lengths: ArrayLike, batch: int, longest: int, name: str = "lengths"
) -> jax.Array:
    """The lengths of a batch of padded sequences, as an integer array."""
    lengths = checked_indices(lengths, longest + 1, f"of {name}")
    if lengths.shape != (batch,):
        raise ValueError(f"Expected {name} of shape ({batch},); got {lengths.shape}.")
    return lengths


def without_padding(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """`(N, T, features)` with zeros past each length, where a NaN would reach the gradients."""
    if lengths is None:
        return x
    return jnp.where(jnp.arange(x.shape[1])[None, :, None] < lengths[:, None, None], x, 0)


def narrowed(indices: jax.Array, count: int) -> jax.Array:
    """`indices` as int32, with those outside `count` still outside: a bare cast would wrap them."""
    if indices.dtype.itemsize > 4:
        indices = jnp.clip(indices, max(jnp.iinfo(indices.dtype).min, -1), count)
    return indices.astype(jnp.int32)


def take_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """`table[indices]`, with NaN for an index out of range, a negative one included."""
    indices = narrowed(indices, table.shape[0])
    return half_rows(table, indices)[0] if is_half(table) else _take(table, indices)


def _take(table: jax.Array, indices: jax.Array, fill: float = np.nan) -> jax.Array:
    return table.at[indices].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


@jax.custom_jvp
def _take_half(table: jax.Array, indices: jax.Array) -> jax.Array:
    return _take(table, indices)


@_take_half.defjvp
def _take_half_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # A row's gradient sums over its uses, and in bfloat16 that sum would stop growing after 256.
    table, indices = primals
    return _take_half(table, indices), _take(widened(tangents[0]), indices, 0).astype(table.dtype)


half_rows = Operation("half_rows", lambda table, indices: (_take_half(table, indices),))
"""`take_rows` of a table in half precision, as the rewrite pass finds it."""


def one_hot_or_nan(labels: jax.Array, classes: int, dtype: Any) -> jax.Array:
    """`one_hot` of labels that `checked_indices` has seen."""
    positions = jax.lax.broadcasted_iota(labels.dtype, (*labels.shape, classes), labels.ndim)
    labels = labels[..., None]
    hot = (labels == positions).astype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        return hot
    return jnp.where((labels >= 0) & (labels < classes), hot, np.nan)


def one_hot(labels: ArrayLike, classes: int, *, dtype: Any = jnp.float32) -> jax.Array:
    """A new last axis of size `classes`, which is 1 at each label and 0 elsewhere.

    A label out of range raises. Under compilation it gives a row of NaN, or of zeros if `dtype`
    has no NaN.

    >>> ops.one_hot([2, 0], 3).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    return one_hot_or_nan(checked_indices(labels, classes, "label"), classes, dtype)

"""Small arrays that have an entry, or a row, for each of several Params."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def entry(vector: Array, position: int | np.integer | Array) -> Array:
    """`vector[position]`, in a fraction of the time that indexing takes to trace."""
    if isinstance(position, int | np.integer):
        return jax.lax.index_in_dim(vector, int(position), keepdims=False)
    return jax.lax.dynamic_index_in_dim(vector, position, 0, False, allow_negative_indices=False)


def pick(vector: Array, positions: Sequence[int]) -> Array:
    """The entries of `vector` at the ascending `positions`."""
    return vector if len(vector) == len(positions) else vector[np.array(positions)]


def columns_of(table: Array) -> Sequence[Array]:
    """The slices along the last axis, which may be empty."""
    return jnp.unstack(table, axis=-1) if table.shape[-1] else ()


def side_by_side(columns: Sequence[ArrayLike], rows: int, dtype: DTypeLike) -> Array:
    """A table of these `columns`. Unlike `jnp.stack`, it compiles to one loop."""
    table = jnp.zeros((rows, len(columns)), dtype)
    numbers = jax.lax.broadcasted_iota(np.int32, table.shape, 1)
    for number, column in enumerate(columns):
        table = jnp.where(numbers == number, jnp.asarray(column, dtype).reshape(-1, 1), table)
    return table

"""Batches of token ids that are padded on either side, and where their real tokens are."""

import jax
import jax.numpy as jnp

from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike


def checked_batch(
    ids: ArrayLike, mask: ArrayLike | None, longest: int | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """`ids`, `(N, T)`, and `mask` as booleans. `longest` is the size of a table of positions."""
    if isinstance(ids, str) or (isinstance(ids, list) and ids and isinstance(ids[0], str)):
        raise TypeError("Expected token ids; got text. Write model(**model.preprocess(texts)).")
    ids = as_array(ids)
    if ids.ndim != 2 or _is_too_long(ids.shape[1], longest):
        limit = f", with T at most the context of {longest}" * bool(longest)
        raise ValueError(f"Expected ids of shape (N, T){limit}; got {ids.shape}.")
    return ids, None if mask is None else checked_mask(mask, ids.shape)


def _is_too_long(length: int, longest: int | None) -> bool:
    """An export's length may be free. A position past the table then gives NaN."""
    return bool(longest and not jax.export.is_symbolic_dim(length) and length > longest)


def checked_mask(mask: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    mask = as_array(mask)
    if mask.shape != shape:
        raise ValueError(
            f"Expected a mask of shape {shape}, true at real tokens; got {mask.shape}."
        )
    if not shape[-1]:
        raise ValueError(f"Expected rows of one token or more; got the shape {shape}.")
    return mask != 0


def over_keys(mask: jax.Array | None) -> jax.Array | None:
    """`(N, S)` as attention takes it."""
    return None if mask is None else mask[:, None, None, :]


def positions_of(ids: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`(N or 1, T)`, counted from each row's first real token, so that padding moves nothing."""
    steps = jnp.arange(ids.shape[1])[None]
    return steps if mask is None else jnp.maximum(steps - mask.argmax(1)[:, None], 0)


def at_first_token(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`(N, T, size)` to `(N, size)`."""
    return x[:, 0] if mask is None else x[jnp.arange(x.shape[0]), mask.argmax(1)]


def at_last_token(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`(N, T, size)` to `(N, size)`."""
    last = None if mask is None else x.shape[1] - 1 - mask[:, ::-1].argmax(1)
    return x[:, -1] if last is None else x[jnp.arange(x.shape[0]), last]

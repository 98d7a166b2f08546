"""The check of a norm's weights and statistics, which have an entry for each channel."""

import jax

from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike


def per_channel(op: str, name: str, values: ArrayLike | None, x: jax.Array) -> jax.Array | None:
    """`values` as an array as long as the last axis of `x`."""
    if values is None:
        return None
    values = as_array(values)
    if values.shape == x.shape[-1:]:
        return values
    repair = "features go last"
    if values.shape == x.shape[1:2]:
        repair = "it looks channels-first, so try jnp.moveaxis(x, 1, -1)"
    raise ValueError(
        f"{op} expects a {name} of shape {x.shape[-1:]} for an input of shape {x.shape}, "
        f"but got {values.shape}; {repair}"
    )

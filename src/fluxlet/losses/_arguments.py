"""What every loss does with its arguments."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import as_array, marked_mean
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import widened


def paired(loss: str, prediction: ArrayLike, target: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Both in one float type of at least 32 bits. Only a scalar target is broadcast."""
    prediction = widened(prediction)
    # Converting straight to float64 keeps every bit of a NumPy target.
    exact = prediction.dtype == jnp.float64 and not jnp.iscomplexobj(as_array(target))
    target = as_array(target, jnp.float64) if exact else widened(target)
    if target.ndim and target.shape != prediction.shape:
        raise ValueError(
            f"{loss} expects a target of the prediction's shape {prediction.shape}; got "
            f"{target.shape}. Losses do not broadcast: reshape one of them."
        )
    dtype = jnp.promote_types(prediction.dtype, target.dtype)
    return prediction.astype(dtype), jnp.broadcast_to(target.astype(dtype), prediction.shape)


def spread(loss: str, name: str, factor: Any, like: jax.Array) -> jax.Array:
    """A weighting `factor` in the shape and type of `like`, which it may not enlarge."""
    factor = widened(factor).astype(like.dtype)
    try:
        return jnp.broadcast_to(factor, like.shape)
    except ValueError:
        raise ValueError(
            f"{loss} expects a {name} that broadcasts to {like.shape}; got {factor.shape}."
        ) from None


def reduced(losses: jax.Array, reduction: str, weights: jax.Array | None = None) -> jax.Array:
    """The sum or mean of `losses`, or all of them. A mean divides by the sum of any `weights`."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean" and weights is None:
        return marked_mean(losses.mean())
    if reduction == "mean" and weights is not None:
        total = weights.sum()
        return marked_mean(losses.sum() / jnp.where(total == 0, jnp.inf, total), weights)
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}.")


def times_log(weight: jax.Array, log: jax.Array) -> jax.Array:
    """`weight * log`, where no weight on an impossible outcome (-inf) gives 0, not NaN."""
    return weight * jnp.where((weight == 0) & (log == -jnp.inf), 0, log)

"""Losses between real numbers, entry by entry."""

import math

import jax
import jax.numpy as jnp

from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import paired, reduced, times_log


def mse(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> jax.Array:
    """Squared error, `(prediction - target)**2`.

    >>> float(losses.mse(np.array([1.0, 2.0]), np.array([1.0, 5.0])))
    4.5
    """
    prediction, target = paired("mse", prediction, target)
    return reduced(jnp.square(prediction - target), reduction)


def mae(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> jax.Array:
    """Absolute error, `|prediction - target|`, with slope 0 at an exact prediction."""
    prediction, target = paired("mae", prediction, target)
    error = prediction - target
    return reduced(error * jnp.sign(error), reduction)


def msle(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> jax.Array:
    """Squared logarithmic error, `(log(1 + prediction) - log(1 + target))**2`.

    Flux adds a tiny `eps` in place of 1. For that, take `mse` of the logarithms.
    """
    prediction, target = paired("msle", prediction, target)
    return reduced(jnp.square(jnp.log1p(prediction) - jnp.log1p(target)), reduction)


def huber(
    prediction: ArrayLike, target: ArrayLike, *, delta: float = 1.0, reduction: str = "mean"
) -> jax.Array:
    """`error**2 / 2` up to an error of `delta`, and a straight line from there."""
    prediction, target = paired("huber", prediction, target)
    if isinstance(delta, int | float) and not delta > 0:
        raise ValueError(f"huber's delta must be positive; got {delta}.")
    error = prediction - target
    slope = jnp.clip(error, -delta, delta)
    return reduced(slope * (error - slope / 2), reduction)


def poisson(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    log_input: bool = True,
    full: bool = False,
    reduction: str = "mean",
) -> jax.Array:
    """`rate - target * log(rate)`: the Poisson negative log-likelihood less its constant term.

    `prediction` is `log(rate)`, as in PyTorch, or the rate itself if `log_input` is false. `full`
    adds that term, `log(target!)`, by Stirling's approximation.
    """
    prediction, target = paired("poisson", prediction, target)
    if log_input:
        losses = jnp.exp(prediction) - times_log(target, prediction)
    else:
        log_rate = jnp.log(jnp.where((prediction == 0) & (target == 0), 1, prediction))
        losses = prediction - target * log_rate
    return reduced(losses + _log_factorial(target) if full else losses, reduction)


def _log_factorial(count: jax.Array) -> jax.Array:
    n = jnp.where(count <= 1, 1, count)
    return jnp.where(count <= 1, 0, n * jnp.log(n) - n + jnp.log(2 * math.pi * n) / 2)

"""Losses for yes-or-no targets, entry by entry."""

import jax
import jax.numpy as jnp

from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import paired, reduced, spread, times_log
from fluxlet.ops.activations import log_sigmoid, relu, sigmoid


def _cross_entropy(logits: jax.Array, yes: jax.Array, no: jax.Array) -> jax.Array:
    return -times_log(yes, log_sigmoid(logits)) - times_log(no, log_sigmoid(-logits))


def binary_cross_entropy(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`-target * log(p) - (1 - target) * log(1 - p)` for `p = sigmoid(prediction)`.

    `prediction` holds logits. `weight` scales each entry's loss, and `pos_weight` its first term.

    >>> round(float(losses.binary_cross_entropy(np.zeros(3), np.array([0, 1, 1]))), 4)
    0.6931
    """
    logits, target = paired("binary_cross_entropy", prediction, target)
    yes = target
    if pos_weight is not None:
        yes = target * spread("binary_cross_entropy", "pos_weight", pos_weight, logits)
    losses = _cross_entropy(logits, yes, 1 - target)
    if weight is not None:
        losses *= spread("binary_cross_entropy", "weight", weight, logits)
    return reduced(losses, reduction)


def focal_factor(miss: jax.Array, gamma: float) -> jax.Array:
    """`miss**gamma`, with a finite gradient where a prediction is certain and right."""
    return jnp.maximum(miss, jnp.finfo(miss.dtype).tiny) ** gamma


def binary_focal(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    gamma: float = 2.0,
    alpha: float | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """`binary_cross_entropy` of logits, damped by `(1 - p)**gamma` for the right answer's `p`.

    `alpha` weights the positive targets, and `1 - alpha` the negative ones.
    """
    logits, target = paired("binary_focal", prediction, target)
    miss = target * sigmoid(-logits) + (1 - target) * sigmoid(logits)
    losses = focal_factor(miss, gamma) * _cross_entropy(logits, target, 1 - target)
    if alpha is not None:
        losses *= alpha * target + (1 - alpha) * (1 - target)
    return reduced(losses, reduction)


def _shortfall(loss: str, prediction: ArrayLike, target: ArrayLike) -> jax.Array:
    prediction, target = paired(loss, prediction, target)
    # Taken as it stands, a target of 0 would teach nothing, unnoticed.
    return relu(1 - prediction * jnp.where(target == 0, -1, target))


def hinge(prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> jax.Array:
    """`max(0, 1 - prediction * target)`, for targets of -1 and 1. A target of 0 counts as -1."""
    return reduced(_shortfall("hinge", prediction, target), reduction)


def squared_hinge(
    prediction: ArrayLike, target: ArrayLike, *, reduction: str = "mean"
) -> jax.Array:
    """The square of each entry's `hinge` loss."""
    return reduced(jnp.square(_shortfall("squared_hinge", prediction, target)), reduction)

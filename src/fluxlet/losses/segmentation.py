"""Segmentation losses: how little a mask of probabilities overlaps the true one."""

import jax

from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import paired, reduced


def _total(x: jax.Array) -> jax.Array:
    """The sum over each example. A vector is one example."""
    return x.sum(tuple(range(1, x.ndim)) or None)


def dice(
    prediction: ArrayLike, target: ArrayLike, *, smooth: float = 1.0, reduction: str = "mean"
) -> jax.Array:
    """`1 - (2 * sum(p * t) + smooth) / (sum(p**2) + sum(t**2) + smooth)` for each example.

    This is V-Net's form. The sums run over every axis but the first. For one ratio over the whole
    batch, as in Flux, `ravel` both arguments.
    """
    p, t = paired("dice", prediction, target)
    return reduced(1 - (2 * _total(p * t) + smooth) / (_total(p * p + t * t) + smooth), reduction)


def tversky(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    alpha: float = 0.3,
    beta: float = 0.7,
    smooth: float = 1.0,
    reduction: str = "mean",
) -> jax.Array:
    """`1 - (TP + smooth) / (TP + alpha * FP + beta * FN + smooth)` for each example.

    The soft counts of true positives, false positives and false negatives are sums over every
    axis but the first. Flux sums over the whole batch, and its `beta` is this `alpha`.
    """
    p, t = paired("tversky", prediction, target)
    hits = _total(p * t) + smooth
    mistakes = _total(alpha * p * (1 - t) + beta * (1 - p) * t)
    return reduced(1 - hits / (hits + mistakes), reduction)

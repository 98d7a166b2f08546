"""Losses over several classes, which lie along the last axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import paired, reduced, spread, times_log
from fluxlet.losses.binary import focal_factor
from fluxlet.losses.labels import counted_answers, counted_labels, first_maximum, is_yes_or_no
from fluxlet.ops.cross_entropy import label_and_spread_cross_entropy, label_cross_entropy
from fluxlet.ops.dropout import checked_probability
from fluxlet.ops.dtypes import widened
from fluxlet.ops.indexing import one_hot_or_nan, take_rows
from fluxlet.ops.softmax import log_softmax


def _is_soft(scores: jax.Array, target: ArrayLike) -> bool:
    return scores.ndim > 0 and np.shape(target) == scores.shape


def _distribution(
    loss: str, scores: jax.Array, target: ArrayLike, ignore_index: int | None
) -> tuple[jax.Array, jax.Array | None]:
    """The target as probabilities shaped like `scores` and, for labels, which of them count."""
    if _is_soft(scores, target):
        whole = not jnp.issubdtype(as_array(target).dtype, jnp.floating)
        if scores.shape[-1] == 1 or (scores.ndim == 1 and whole):
            raise ValueError(
                f"{loss} expects a score for each class, but got one for each label, of shape "
                f"{scores.shape}. For yes-or-no targets use binary_cross_entropy."
            )
        return as_array(target, scores.dtype), None
    labels, counted = counted_labels(loss, scores, target, ignore_index)
    return one_hot_or_nan(labels, scores.shape[-1], scores.dtype), counted


def _is_zero(amount: Any) -> bool:
    return isinstance(amount, int | float) and amount == 0


def _smoothed(probabilities: jax.Array, log_probs: jax.Array, amount: Any) -> jax.Array:
    if _is_zero(checked_probability(amount, "label_smoothing")):
        return probabilities
    # A class masked out by a logit of -inf gets no share, which would make the loss infinite.
    possible = (log_probs != -jnp.inf).astype(log_probs.dtype)
    return (1 - amount) * probabilities + amount * possible / possible.sum(-1, keepdims=True)


def _class_weights(loss: str, weight: ArrayLike, scores: jax.Array) -> jax.Array:
    weight = widened(weight)
    if weight.shape != scores.shape[-1:]:
        raise ValueError(
            f"{loss} expects one weight for each class, of shape {scores.shape[-1:]}; "
            f"got {weight.shape}."
        )
    return weight.astype(scores.dtype)


@jax.custom_jvp
def _weighted(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return -times_log(weights, -losses)


@functools.partial(_weighted.defjvp, symbolic_zeros=True)
def _weighted_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # The losses' gradient must not read the losses, or a head could not make it in one pass.
    (losses, weights), (dlosses, dweights) = primals, tangents
    finite = jnp.where((weights == 0) & (losses == jnp.inf), 0, losses)
    pairs = ((weights, dlosses), (finite, dweights))
    terms = (factor * change for factor, change in pairs if not isinstance(change, SymbolicZero))
    return _weighted(losses, weights), sum(terms, jnp.zeros_like(losses))


def _label_losses(
    logits: jax.Array,
    labels: jax.Array,
    counted: jax.Array,
    weight: jax.Array | None,
    smoothing: Any,
) -> tuple[jax.Array, jax.Array]:
    """Each label's cross-entropy, and its weight in a mean. Neither needs a one-hot target."""
    spread_losses = None
    if _is_zero(checked_probability(smoothing, "label_smoothing")):
        losses = label_cross_entropy(logits, labels, counted)
    else:
        losses, spread_losses = label_and_spread_cross_entropy(logits, labels, counted, weight)
    importance = counted.astype(losses.dtype)
    if weight is not None:
        importance = importance * take_rows(weight, labels)
    if spread_losses is not None:
        own = _weighted(losses, (1 - smoothing) * importance)
        return own + smoothing * spread_losses, importance
    return losses if weight is None else _weighted(losses, importance), importance


def _negative_log_likelihood(
    loss: str,
    log_probs: jax.Array,
    target: ArrayLike,
    *,
    weight: ArrayLike | None,
    ignore_index: int | None,
    reduction: str,
    label_smoothing: Any = 0,
) -> jax.Array:
    probabilities, counted = _distribution(loss, log_probs, target, ignore_index)
    shares = _smoothed(probabilities, log_probs, label_smoothing)
    importance: jax.Array | int = 1
    if weight is not None:
        weight = spread(loss, "weight", _class_weights(loss, weight, log_probs), log_probs)
        shares, importance = shares * weight, (probabilities * weight).sum(-1)
    losses = -times_log(shares, log_probs).sum(-1)
    if counted is None:
        return reduced(losses, reduction)
    weights = jnp.where(counted, importance, 0).astype(losses.dtype)
    return reduced(jnp.where(counted, losses, 0), reduction, weights)


def cross_entropy(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    weight: ArrayLike | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> jax.Array:
    """`-sum(target * log_softmax(prediction))` over the last axis.

    Args:
        prediction: Logits, `(..., classes)`. A logit of -inf masks its class out.
        target: Integer labels `(...)`, or probabilities `(..., classes)`. A label out of range
            raises; under compilation it makes the loss and its gradient NaN.
        label_smoothing: The share of each target that is spread evenly over the classes.
        weight: A factor for each class. A mean over labels divides by the sum of their weights.
        ignore_index: A label that does not count. The mean of no labels is 0.
        reduction: `"mean"`, `"sum"` or `"none"`.

    Examples:
        >>> round(float(losses.cross_entropy(np.zeros((2, 4)), np.array([0, 3]))), 4)
        1.3863
    """
    logits = widened(prediction)
    if not _is_soft(logits, target):
        labels, counted = counted_labels("cross_entropy", logits, target, ignore_index)
        weight = None if weight is None else _class_weights("cross_entropy", weight, logits)
        losses, weights = _label_losses(
            as_array(prediction), labels, counted, weight, label_smoothing
        )
        return reduced(losses, reduction, weights)
    return _negative_log_likelihood(
        "cross_entropy",
        log_softmax(logits),
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def nll(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> jax.Array:
    """Negative log-likelihood: `cross_entropy` for a prediction of log-probabilities."""
    log_probs = widened(prediction)
    return _negative_log_likelihood(
        "nll", log_probs, target, weight=weight, ignore_index=ignore_index, reduction=reduction
    )


def focal(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    gamma: float = 2.0,
    weight: ArrayLike | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> jax.Array:
    """`cross_entropy` of logits, with each `log(p)` damped by `(1 - p)**gamma`."""
    log_probs = log_softmax(widened(prediction))
    finite = jnp.where(log_probs == -jnp.inf, 0, log_probs)
    damped = jnp.where(
        log_probs == -jnp.inf, log_probs, focal_factor(-jnp.expm1(finite), gamma) * finite
    )
    return _negative_log_likelihood(
        "focal", damped, target, weight=weight, ignore_index=ignore_index, reduction=reduction
    )


def kl_divergence(
    prediction: ArrayLike, target: ArrayLike, *, log_target: bool = False, reduction: str = "mean"
) -> jax.Array:
    """`sum(target * (log(target) - prediction))` over the last axis.

    `prediction` holds log-probabilities and `target` probabilities, or with `log_target` their
    logarithms. The mean is over distributions, so for `(N, T, classes)` it divides by `N * T`.
    PyTorch's `"batchmean"` divides by `N` alone: it is `reduction="sum"` over `len(prediction)`.
    """
    log_probs, target = paired("kl_divergence", prediction, target)
    if log_target:
        log_ratio = jnp.where(target == -jnp.inf, 0, target) - log_probs
        return reduced(-times_log(jnp.exp(target), -log_ratio).sum(-1), reduction)
    negative_entropy = target * jnp.log(jnp.where(target == 0, 1, target))
    return reduced((negative_entropy - times_log(target, log_probs)).sum(-1), reduction)


def accuracy(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> jax.Array:
    """The share of examples whose highest score is the target's class.

    It takes the arguments of `cross_entropy`. A prediction of shape `(N,)` or `(..., 1)` with a
    target of that shape holds one logit for each example, which says "yes" above 0; its target
    is 1, and 0 or -1. A prediction with a NaN is never right.

    >>> float(losses.accuracy(np.array([[2.0, 1.0], [0.0, 3.0]]), np.array([0, 0])))
    0.5
    """
    prediction, target = as_array(prediction), as_array(target)
    scores = widened(prediction)
    if is_yes_or_no(scores, target):
        correct, counted = _has_right_sign(prediction, target, ignore_index)
    elif _is_soft(scores, target):
        best = first_maximum(widened(target))
        correct, counted = _is_best(scores, best), jnp.full(best.shape, True)
    else:
        labels, counted = counted_labels("accuracy", scores, target, ignore_index)
        correct = _is_best(scores, labels)
    return reduced(jnp.where(counted, correct, 0), reduction, counted.astype(scores.dtype))


def _has_right_sign(
    prediction: jax.Array, target: jax.Array, ignore_index: int | None
) -> tuple[jax.Array, jax.Array]:
    """1 or 0 for each yes-or-no target, or NaN for any other; and which of them count."""
    logits, answers, counted = counted_answers("accuracy", prediction, target, ignore_index)
    correct = jnp.where(answers == 1, logits > 0, logits <= 0).astype(logits.dtype)
    return jnp.where(answers < 0, jnp.nan, correct), counted


def _is_best(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """1 or 0 for each label, or NaN for one out of range."""
    hit = (first_maximum(scores) == labels).astype(scores.dtype)
    return jnp.where((labels >= 0) & (labels < scores.shape[-1]), hit, jnp.nan)

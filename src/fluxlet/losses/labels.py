"""Reading labels and scores, for losses and metrics alike."""

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import paired
from fluxlet.ops.indexing import checked_indices
from fluxlet.ops.kernels.logit_rows import best_class


def counted_labels(
    name: str, scores: jax.Array, target: ArrayLike, ignore_index: int | None
) -> tuple[jax.Array, jax.Array]:
    """The labels, with 0 for an ignored one, and which of them count."""
    if not scores.ndim or np.shape(target) != scores.shape[:-1]:
        raise ValueError(
            f"{name} expects, for a prediction of shape {scores.shape}, integer labels of shape "
            f"{scores.shape[:-1]} or probabilities of shape {scores.shape}; got "
            f"{np.shape(target)}. Classes go last."
        )
    labels = checked_indices(target, scores.shape[-1], f"label of {name}", ignore=ignore_index)
    counted = jnp.full(labels.shape, True) if ignore_index is None else labels != ignore_index
    return jnp.where(counted, labels, 0), counted


def is_yes_or_no(scores: jax.Array, target: jax.Array) -> bool:
    """Whether there is one logit for each target, rather than a score for each class."""
    return scores.shape[-1:] == (1,) or (scores.ndim == 1 and target.ndim == 1)


def counted_answers(
    name: str, prediction: jax.Array, target: jax.Array, ignore_index: int | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The logits; 1 or 0 for each yes-or-no target, or -1 for any other; and which count."""
    logits, target = paired(name, prediction, target)
    if jnp.issubdtype(prediction.dtype, jnp.integer):
        raise TypeError(
            f"{name} expects scores, not predicted classes; got {prediction.dtype} of shape "
            f"{prediction.shape}. Leave out the argmax."
        )
    counted = jnp.full(target.shape, True) if ignore_index is None else target != ignore_index
    stray = counted & ~(jnp.abs(target) <= 1)
    if not isinstance(stray, Tracer) and stray.any():
        raise ValueError(
            f"{name} takes a prediction of shape {logits.shape} as one logit for each yes-or-no "
            f"target, but got the target {target[stray][0]:g}. Give it a score for each class."
        )
    return logits, jnp.where(stray, -1, (target > 0.5).astype(jnp.int32)), counted


def first_maximum(scores: jax.Array) -> jax.Array:
    """`argmax`, which JAX cannot compile for float64, but one past the end for a row with a NaN."""
    return best_class(scores)[0]

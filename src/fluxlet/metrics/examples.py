"""A batch of scores and labels as a flat list of examples, and counting them into bins."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.losses.labels import counted_answers, counted_labels, is_yes_or_no
from fluxlet.ops.dtypes import widened


class Examples(NamedTuple):
    """Scores `(N, classes)` and labels `(N,)`. A yes-or-no logit has the scores `[0, logit]`."""

    scores: Array
    labels: Array
    counted: Array
    """Which examples have a label in range, and scores without a NaN."""
    faults: Array
    """How many are neither counted nor ignored."""

    @property
    def classes(self) -> int:
        return self.scores.shape[1]


def examples(name: str, scores: ArrayLike, labels: ArrayLike, ignore_index: int | None) -> Examples:
    """The arguments of the metric called `name`, checked."""
    scores, labels = as_array(scores), as_array(labels)
    if is_yes_or_no(scores, labels):
        logits, labels, wanted = counted_answers(name, scores, labels, ignore_index)
        scores = jnp.stack([jnp.zeros_like(logits), logits], -1)
    elif not scores.ndim or labels.shape != scores.shape[:-1]:
        raise ValueError(
            f"{name} expects, for scores of shape {scores.shape}, integer labels of shape "
            f"{scores.shape[:-1]}; got {labels.shape}. Classes go last. Take the argmax of one-hot "
            "labels, and give yes-or-no logits and their labels a last axis of 1."
        )
    else:
        labels, wanted = counted_labels(name, scores, labels, ignore_index)
    classes = scores.shape[-1]
    scores, labels, wanted = widened(scores).reshape(-1, classes), labels.ravel(), wanted.ravel()
    sound = (labels >= 0) & (labels < classes) & ~jnp.isnan(scores).any(-1)
    labels = jnp.where(sound, labels, 0).astype(jnp.int32)
    return Examples(scores, labels, wanted & sound, (wanted & ~sound).sum(dtype=jnp.int32))


def histogram(bins: Array, where: Array, size: int) -> Array:
    """How often each of `size` bins is named, in integers: float32 would stop at 2**24."""
    return jnp.zeros(size, jnp.int32).at[bins].add(where.astype(jnp.int32), mode="drop")

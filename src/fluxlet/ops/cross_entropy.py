"""Softmax and cross-entropy in one step."""

import jax

from fluxlet.ops.dtypes import as_float
from fluxlet.ops.indexing import narrowed
from fluxlet.ops.kernels import cross_entropy as kernels


def label_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """`-log_softmax(logits)[label]` for logits `(..., classes)` and integer labels `(...)`.

    The result is at least float32. A label out of range makes its loss and gradient NaN.
    """
    if logits.shape[:-1] != labels.shape or logits.ndim == 0:
        raise ValueError(
            f"Expected one label for each row of logits {logits.shape}; got {labels.shape}."
        )
    if labels.ndim == 0:
        return label_cross_entropy(logits[None], labels[None])[0]
    return kernels.cross_entropy(as_float(logits), narrowed(labels, logits.shape[-1]))[0]

"""Connectionist temporal classification."""

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import reduced
from fluxlet.ops.dtypes import widened
from fluxlet.ops.indexing import checked_indices, checked_lengths
from fluxlet.ops.softmax import log_softmax

# Stands for log(0), whose sums and differences would put NaN in the gradient.
_IMPOSSIBLE = -1e30


def ctc(
    prediction: ArrayLike,
    target: ArrayLike,
    *,
    input_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: str = "mean",
) -> jax.Array:
    """The negative log-probability of a label sequence, summed over its alignments in time.

    Args:
        prediction: Logits or log-probabilities, `(N, T, classes)`.
        target: Labels, `(N, S)`, none of them `blank`. Past its length a row may hold anything.
        input_lengths: The steps of each example, `(N,)`; by default `T`.
        target_lengths: The labels of each example, `(N,)`; by default `S`.
        blank: The class that stands for no label.
        zero_infinity: Gives 0, not infinity, for a target too long for its input.
        reduction: `"mean"` divides each loss by its target's length first, as PyTorch does.
    """
    logits, target = widened(prediction), as_array(target)
    if logits.ndim != 3 or target.ndim != 2 or target.shape[0] != logits.shape[0]:
        raise ValueError(
            "ctc expects logits of shape (N, T, classes) and labels of shape (N, S); "
            f"got {logits.shape} and {target.shape}."
        )
    if not 0 <= blank < logits.shape[2]:
        raise ValueError(f"ctc's blank must lie in 0 to {logits.shape[2] - 1}; got {blank}.")
    steps, steps_fit = _lengths("input_lengths", input_lengths, logits)
    counts, counts_fit = _lengths("target_lengths", target_lengths, target)
    labels, labels_fit = _labels(target, counts, logits.shape[2], blank)
    losses = jax.vmap(_sequence_loss, (0, 0, 0, 0, None))(logits, labels, steps, counts, blank)
    losses = jnp.where(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else jnp.inf, losses)
    losses *= jnp.where(steps_fit & counts_fit & labels_fit, 1, jnp.nan)
    if reduction == "mean":
        losses /= jnp.maximum(counts, 1).astype(losses.dtype)
    return reduced(losses, reduction)


def _lengths(
    name: str, lengths: ArrayLike | None, padded: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The lengths, and which of them are valid."""
    batch, longest = padded.shape[:2]
    if lengths is None:
        lengths = jnp.full(batch, longest)
    lengths = checked_lengths(lengths, batch, longest, f"ctc's {name}")
    return lengths, (lengths >= 0) & (lengths <= longest)


def _labels(
    target: jax.Array, counts: jax.Array, classes: int, blank: int
) -> tuple[jax.Array, jax.Array]:
    """The labels with blanks for padding, and which rows are valid."""
    used = jnp.arange(target.shape[1])[None, :] < counts[:, None]
    labels = checked_indices(jnp.where(used, target, blank), classes, "label of ctc")
    valid = ~(used & ((labels == blank) | (labels < 0) | (labels >= classes))).any(-1)
    if not isinstance(valid, Tracer) and not np.all(valid):
        raise ValueError(
            f"ctc's target holds the blank class {blank} in row {np.argmin(valid)}. "
            "If that is padding, pass target_lengths."
        )
    return labels, valid


def _sequence_loss(
    logits: jax.Array, labels: jax.Array, steps: jax.Array, count: jax.Array, blank: int
) -> jax.Array:
    """The forward algorithm, over the labels with a blank before, between and after them."""
    states = jnp.full(2 * labels.size + 1, blank, labels.dtype).at[1::2].set(labels)
    may_skip = states != _moved_on(states, 2, blank)
    live = jnp.arange(len(logits)) < steps
    log_probs = log_softmax(jnp.where(live[:, None], logits, 0))
    emissions = jnp.maximum(log_probs[:, states], _IMPOSSIBLE)

    def advance(paths: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        emission, is_live = inputs
        skips = jnp.where(may_skip, _moved_on(paths, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        arrivals = jnp.stack([paths, _moved_on(paths, 1, _IMPOSSIBLE), skips])
        return jnp.where(is_live, jax.nn.logsumexp(arrivals, 0) + emission, paths), None

    start = jnp.full(states.size, _IMPOSSIBLE, logits.dtype).at[0].set(0)
    paths, _ = jax.lax.scan(advance, start, (emissions, live))
    return -jnp.logaddexp(paths[2 * count], _moved_on(paths, 1, _IMPOSSIBLE)[2 * count])


def _moved_on(values: jax.Array, places: int, fill: float) -> jax.Array:
    return jnp.concatenate([jnp.full(places, fill, values.dtype), values])[: values.size]

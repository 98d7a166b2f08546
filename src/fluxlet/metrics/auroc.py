"""The area under the ROC curve, from histograms of scores."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core.types import ArrayLike
from fluxlet.losses.labels import first_maximum
from fluxlet.metrics.base import Metric, Result
from fluxlet.metrics.examples import examples, histogram

# Bins are evenly spaced below the first log-odds, and in proportion from there up to the second.
_SMALL, _LARGE = 1e-2, 1e6


class AUROC(Metric):
    """The chance that a "yes" has a higher logit than a "no", with ties counting half.

    With more than two classes it is the mean, over those that occur, of each one's softmax
    probability against the rest: scikit-learn's `multi_class="ovr"`.

    It is approximate. Log-odds are counted in `bins` bins, and those that share one count as tied.
    By default, that takes a difference of under 0.5%, or of 0.00005 near 0.

    >>> fl.metrics.AUROC(np.array([-2.0, 0.5, 0.1, 3.0]), np.array([0, 0, 1, 1])).result()
    0.75
    """

    def __init__(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        *,
        bins: int = 8192,
        ignore_index: int | None = -100,
    ) -> None:
        batch = examples("AUROC", scores, labels, ignore_index)
        most = 2**30 // batch.classes - 1
        if not isinstance(bins, int | np.integer) or not 2 <= bins <= most:
            raise ValueError(f"AUROC's bins must be an int from 2 to {most:,}; got {bins!r}.")
        first = int(batch.classes == 2)  # Class 0 of two has the same curve as class 1.
        odds, curves = _log_odds(batch.scores)[:, first:], batch.classes - first
        curve = jax.lax.broadcasted_iota(jnp.int32, odds.shape, 1)
        is_yes = (curve + first == batch.labels[:, None]).astype(jnp.int32)
        cells = (is_yes * curves + curve) * bins + _bin(odds, bins)
        counted = jnp.broadcast_to(batch.counted[:, None], odds.shape)
        no, yes = histogram(cells, counted, 2 * curves * bins).reshape(2, curves, bins)
        undefined = (counted & jnp.isnan(odds)).sum(dtype=jnp.int32)
        super().__init__(no=no, yes=yes, faults=batch.faults + undefined)

    def finish(self, no: np.ndarray, yes: np.ndarray, faults: np.ndarray) -> Result:
        wins, pairs = (yes * (no.cumsum(1) - no / 2)).sum(1), yes.sum(1) * no.sum(1)
        return np.nan if faults or not pairs.any() else (wins / pairs)[pairs > 0].mean()


def _log_odds(scores: Array) -> Array:
    """`log(p / (1 - p))` of the softmax, exact even where `p` rounds to 1."""
    if scores.shape[1] == 2:
        return scores - scores[:, ::-1]
    is_best = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1) == first_maximum(scores)[:, None]
    rest = jax.nn.logsumexp(jnp.where(is_best, -jnp.inf, scores), 1, keepdims=True)
    log_p = jax.nn.log_softmax(scores)
    return jnp.where(is_best, scores - rest, log_p - jnp.log1p(-jnp.exp(log_p)))


def _bin(odds: Array, bins: int) -> Array:
    place = jnp.arcsinh(odds.astype(jnp.float32) / _SMALL) / math.asinh(_LARGE / _SMALL)
    return jnp.clip(jnp.nan_to_num((place + 1) * (bins / 2)), 0, bins - 1).astype(jnp.int32)

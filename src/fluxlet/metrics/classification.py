"""Metrics of predicted classes. Of equal scores, the first is the highest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet import losses
from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.losses.labels import counted_labels, first_maximum, is_yes_or_no
from fluxlet.metrics.base import Metric, Result
from fluxlet.metrics.examples import Examples, examples, histogram

_AVERAGES = ("macro", "micro", "weighted", "binary", None)


class Accuracy(Metric):
    """The share of labels that are among the `k` highest scores. Scores with a NaN are wrong.

    >>> scores = np.array([[3.0, 2.0, 1.0], [1.0, 2.0, 3.0]])
    >>> fl.metrics.Accuracy(scores, np.array([1, 0]), k=2).result()
    0.5
    """

    def __init__(
        self, scores: ArrayLike, labels: ArrayLike, k: int = 1, *, ignore_index: int | None = -100
    ) -> None:
        scores, labels = as_array(scores), as_array(labels)
        lost = jnp.isnan(scores)  # A miss, as in `losses.accuracy`, where others see a fault.
        batch = examples("Accuracy", jnp.where(lost, 0, scores), labels, ignore_index)
        lost = (lost if is_yes_or_no(scores, labels) else lost.any(-1)).ravel()
        if not isinstance(k, int | np.integer) or not 1 <= k <= batch.classes:
            raise ValueError(f"Accuracy's k must be an int from 1 to {batch.classes}; got {k!r}.")
        hits = batch.counted & ~lost & (_places(batch) < k)
        super().__init__(hits=hits.sum(), count=batch.counted.sum(), faults=batch.faults)

    def finish(self, hits: np.ndarray, count: np.ndarray, faults: np.ndarray) -> Result:
        return np.nan if faults else hits / count


def _places(batch: Examples) -> Array:
    """How many classes come before each label's."""
    labels = batch.labels[:, None]
    own = jnp.take_along_axis(batch.scores, labels, 1)
    is_earlier = jax.lax.broadcasted_iota(jnp.int32, batch.scores.shape, 1) < labels
    return jnp.where(is_earlier, batch.scores >= own, batch.scores > own).sum(1)


class Perplexity(Metric):
    """`exp` of the mean `cross_entropy` over all labels.

    >>> round(fl.metrics.Perplexity(np.zeros((2, 3, 8)), np.zeros((2, 3), int)).result(), 4)
    8.0
    """

    def __init__(
        self, scores: ArrayLike, labels: ArrayLike, *, ignore_index: int | None = -100
    ) -> None:
        scores, labels = as_array(scores), as_array(labels)
        if labels.shape != scores.shape[:-1]:
            raise ValueError(
                f"Perplexity expects, for scores of shape {scores.shape}, integer labels of shape "
                f"{scores.shape[:-1]}; got {labels.shape}. Classes go last."
            )
        total = losses.cross_entropy(scores, labels, ignore_index=ignore_index, reduction="sum")
        _, counted = counted_labels("Perplexity", scores, labels, ignore_index)
        super().__init__(total=total, count=counted.sum())

    def finish(self, total: np.ndarray, count: np.ndarray) -> Result:
        return np.exp(total / count)


class ConfusionMatrix(Metric):
    """How often each label, a row, was predicted as each class, a column.

    >>> scores = np.array([[2.0, 1.0], [2.0, 1.0], [0.0, 1.0]])
    >>> fl.metrics.ConfusionMatrix(scores, np.array([0, 1, 1])).result().tolist()
    [[1, 0], [1, 1]]
    """

    def __init__(
        self, scores: ArrayLike, labels: ArrayLike, *, ignore_index: int | None = -100
    ) -> None:
        batch = examples("ConfusionMatrix", scores, labels, ignore_index)
        n = batch.classes
        if n * n >= 2**31:
            raise ValueError(f"ConfusionMatrix takes at most 46,340 classes; got {n:,}.")
        cells = histogram(batch.labels * n + first_maximum(batch.scores), batch.counted, n * n)
        super().__init__(matrix=cells.reshape(n, n), faults=batch.faults)

    def finish(self, matrix: np.ndarray, faults: np.ndarray) -> Result:
        return np.full_like(matrix, np.nan) if faults else matrix.astype(np.int64)


class _ByClass(Metric):
    """A ratio of three counts for each class, so its size is not the confusion matrix's."""

    def __init__(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        average: str | None = "macro",
        *,
        ignore_index: int | None = -100,
    ) -> None:
        name = type(self).__name__
        batch = examples(name, scores, labels, ignore_index)
        if average not in _AVERAGES:
            raise ValueError(f"{name}'s average must be one of {_AVERAGES}; got {average!r}.")
        if average == "binary" and batch.classes != 2:
            raise ValueError(f"{name}'s average 'binary' needs 2 classes; got {batch.classes}.")
        best, self.average = first_maximum(batch.scores), average
        super().__init__(
            hits=histogram(best, batch.counted & (best == batch.labels), batch.classes),
            predicted=histogram(best, batch.counted, batch.classes),
            actual=histogram(batch.labels, batch.counted, batch.classes),
            faults=batch.faults,
        )

    def finish(
        self, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray, faults: np.ndarray
    ) -> Result:
        if faults or not actual.any():
            return np.nan if self.average else np.full_like(hits, np.nan)
        wholes = self._whole(hits, predicted, actual)
        if self.average == "micro":
            return hits.sum() / wholes.sum()
        each = np.where(wholes > 0, hits / wholes, 0)
        if self.average in ("macro", "weighted"):
            weights = actual if self.average == "weighted" else predicted + actual > 0
            return np.average(each, weights=weights)
        return each[1] if self.average == "binary" else each

    def _whole(self, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """What each class's hits are divided by."""
        raise NotImplementedError


class Precision(_ByClass):
    """The share of a class's predictions that are right; 0 if there are none.

    `average` is scikit-learn's. `"macro"` is the mean over the classes that occur as a label or a
    prediction, and `"weighted"` weights each by its labels. `"micro"` pools the classes' counts,
    `"binary"` takes class 1 of two, and `None` gives an array with every class.
    """

    def _whole(self, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted


class Recall(_ByClass):
    """The share of a class's labels that are predicted, with `average` as for `Precision`."""

    def _whole(self, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return actual


class F1(_ByClass):
    """The harmonic mean of a class's precision and recall, with `average` as for `Precision`."""

    def _whole(self, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return (predicted + actual) / 2


class IoU(_ByClass):
    """Intersection over union of a class's labels and predictions; `average` as for `Precision`."""

    def _whole(self, hits: np.ndarray, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted + actual - hits

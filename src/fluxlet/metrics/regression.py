"""Metrics of real numbers. With two axes or more, the last holds separate outputs."""

import numpy as np
from jax import Array

from fluxlet import losses
from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.metrics.base import Metric, Result, Sums


class RMSE(Metric):
    """The root of the mean squared error. As in scikit-learn, the last axis's are averaged.

    >>> fl.metrics.RMSE(np.array([1.0, 7.0]), np.zeros(2)).result()
    5.0
    """

    def __init__(self, prediction: ArrayLike, target: ArrayLike) -> None:
        errors = _squared_errors("RMSE", prediction, target)
        super().__init__(error=errors.sum(0), count=len(errors))

    def finish(self, error: np.ndarray, count: np.ndarray) -> Result:
        return np.sqrt(error / count).mean()


class R2(Metric):
    """The share of the target's variance that is explained, averaged over the last axis.

    As in scikit-learn, a constant target gives 1 if it is predicted exactly, and otherwise 0.

    >>> fl.metrics.R2(np.array([0.0, 3.0]), np.array([0.0, 4.0])).result()
    0.875
    """

    def __init__(self, prediction: ArrayLike, target: ArrayLike) -> None:
        errors = _squared_errors("R2", prediction, target)
        rows = _by_output(as_array(target, errors.dtype))
        # The mean is origin + offset: one float32 would lose its digits beside a small spread.
        origin = rows[:1].sum(0)
        near = rows - origin[None]
        offset = near.sum(0) / max(len(rows), 1)
        spread = ((near - offset[None]) ** 2).sum(0)
        super().__init__(
            error=errors.sum(0), count=len(rows), origin=origin, offset=offset, spread=spread
        )

    def merge(self, ours: Sums, theirs: Sums) -> Sums:
        count = ours["count"] + theirs["count"]
        share = theirs["count"] / (count + (count == 0))
        gap = (theirs["origin"] - ours["origin"]) + (theirs["offset"] - ours["offset"])
        return {
            "error": ours["error"] + theirs["error"],
            "count": count,
            "origin": ours["origin"],
            "offset": ours["offset"] + share * gap,
            "spread": ours["spread"] + theirs["spread"] + gap**2 * share * ours["count"],
        }

    def finish(
        self, error: np.ndarray, count: np.ndarray, spread: np.ndarray, **_: np.ndarray
    ) -> Result:
        constant = (spread == 0) & np.isfinite(error)
        return np.where(constant, error == 0, 1 - error / spread).mean() if count > 1 else np.nan


def _squared_errors(name: str, prediction: ArrayLike, target: ArrayLike) -> Array:
    if (shape := as_array(prediction).shape) != (other := as_array(target).shape):
        raise ValueError(
            f"{name} expects a target of the prediction's shape {shape}; got {other}. "
            "Metrics do not broadcast: reshape one of them."
        )
    return _by_output(losses.mse(prediction, target, reduction="none"))


def _by_output(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1)

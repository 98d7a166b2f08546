"""What every metric is: a few sums, how two sets of them merge, and how they are finished."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet._jax_internals import Tracer
from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import widened
from fluxlet.tree import register

Sums: TypeAlias = dict[str, Any]
"""Arrays by name: JAX's inside a step, and NumPy's float64 once they have been added up."""

Result: TypeAlias = float | np.ndarray


class Metric:
    """The base of all metrics. A subclass passes it one batch's `sums`, and defines `finish`.

    Outside compiled code, sums are added in float64, so a long run loses no counts. Any other
    attribute of a subclass is a setting, which must not be an array.

    ```pycon
    >>> class Bias(fl.metrics.Metric):
    ...     def __init__(self, prediction, target):
    ...         super().__init__(excess=(prediction - target).sum(), total=target.sum())
    ...     def finish(self, excess, total):
    ...         return excess / total
    >>> (Bias(np.ones(2), np.ones(2)) + Bias(np.full(2, 2.0), np.ones(2))).result()
    0.5

    ```
    """

    def __init__(self, **sums: ArrayLike) -> None:
        self.sums: Sums = {name: as_array(value) for name, value in sums.items()}
        self._rank = next((value.ndim for value in self.sums.values()), 0)

    def finish(self, *args: Any, **sums: Any) -> Result:
        """The metric's value, from its sums over all batches, which are passed by name."""
        raise NotImplementedError(f"{type(self).__name__} must define finish(self, **sums)")

    def merge(self, ours: Sums, theirs: Sums) -> Sums:
        """The sums of two batches as those of one. Override it if they do not simply add."""
        return {name: ours[name] + theirs[name] for name in ours}

    def result(self) -> Result:
        """The finished value: a float, or a NumPy array for a metric that is not one number."""
        if _is_traced(self):
            raise TypeError(
                f"{type(self).__name__} has no result inside compiled code; return the metric "
                "itself, and it is finished after the last batch"
            )
        with np.errstate(all="ignore"):
            value = np.asarray(self.finish(**totals(self)))
        return value if value.ndim else float(value)

    def __add__(self, other: "Metric") -> Self:
        if type(other) is not type(self):
            return NotImplemented
        traced = _is_traced(self, other)
        ours, theirs = (metric.sums if traced else totals(metric) for metric in (self, other))
        if _shapes(ours) != _shapes(theirs):
            raise ValueError(
                f"{type(self).__name__} needs the same classes or outputs, along the last axis, "
                f"in every batch; got sums of the shapes {_shapes(ours)} and {_shapes(theirs)}"
            )
        with np.errstate(all="ignore"):
            return with_sums(self, self.merge(ours, theirs))

    def __radd__(self, other: object) -> Self:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # For `sum`.

    def __float__(self) -> float:
        return float(self.result())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({'...' if _is_traced(self) else self.result()})"


register(Metric, fields=["sums"], trainable=())


class Mean(Metric):
    """`value`, which is a mean over `count` things. It may also be a Trainer's loss.

    With a `count` of 0 it adds nothing, whatever `value` is.

    >>> (fl.metrics.Mean(1.0, 3) + fl.metrics.Mean(5.0, 1)).result()
    2.0
    """

    def __init__(self, value: ArrayLike, count: ArrayLike) -> None:
        value, count = widened(value), widened(count)
        if value.ndim or count.ndim:
            raise ValueError(
                "Mean takes a scalar mean and the number of things in it; got the shapes "
                f"{value.shape} and {count.shape}. For a mask, write "
                "Mean((x * mask).sum() / mask.sum(), mask.sum())."
            )
        valid = (count >= 0) & (count < jnp.inf)
        if not isinstance(valid, Tracer) and not valid:
            raise ValueError(f"Mean's count must be finite and at least 0; got {count}.")
        value = jnp.where(count == 0, 0, value) + jnp.where(valid, 0, jnp.nan).astype(value.dtype)
        super().__init__(value=value, count=jnp.where(valid, count, 1))

    @property
    def value(self) -> Array:
        """The mean as an array, which can be differentiated."""
        value, count = self.sums["value"], self.sums["count"]
        if not value.ndim:
            return value
        total = count.sum()  # `fl.scan` or `fl.vmap` has stacked several.
        return (value * count).sum() / (total + (total == 0))

    def merge(self, ours: Sums, theirs: Sums) -> Sums:
        count = ours["count"] + theirs["count"]
        total = ours["value"] * ours["count"] + theirs["value"] * theirs["count"]
        return {"value": total / (count + (count == 0)), "count": count}

    def finish(self, value: np.ndarray, count: np.ndarray) -> Result:
        return value if count else np.nan


def totals(metric: Metric) -> Sums:
    """The sums of `metric` in float64, merged along any axes that `fl.scan` or `fl.vmap` added."""
    sums = {name: np.asarray(value).astype(np.float64) for name, value in metric.sums.items()}
    while sums and next(iter(sums.values())).ndim > metric._rank:
        rows = (dict(zip(sums, row, strict=True)) for row in zip(*sums.values(), strict=True))
        sums = functools.reduce(metric.merge, rows)
    return sums


def with_sums(metric: Metric, sums: Mapping[str, Any]) -> Any:
    """A metric like `metric`, around other sums."""
    new = copy.copy(metric)
    new.sums = dict(sums)
    return new


def _is_traced(*metrics: Metric) -> bool:
    return any(isinstance(value, Tracer) for metric in metrics for value in metric.sums.values())


def _shapes(sums: Sums) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(value) for name, value in sums.items()}

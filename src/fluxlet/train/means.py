"""The loss and metrics of a pass over a loader, added up batch by batch."""

import math
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from fluxlet.metrics.base import Metric, Result, totals, with_sums
from fluxlet.train.running_ahead import LAG

# The latest `LAG` outcomes wait on the device, or fewer if their metrics hold this many numbers.
_MOST_NUMBERS = 2**22


class Outcome(NamedTuple):
    """What a step reports about its batch."""

    loss: Array
    counts: Array | None = None
    """The weights of the loss and of each metric that is an array; None if all are the rows.

    NaN stands for several counts that differ.
    """
    metrics: dict[str, Array | Metric] = {}  # noqa: RUF012  # Never changed.

    def trimmed(self) -> tuple[Any, ...]:
        """The fields without the unused last ones: each costs a compiled call a microsecond."""
        return self[: 3 if self.metrics else 1 if self.counts is None else 2]

    def as_floats(self) -> dict[str, float]:
        """This batch's own values, for those that are one number."""
        named = {"loss": self.loss} | self.metrics
        return numbers(
            {k: v.result() if isinstance(v, Metric) else np.asarray(v) for k, v in named.items()}
        )


def numbers(results: Mapping[str, Result]) -> dict[str, float]:
    """Those of `results` that are not arrays."""
    return {name: float(value) for name, value in results.items() if not np.ndim(value)}


class Means:
    """Adds up outcomes, in float64.

    A plain value is weighted both by its count and by rows. The second is the result if any batch
    had counts that differ. The latest values stay on the device until a result is asked for, so
    adding one never waits for its step. With `finite_only`, a value is left out unless both it and
    its batch's loss are finite.
    """

    def __init__(self, finite_only: bool) -> None:
        self._finite_only = finite_only
        self._sums: dict[str, list[float]] = {}  # For every name: a total by rows, and the rows.
        self._counted: dict[str, list[float]] = {}  # A total by counts, and the count.
        self._metrics: dict[str, Metric] = {}
        self._pending: list[tuple[Outcome, int]] = []

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Means":
        """The means of an epoch's training that gave `record`."""
        self = cls(finite_only=True)
        self._sums = {name: list(pair) for name, pair in record["sums"].items()}
        self._counted = record.get("counted_sums", _without_counts(self._sums))
        saved = record.get("metric_sums", {})
        self._metrics = {name: _Saved(**entry) for name, entry in saved.items()}
        return self

    def record(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON."""
        results = numbers(self.result())
        saved = {
            name: {"sums": {k: v.tolist() for k, v in totals(m).items()}, "value": results[name]}
            for name, m in self._metrics.items()
            if name in results
        }
        sums = {name: self._sums[name] for name in results}
        return {"sums": sums, "counted_sums": self._counted, "metric_sums": saved}

    def add(self, outcome: Outcome, size: int) -> None:
        """Count the outcome of a batch of `size` rows."""
        self._pending.append((outcome, size))
        held = _numbers_held(outcome.metrics.values()) if outcome.metrics else 0
        if len(self._pending) > (min(LAG, _MOST_NUMBERS // held or 1) if held else LAG):
            self._take(*self._pending.pop(0))

    def add_stacked(self, outcomes: Outcome, size: int) -> None:
        """Count batches of `size` rows, whose outcomes lie along a first axis."""
        self.settle()
        self._take(outcomes, size)

    def settle(self) -> None:
        """Wait for the outcomes so far, and add them up."""
        pending, self._pending = self._pending, []
        for outcome, size in pending:
            self._take(outcome, size)

    def result(self) -> dict[str, Result]:
        """The finished values so far, with the loss first."""
        self.settle()
        return {name: self._finished(name) for name in self._sums}

    def result_at_hand(self) -> tuple[dict[str, Result], int]:
        """`result` for the steps that have finished, without waiting; and the others' rows."""
        while self._pending and self._pending[0][0].loss.is_ready():  # type: ignore[attr-defined]
            self._take(*self._pending.pop(0))
        waiting = sum(size for _, size in self._pending)
        return {name: self._finished(name) for name in self._sums}, waiting

    def by_rows(self) -> list[str]:
        """The names whose counts differed, and so were weighted by rows."""
        self.settle()
        return [name for name, (_, count) in self._counted.items() if math.isnan(count)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_counted" not in state:  # From the first release.
            self._counted, self._metrics = _without_counts(self._sums), {}
            self._pending = [
                (Outcome(m.pop("loss"), None, m), size) for m, size in state["_pending"]
            ]

    def _take(self, outcome: Outcome, size: int) -> None:
        """Add up one batch's outcome, or in order those that are stacked along a first axis."""
        loss = np.asarray(outcome.loss)
        losses, counts = _floats(loss), iter(())
        if outcome.counts is not None:
            counts = iter(np.asarray(outcome.counts).reshape(loss.size, -1).T.tolist())
        for name, value in ({"loss": loss} | outcome.metrics).items():
            self._sums.setdefault(name, [0.0, 0])
            if isinstance(value, Metric):
                self._take_metrics(
                    name, _unstacked(value, loss.size) if loss.ndim else [value], losses
                )
            else:
                self._take_numbers(name, _floats(value), next(counts, repeat(size)), losses, size)

    def _take_metrics(self, name: str, metrics: list[Metric], losses: list[float]) -> None:
        for metric, loss in zip(metrics, losses, strict=True):
            sums = totals(metric)
            if self._keeps(loss + sum(map(np.sum, sums.values()))):
                self._merge(name, with_sums(metric, sums))

    def _take_numbers(
        self,
        name: str,
        values: list[float],
        counts: Iterable[float],
        losses: list[float],
        size: int,
    ) -> None:
        for number, count, loss in zip(values, counts, losses, strict=False):
            if count and self._keeps(loss + number):
                _add(self._sums[name], number, size)
                _add(self._counted.setdefault(name, [0.0, 0]), number, count)

    def _keeps(self, number: float) -> bool:
        return not self._finite_only or math.isfinite(number)

    def _merge(self, name: str, metric: Metric) -> None:
        before = self._metrics.get(name)
        if isinstance(before, _Saved):
            before = with_sums(metric, before.sums) if before.fits(metric) else None
        self._metrics[name] = metric if before is None else before + metric

    def _finished(self, name: str) -> Result:
        if name in self._metrics:
            return self._metrics[name].result()
        total, count = self._counted.get(name, [0.0, 0])
        if not math.isfinite(count):
            total, count = self._sums[name]
        return total / count if count else math.nan


class _Saved(Metric):
    """A metric from a checkpoint, which names no class: the next batch's takes its sums over."""

    def __init__(self, sums: Mapping[str, Any], value: float) -> None:
        self.sums, self.value = {name: np.array(array) for name, array in sums.items()}, value
        self._rank = max((array.ndim for array in self.sums.values()), default=0)

    def fits(self, metric: Metric) -> bool:
        return metric.sums.keys() == self.sums.keys()

    def finish(self, **sums: np.ndarray) -> float:
        return self.value


def _numbers_held(values: Iterable[Array | Metric]) -> int:
    metrics = (value for value in values if isinstance(value, Metric))
    return sum(array.size for metric in metrics for array in metric.sums.values())


def _floats(array: Array | np.ndarray) -> list[float]:
    return np.asarray(array).ravel().tolist()


def _unstacked(metric: Metric, count: int) -> list[Metric]:
    return [with_sums(metric, {k: v[i] for k, v in metric.sums.items()}) for i in range(count)]


def _add(pair: list[float], number: float, weight: float) -> None:
    pair[0] += number * weight
    pair[1] += weight


def _without_counts(sums: Mapping[str, list[float]]) -> dict[str, list[float]]:
    """Counts that weight by rows with no warning, to finish an epoch of the first release."""
    return {name: [0.0, math.inf] for name in sums}

"""Running means of a pass over a loader, and the progress bar that shows them."""

import math
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

_REFRESH_SECONDS = 0.25
_MOST_PENDING = 64


class Means:
    """Means of batches' metrics, weighted by batch size.

    Values stay on the device until a mean is asked for, so that adding one never waits for a step.
    With `finite_only`, a value is left out unless both it and its batch's loss are finite.
    """

    def __init__(self, finite_only: bool, sums: Mapping[str, list[float]] | None = None) -> None:
        self._finite_only = finite_only
        self._sums: dict[str, list[float]] = {
            name: list(pair) for name, pair in (sums or {}).items()
        }
        self._pending: list[tuple[Mapping[str, Any], int]] = []

    def add(self, metrics: Mapping[str, Any], size: int) -> None:
        """Count the metrics of a batch of `size` examples."""
        self._pending.append((metrics, size))
        if len(self._pending) >= _MOST_PENDING:
            self.sums()

    def sums(self) -> dict[str, list[float]]:
        """Each metric's weighted sum and its number of examples."""
        pending, self._pending = self._pending, []
        for metrics, size in pending:
            values = as_floats(metrics)
            for name, value in values.items():
                pair = self._sums.setdefault(name, [0.0, 0])
                if math.isfinite(value + values["loss"]) or not self._finite_only:
                    pair[0] += value * size
                    pair[1] += size
        return dict(self._sums)

    def result(self) -> dict[str, float]:
        """The means so far."""
        return {name: total / n if n else math.nan for name, (total, n) in self.sums().items()}


def as_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    """`metrics` on the host, with the loss first."""
    names = sorted(metrics, key=lambda name: name != "loss")
    return {name: float(np.asarray(metrics[name])) for name in names}


class ProgressBar:
    """One epoch's bar, with its mean metrics and the samples trained each second."""

    def __init__(self, title: str, total: int | None, done: int, means: Means, show: bool) -> None:
        self._means, self._batches, self._samples, self._rate = means, done, 0, 0.0
        # A log file gets one line for each epoch, not every redrawing of it.
        self._live = show and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self._title = title
        self._bar: Any = None
        self._options: dict[str, Any] = {
            "total": total,
            "initial": done,
            "bar_format": _BAR if total else _COUNTER,
        }
        if show:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=title, disable=not self._live, dynamic_ncols=True, **self._options
            )
        self._start = self._drawn = time.perf_counter()

    def advance(self, size: int) -> None:
        """Count a batch of `size` samples."""
        self._batches += 1
        self._samples += size
        if self._live and time.perf_counter() - self._drawn > _REFRESH_SECONDS:
            self.measure()
            self._draw(self._means.result())

    def measure(self) -> None:
        """Wait for the steps so far, and take their speed."""
        self._means.sums()
        self._drawn = time.perf_counter()
        self._rate = self._samples / (self._drawn - self._start)

    def close(self, metrics: Mapping[str, float] | None) -> None:
        """Leave the bar on the screen, with the epoch's `metrics` if it has ended."""
        if self._bar is None:
            return
        if metrics is not None and self._live:
            self._draw(metrics)
        elif metrics is not None:
            elapsed, text = time.perf_counter() - self._start, self._text(metrics)
            line = self._bar.format_meter(
                self._batches, elapsed=elapsed, prefix=self._title, postfix=text, **self._options
            )
            print(line, file=sys.stderr, flush=True)
        self._bar.close()

    def _draw(self, metrics: Mapping[str, float]) -> None:
        self._bar.n = self._batches
        self._bar.set_postfix_str(self._text(metrics))

    def _text(self, metrics: Mapping[str, float]) -> str:
        shown = [f"{name} {value:.4g}" for name, value in metrics.items()]
        return ", ".join([*shown, f"{self._rate:,.0f} samples/s"])


_BAR = "{desc} |{bar:10}| {n}/{total} [{elapsed}<{remaining}{postfix}]"
_COUNTER = "{desc} {n} [{elapsed}{postfix}]"

"""The record of a training run."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, overload


class History:
    """The metrics of every epoch so far.

    `history["loss"]` is one metric over the epochs, and `history[-1]` the last epoch's metrics.
    Validation metrics are named `val_loss` and so on. A metric that an epoch lacks is NaN there.

    ```pycon
    >>> history = fl.History([{"loss": 0.9, "accuracy": 0.5}, {"loss": 0.25, "accuracy": 0.875}])
    >>> history["loss"]
    [0.9, 0.25]
    >>> print(history)
    epoch  loss  accuracy
        1   0.9       0.5
        2  0.25     0.875

    ```
    """

    def __init__(self, epochs: Iterable[Mapping[str, float]] = ()) -> None:
        self._epochs = [dict(metrics) for metrics in epochs]

    def keys(self) -> list[str]:
        """The names of the metrics."""
        return list(dict.fromkeys(name for metrics in self._epochs for name in metrics))

    @overload
    def __getitem__(self, key: str) -> list[float]: ...
    @overload
    def __getitem__(self, key: int) -> dict[str, float]: ...
    @overload
    def __getitem__(self, key: slice) -> "History": ...
    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return History(self._epochs[key])
        if not isinstance(key, str):
            return dict(self._epochs[key])
        if key not in self:
            raise KeyError(f"no metric is named {key!r}; the history has {self.keys()}")
        return [metrics.get(key, math.nan) for metrics in self._epochs]

    def __contains__(self, name: object) -> bool:
        return any(name in metrics for metrics in self._epochs)

    def __iter__(self) -> Iterator[dict[str, float]]:
        return map(dict, self._epochs)

    def __len__(self) -> int:
        return len(self._epochs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, History) and self._epochs == other._epochs

    def __repr__(self) -> str:
        columns = [["epoch", *map(str, range(1, len(self) + 1))]]
        for name in self.keys():
            values = [f"{metrics[name]:.4g}" if name in metrics else "" for metrics in self._epochs]
            columns.append([name, *values])
        aligned = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
        return "\n".join("  ".join(row).rstrip() for row in zip(*aligned, strict=True))

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """Draw a panel for each metric, training beside validation, and return the Figure.

        With `path` the picture is saved there; without, it is left for `pyplot.show()`.
        """
        if not self._epochs:
            raise ValueError("the history is empty: there is nothing to plot before fit has run")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self.keys()))
        figure = _figure(managed=path is None, figsize=(4.5 * len(names), 3.2), layout="tight")
        for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            self._draw(name, axes)
        if path is not None:
            figure.savefig(path)
        return figure

    def _draw(self, name: str, axes: Any) -> None:
        for key, label in ((name, "training"), (f"val_{name}", "validation")):
            if key in self:
                axes.plot(range(1, len(self) + 1), self[key], marker=".", label=label)
        axes.set_xlabel("epoch")
        axes.set_title(name, parse_math=False)
        axes.locator_params(axis="x", integer=True)
        axes.legend()


def _figure(managed: bool, **options: Any) -> Any:
    try:
        from matplotlib import pyplot
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install 'fluxlet[plot]'") from error
    return pyplot.figure(**options) if managed else Figure(**options)

"""Callbacks that write the metrics to files."""

import csv
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fluxlet.optim.rules.validation import COUNT
from fluxlet.train.callbacks.base import Callback
from fluxlet.train.history import History

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer


class CSVLogger(Callback):
    """Keeps the Trainer's history in a CSV file, one row for each epoch or validation.

    The file is replaced whole, so a resumed run neither repeats nor loses a row.
    """

    _written: Sequence[dict[str, float]] = ()

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()

    def on_epoch(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        self._write(trainer, list(trainer.history))

    def on_end(self, trainer: "Trainer") -> None:
        if list(self._written) != (finished := list(trainer.history)[: len(self._written)]):
            self._write(trainer, finished)  # A later callback has added to the last epoch.

    def _write(self, trainer: "Trainer", rows: list[dict[str, float]]) -> None:
        self._written = rows
        if not trainer.is_main:
            return
        names, (unit, numbers) = History(rows).keys(), trainer.history._axis()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(self.path.name + ".partial")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow([unit, *map(_as_text, names)])
            for number, row in zip(numbers, rows, strict=False):
                writer.writerow([number, *(row.get(name, "") for name in names)])
        partial.replace(self.path)


def _as_text(cell: str) -> str:
    """`cell`, quoted if a spreadsheet would run it as a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


class TensorBoard(Callback):
    """Writes TensorBoard logs under `directory`. It needs `pip install 'fluxlet[tensorboard]'`.

    Each epoch's metrics go under `epoch/`; those of one step in `every`, and the learning rate,
    under `step/`. Both are plotted against the step.
    """

    def __init__(self, directory: str | os.PathLike, every: int = 10) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError as error:
            message = "TensorBoard logs need tensorboardX: pip install 'fluxlet[tensorboard]'"
            raise ImportError(message) from error
        COUNT.check(every, "every")
        self.directory, self.every = os.path.expanduser(directory), every
        self._open, self._writer = SummaryWriter, None

    def on_step(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        if trainer.steps % self.every == 0:
            lr = getattr(trainer.optimizer, "lr", None)
            self._write(trainer, "step", metrics if lr is None else {"lr": lr} | metrics)

    def on_epoch(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        self._write(trainer, "epoch", metrics).flush()

    def on_end(self, trainer: "Trainer") -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _steps_apart(self) -> int:
        is_ours = getattr(self.on_step, "__func__", None) is TensorBoard.on_step
        return self.every if is_ours else 1

    def _write(self, trainer: "Trainer", prefix: str, metrics: dict[str, float]) -> Any:
        # A file's name has only the second of its opening, and the next would replace it.
        self._writer = writer = self._writer or self._open(
            self.directory, write_to_disk=trainer.is_main, filename_suffix=f".{time.time_ns()}"
        )
        for name, value in metrics.items():
            writer.add_scalar(f"{prefix}/{name}", value, trainer.steps)
        return writer

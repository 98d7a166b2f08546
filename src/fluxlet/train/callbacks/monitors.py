"""Callbacks that watch one metric, and act when it improves or stops improving."""

import math
import os
import re
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from fluxlet._checks import checked_count
from fluxlet.core import load_state, state
from fluxlet.io.atomic_write import check_writable
from fluxlet.optim.rules.validation import NON_NEGATIVE, Range
from fluxlet.train.callbacks.base import Callback
from fluxlet.train.checkpoint import full_path, save_weights
from fluxlet.train.step import checked_model

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer

# Whole words of a metric's name. The first list that has one decides.
_DIRECTIONS = {
    "min": "loss err error mse rmse mae nll perplexity ppl",
    "max": "acc accuracy auc auroc f1 iou miou precision recall score",
}
_SHRINKING = Range("above 0 and below 1", lambda x: 0 < x < 1)


class _Plateau(Callback):
    """Watches one metric for `patience` epochs in a row without improvement."""

    best: float
    waited: int
    best_of: str | None = None
    """The name of the metric that `best` is a value of, once there has been one."""

    def __init__(
        self, monitor: str | None, patience: int, min_delta: float, mode: str | None
    ) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a metric, got {monitor!r}")
        if mode not in (None, "min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}")
        patience = checked_count(patience, "patience", least=0)
        NON_NEGATIVE.check(min_delta, "min_delta")
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self.mode = mode or _direction(monitor or "loss")
        self._watched: weakref.ref | None = None
        self._reset()

    def on_epoch(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        self._follow(trainer, name := self._name_in(metrics))
        self._judge(trainer, metrics[name])

    def _follow(self, trainer: "Trainer", name: str) -> None:
        """Neither another run, as in cross-validation, nor another metric inherits the best."""
        is_other_run = self._watched is not None and self._watched() is not trainer
        if is_other_run or self.best_of not in (None, name):
            self._reset()
        self._watched, self.best_of = weakref.ref(trainer), name

    def _name_in(self, metrics: dict[str, float]) -> str:
        name = self.monitor or ("val_loss" if "val_loss" in metrics else "loss")
        if name not in metrics:
            raise ValueError(
                f"{type(self).__name__} watches {name!r}, but the metrics are {list(metrics)}; "
                "the val_ ones need fit(validation=...)"
            )
        return name

    def _judge(self, trainer: "Trainer", value: float) -> None:
        if (self.best - value if self.mode == "min" else value - self.best) > self.min_delta:
            self._on_best(trainer)  # First, since a save may fail.
            self.best, self.waited = value, 0
            return
        self.waited += 1
        if self.waited >= self.patience:
            self.waited = 0
            self._on_plateau(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_of": self.best_of, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._watched = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_watched": None}

    def _reset(self) -> None:
        self.best = math.inf if self.mode == "min" else -math.inf
        self.waited = 0

    def _on_best(self, trainer: "Trainer") -> None:
        pass

    def _on_plateau(self, trainer: "Trainer") -> None:
        pass


def _direction(monitor: str) -> str:
    words = set(re.findall(r"f1|[a-z]+", monitor.lower()))
    for mode, known in _DIRECTIONS.items():
        if words.intersection(known.split()):
            return mode
    raise ValueError(f"is a lower or a higher {monitor!r} better? Pass mode='min' or mode='max'")


class EarlyStopping(_Plateau):
    """Stops training after `patience` epochs in a row that do not improve on the best.

    Args:
        monitor: The metric to watch; by default `val_loss`, or `loss` without validation.
        patience: How many epochs to wait.
        min_delta: An improvement counts only if it is larger than this.
        mode: `"min"` or `"max"`. It is needed unless the name has a word that tells, such as
            loss, error, mse, accuracy, auc, f1 or score.
        restore_best: On stopping, or when the epochs run out, put back the model's state, and
            the Trainer's average, from the best epoch.
    """

    best_average: Mapping[str, Any] = {}  # The first release's pickles lack it.

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = False,
    ) -> None:
        super().__init__(monitor, patience, min_delta, mode)
        self.restore_best = restore_best

    def _reset(self) -> None:
        super()._reset()
        self.best_state: dict[str, Any] = {}
        self.best_average = {}
        self.stopped_at: int | None = None

    def on_resume(self, trainer: "Trainer") -> None:
        if self.stopped_at == trainer.steps:
            trainer.stop()

    def state_dict(self) -> dict[str, Any]:
        best = {"best_state": self.best_state, "best_average": self.best_average}
        return super().state_dict() | best | {"stopped_at": self.stopped_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({"best_average": {}} | state)

    def _on_best(self, trainer: "Trainer") -> None:
        if self.restore_best:
            self.best_state = dict(state(trainer.model))
            average = ema.state() if (ema := trainer._step.ema) else {}
            self.best_average = {path: handle.value for path, handle in average.items()}

    def _on_last_epoch(self, trainer: "Trainer") -> None:
        if self._watched is None or self._watched() is trainer:
            self._restore_best(trainer)

    def _restore_best(self, trainer: "Trainer") -> None:
        if not self.best_state:
            return
        load_state(trainer.model, self.best_state)
        if ema := trainer._step.ema:
            ema.load(self.best_average, lambda path, _: self.best_average[path], owned=False)

    def _on_plateau(self, trainer: "Trainer") -> None:
        self._restore_best(trainer)
        self.stopped_at = trainer.steps
        trainer.stop()


class ReduceOnPlateau(_Plateau):
    """Multiplies every learning rate by `factor` after `patience` epochs without improvement.

    No constant rate is taken below `min_lr`. The other arguments are `EarlyStopping`'s.
    """

    def __init__(
        self,
        monitor: str | None = None,
        patience: int = 2,
        *,
        factor: float = 0.1,
        min_lr: float = 0.0,
        min_delta: float = 0.0,
        mode: str | None = None,
    ) -> None:
        super().__init__(monitor, patience, min_delta, mode)
        _SHRINKING.check(factor, "factor")
        NON_NEGATIVE.check(min_lr, "min_lr")
        self.factor, self.min_lr = factor, min_lr

    def _on_plateau(self, trainer: "Trainer") -> None:
        trainer.optimizer.scale_lr(self.factor, minimum=self.min_lr)


class SaveBest(_Plateau):
    """Keeps the weights of the best epoch so far in a file, which `fl.load` reads.

    The best is that of the Trainer's whole run, over all calls of `fit` and after resuming.

    Args:
        path: The file. It leaves out frozen Params if the Trainer's checkpoints do.
        monitor: The metric to watch, as for `EarlyStopping`.
        mode: `"min"` or `"max"`, unless the metric's name tells.
        model: What to save, whole, in place of the Trainer's model, such as `trainer.ema.model`.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        monitor: str | None = None,
        *,
        mode: str | None = None,
        model: Any = None,
    ) -> None:
        super().__init__(monitor, 0, 0.0, mode)
        self.path, self.model = full_path(path), checked_model(model)

    def on_epoch(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        self._follow(trainer, name := self._name_in(metrics))
        # The Trainer remembers too, for a later call of `fit` with a new callback.
        bests = trainer._resumer.journal.bests.setdefault(self.path, {})
        if bests:
            self._reset()  # The file may hold the best by another metric.
            self.best = bests.get(name, self.best)
        if math.isfinite(self.best) and self._is_gone(trainer):
            message = f"{self.path} is gone, so SaveBest begins again from the present weights"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._reset()
        before = self.best
        self._judge(trainer, metrics[name])
        if self.best != before:
            bests.clear()
        bests[name] = self.best

    def _check(self, checkpoint: str | None, writes_files: bool) -> None:
        if checkpoint is not None and os.path.realpath(checkpoint) == os.path.realpath(self.path):
            raise ValueError(
                f"SaveBest and checkpoint= would replace each other's {self.path}; give them "
                "different paths"
            )
        if writes_files:
            check_writable(self.path)

    def _is_gone(self, trainer: "Trainer") -> bool:
        is_gone = trainer.is_main and not os.path.exists(self.path)
        return bool(trainer._step.strategy.largest([is_gone])[0])

    def _on_best(self, trainer: "Trainer") -> None:
        save_weights(self.path, trainer._step, trainer._step.chosen(self.model))

"""The loop of `Trainer.fit`: epochs, steps, and what happens between them."""

import warnings
from collections.abc import Sized
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from fluxlet.train.batch_arguments import Arguments
from fluxlet.train.callbacks import Callback
from fluxlet.train.fit_arguments import FitArguments
from fluxlet.train.progress import ProgressBar, as_floats
from fluxlet.train.resume import Resumer
from fluxlet.train.step import Step

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer


class Fit:
    """One call of `fit`. It saves and evaluates through `trainer`, which a user may subclass."""

    def __init__(
        self, trainer: "Trainer", step: Step, resumer: Resumer, call: FitArguments
    ) -> None:
        self.trainer, self.step, self.resumer, self.call = trainer, step, resumer, call
        self.stopped = False
        # Metrics on the host cost a wait for the step, so only those who ask get them.
        self.listeners = [c for c in call.callbacks if _listens_to_steps(c)]

    def run(self) -> None:
        """Take up the checkpoint if there is one, and train the epochs that are left."""
        for loader in (self.call.validation, self.call.loader):
            self.step.strategy.align(loader)
        epochs = self.resumer.catch_up(self.trainer, self.call)
        if self._is_over(epochs):
            return
        with ExitStack() as stack:
            for callback in reversed(list(self.call.callbacks)):
                stack.callback(callback.on_end, self.trainer)
            with self.resumer.training(self.call, epochs.start) as journal:
                while not self._is_over(epochs):
                    self._epoch(f"epoch {journal.spent - epochs.start + 1}/{self.call.epochs}")
                    self._save()

    def _is_over(self, epochs: range) -> bool:
        return self.stopped or self.resumer.journal.spent >= epochs.stop

    def _epoch(self, title: str) -> None:
        before = self.step.guard.counts()
        metrics = self._measured_pass(title)
        if skipped := self.step.guard.check().faults - before.faults:
            message = f"{title}: skipped {skipped} steps whose loss or gradient was not finite"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        if metrics is not None:
            self.resumer.journal.finish_epoch(metrics)
            for callback in self.call.callbacks:
                callback.on_epoch(self.trainer, dict(metrics))

    def _measured_pass(self, title: str) -> dict[str, float] | None:
        """Train on the rest of an epoch, and validate. No metrics if it was stopped part-way."""
        journal, total = self.resumer.journal, _length(self.call.loader)
        show = self.call.progress and self.trainer.is_main
        bar, metrics = ProgressBar(title, total, journal.batches, journal.means, show), None
        try:
            if self._steps(bar, total):
                bar.measure()
                metrics = journal.means.result() | self._validate()
        finally:
            bar.close(metrics)
        return metrics

    def _steps(self, bar: ProgressBar, total: int | None) -> bool:
        """Train on the rest of an epoch; False if it was stopped part-way."""
        journal = self.resumer.journal
        with closing(self.resumer.rest_of_epoch(self.call.loader)) as batches:
            for size, batch in batches:
                metrics = self._step(batch)
                journal.means.add(metrics, size)
                bar.advance(size)
                if not self._between_steps(metrics, ends_epoch=journal.batches == total):
                    return False
        if not journal.batches:
            raise ValueError("the loader gave no batches")
        return True

    def _step(self, batch: Arguments) -> dict[str, Any]:
        before = self.step.count
        try:
            loss, metrics = self.step.run(batch)
        finally:
            # Ctrl-C waits for a step to finish, so one that raised may still have been made.
            self.resumer.journal.batches += self.step.count - before
        return {"loss": loss} | metrics

    def _between_steps(self, metrics: dict[str, Any], ends_epoch: bool) -> bool:
        """All that needs the weights and the journal to agree; False to leave the epoch here."""
        for callback in self.listeners:
            callback.on_step(self.trainer, as_floats(metrics))
        if self.stopped and not ends_epoch:
            return False
        if self.call.checkpoint_every and self.step.count % self.call.checkpoint_every == 0:
            self._save()
        return True

    def _validate(self) -> dict[str, float]:
        validation = self.call.validation
        metrics = {} if validation is None else self.trainer.evaluate(validation)
        return {f"val_{name}": value for name, value in metrics.items()}

    def _save(self) -> None:
        if self.call.checkpoint is not None:
            self.trainer.save(self.call.checkpoint)


def _listens_to_steps(callback: Callback) -> bool:
    return getattr(callback.on_step, "__func__", None) is not Callback.on_step


def _length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # PyTorch's DataLoader, over a data set that has no length.
        return None

"""One call of `Trainer.fit`."""

import os
import sys
import warnings
from collections.abc import Iterable, Sized
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fluxlet._checks import checked_count
from fluxlet.data import DataLoader
from fluxlet.io.atomic_write import check_writable
from fluxlet.train import checkpoint as saving
from fluxlet.train.batch_arguments import Arguments, check_loader
from fluxlet.train.callbacks import Callback
from fluxlet.train.journal import between_epochs
from fluxlet.train.progress import ProgressBar, as_floats

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer


@dataclass
class Fit:
    """The arguments of `Trainer.fit`, and the work that they ask for."""

    trainer: "Trainer"
    loader: Any
    epochs: int
    validation: Any
    callbacks: Any
    checkpoint: saving.Path | None
    checkpoint_every: int | None
    progress: bool
    stopped: bool = False
    pass_number: int = 0

    def __post_init__(self) -> None:
        check_loader(self.loader, "the loader", 1)  # First, for Keras's fit(x, y).
        self.epochs = checked_count(self.epochs, "epochs", least=0)
        check_loader(self.loader, "the loader", self.epochs)
        if self.validation is not None:
            check_loader(self.validation, "validation", self.epochs)
        self.callbacks = _checked_callbacks(self.callbacks)
        # Metrics on the host cost a wait for the step, so only those who ask get them.
        self.listeners = [c for c in self.callbacks if _listens_to_steps(c)]
        if self.checkpoint_every is not None:
            checked_count(self.checkpoint_every, "checkpoint_every", least=1)
            if self.checkpoint is None:
                raise ValueError("checkpoint_every needs a checkpoint= path to write to")
        if self.checkpoint is not None:
            self.checkpoint = saving.full_path(self.checkpoint)
            if self.trainer.is_main:
                check_writable(self.checkpoint)

    def run(self) -> None:
        """Take up the checkpoint if there is one, and train the epochs that are left."""
        trainer, first = self.trainer, self.trainer._asked
        end = first + self.epochs
        for loader in (self.validation, self.loader):
            trainer._layout.align(loader)
        self._catch_up(first, end)
        trainer._asked = end
        if trainer._journal.spent >= end or self.stopped:
            return
        trainer._replaying, trainer._just_loaded = None, False
        with ExitStack() as stack:
            for callback in reversed(self.callbacks):
                stack.callback(callback.on_end, trainer)
            self._train(first, end)

    def note(self) -> None:
        """Bring the journal up to date with the loaders and callbacks."""
        self.trainer._journal.note((self.loader, self.validation), self.pass_number, self.callbacks)

    def _catch_up(self, first: int, end: int) -> None:
        trainer = self.trainer
        if trainer._replaying is not None and not trainer._journal.is_past(first):
            trainer._replaying, trainer._just_loaded = None, False
        if self._checkpoint_is_ahead():
            self._replay(self.checkpoint)
            if trainer.is_main:
                where = f"step {trainer.steps:,}, after {len(trainer._journal.rows)} epochs"
                print(f"Resuming from {os.fspath(trainer._replaying)}: {where}", file=sys.stderr)
        elif trainer._replaying is not None:
            # Between two calls the script has repeated changes that the file already holds.
            self._replay(trainer._replaying)
        if trainer._just_loaded:
            self._restore(end)
        else:
            trainer._journal.abandon_epoch()
            trainer._journal.spent = first

    def _checkpoint_is_ahead(self) -> bool:
        trainer, path = self.trainer, self.checkpoint
        if path is None or path in trainer._written:
            return False
        question = f"whether {os.fspath(path)} exists; it must be in a folder that they share"
        if not trainer._layout.agree(os.path.exists(path), question):
            return False
        is_new = trainer.steps == 0 and trainer._asked == 0 and not trainer._just_loaded
        return saving.steps_in(path) > trainer.steps or is_new

    def _replay(self, path: Any) -> None:
        asked = self.trainer._asked
        self.trainer.load(path)
        self.trainer._asked, self.trainer._replaying = asked, path

    def _restore(self, end: int) -> None:
        """Put the loaders and callbacks where the loaded file left those of this call."""
        trainer, journal = self.trainer, self.trainer._journal
        calls = [call for call in journal.calls if call["first"] < end]
        if not calls:
            return
        training, validation = calls[-1]["loaders"]
        _restore_position(self.validation, validation)
        if calls[-1] is not journal.calls[-1]:
            _restore_position(self.loader, training and between_epochs(training))
            return
        fault = _restore_position(self.loader, training)
        if fault and journal.batches and journal.spent < end:
            if trainer._replaying is not None:
                raise ValueError(f"{os.fspath(trainer._replaying)} stops mid-epoch. {fault}")
            warnings.warn(f"{fault} Starting a new epoch instead.", stacklevel=5)
            journal.abandon_epoch()
        journal.restore_callbacks(self.callbacks)
        if trainer._replaying is not None:
            for callback in self.callbacks:
                callback.on_resume(trainer)

    def _train(self, first: int, end: int) -> None:
        trainer, journal = self.trainer, self.trainer._journal
        journal.calls.append({"first": first})
        trainer._training = True
        try:
            while journal.spent < end and not self.stopped:
                self._epoch(f"epoch {journal.spent - first + 1}/{self.epochs}")
                self._save()
        except BaseException:
            trainer._asked = journal.spent  # Unlike a stop, a failure gives up no epochs.
            raise
        finally:
            trainer._training = False
            self.note()

    def _epoch(self, title: str) -> None:
        trainer, journal = self.trainer, self.trainer._journal
        total, before = _length(self.loader), trainer._step.guard.counts()
        show = self.progress and trainer.is_main
        bar = ProgressBar(title, total, journal.batches, journal.means, show)
        metrics = None
        try:
            if self._steps(bar, total):
                bar.measure()
                metrics = journal.means.result() | self._validate()
        finally:
            bar.close(metrics)
        after = trainer._step.guard.check()
        if skipped := (after.skipped - after.overflows) - (before.skipped - before.overflows):
            message = f"{title}: skipped {skipped} steps whose loss or gradient was not finite"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        if metrics is not None:
            journal.finish_epoch(metrics)
            for callback in self.callbacks:
                callback.on_epoch(trainer, dict(metrics))

    def _steps(self, bar: ProgressBar, total: int | None) -> bool:
        """Train on the rest of an epoch; False if a callback stopped it part-way."""
        trainer, journal = self.trainer, self.trainer._journal
        if isinstance(self.loader, DataLoader):
            self.pass_number = self.loader.state_dict()[
                "epoch" if journal.batches else "epochs_begun"
            ]
        with closing(trainer._layout.batches(self.loader, journal.batches)) as batches:
            for size, batch in batches:
                metrics = self._step(batch)
                journal.means.add(metrics, size)
                bar.advance(size)
                for callback in self.listeners:
                    callback.on_step(trainer, as_floats(metrics))
                if self.stopped and journal.batches != total:
                    return False
                if self.checkpoint_every and trainer.steps % self.checkpoint_every == 0:
                    self._save()
        if not journal.batches:
            raise ValueError("the loader gave no batches")
        return True

    def _step(self, batch: Arguments) -> dict[str, Any]:
        before = self.trainer.steps
        try:
            loss, metrics = self.trainer._advance(batch)
        finally:
            # Ctrl-C waits for a step to finish, so one that raised may still have been made.
            self.trainer._journal.batches += self.trainer.steps - before
        return {"loss": loss} | metrics

    def _validate(self) -> dict[str, float]:
        metrics = {} if self.validation is None else self.trainer.evaluate(self.validation)
        return {f"val_{name}": value for name, value in metrics.items()}

    def _save(self) -> None:
        if self.checkpoint is not None:
            self.trainer.save(self.checkpoint)


def _restore_position(loader: Any, state: dict[str, int] | None) -> str | None:
    """Move `loader` to `state`, or say why it does not fit."""
    if not isinstance(loader, DataLoader):
        return None
    if state is None:
        return "The DataLoader cannot resume, because the saved run read another kind of loader."
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        return str(error)
    return None


def _checked_callbacks(callbacks: Any) -> list[Callback]:
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in given:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks must be fl.callbacks.Callback objects, got {callback!r}")
    return given


def _listens_to_steps(callback: Callback) -> bool:
    return getattr(callback.on_step, "__func__", None) is not Callback.on_step


def _length(loader: Any) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # PyTorch's DataLoader, over a data set that has no length.
        return None

"""Resuming: what lets a script that is run again skip the work that it has already done.

The `Journal`, which a checkpoint holds, says how many epochs and steps are done, and the `Resumer`
how many the script has asked for. A call whose work is all done trains nothing.
"""

import enum
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from fluxlet.core import signals
from fluxlet.data.loader import DataLoader, LoaderState, between_epochs
from fluxlet.io.atomic_write import FilePath
from fluxlet.train.batch_arguments import set_epoch
from fluxlet.train.checkpoint import (
    check_keeps_average,
    check_replaceable,
    full_path,
    load_trainer,
    save_trainer,
    steps_in,
)
from fluxlet.train.feeds import Feed, new_feed
from fluxlet.train.fit_arguments import FitArguments
from fluxlet.train.history import History
from fluxlet.train.journal import Journal, Mark, Span, start_of
from fluxlet.train.replaced_settings import run_settings, script_settings, warn_of_replaced
from fluxlet.train.rewind import Rewind
from fluxlet.train.skipped_batches import SkippedBatches
from fluxlet.train.step import Step

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer


class State(enum.Enum):
    """Where a Trainer stands, which decides how its next `fit` begins.

    | From | When | To |
    |---|---|---|
    | Any but TRAINING | `load` | LOADED |
    | Any but TRAINING | `fit` finds its checkpoint ahead of the Trainer | REPLAYING |
    | REPLAYING | `fit` begins, and the file has no work beyond the earlier calls' | IDLE |
    | Any but TRAINING | `fit` has work left to do | TRAINING |
    | TRAINING | `fit` returns or raises | IDLE |
    """

    IDLE = "idle"
    """The next `fit` takes its loaders and callbacks as they are. It begins a new pass, unless it
    asks for more steps on the loader of a call that made all of its own."""
    LOADED = "loaded"
    """The next `fit` puts its loaders and callbacks where the file left them."""
    REPLAYING = "replaying"
    """As LOADED; but the script is repeating calls that the file holds, so each loads it again."""
    TRAINING = "training"
    """Inside the loop of `fit`. A save notes where the loaders are, and a load is refused."""


class Resumer:
    """Owns a Trainer's journal and `State`, and saves and loads it."""

    _open_pass: int | None = None  # A DataLoader's number for the pass under way.
    _open_feed: Feed | None = None  # That pass, if it is over any other loader.
    _stepped_over: Iterable[Any] | None = None  # The latest call's loader, if it asked for steps.
    _validation: Rewind | None = None  # During a validation: the state before it.

    def __init__(self, step: Step) -> None:
        self.journal = Journal()
        # Held while the weights and the journal disagree, so that another thread's save waits.
        self.lock = threading.RLock()
        self._step = step
        self._state = State.IDLE
        self._asked = Mark()  # What this script's calls to `fit` have asked for.
        self._written: set[str] = set()  # Never replayed, or a roll-back would be undone.
        self._source: FilePath = ""  # While REPLAYING: the checkpoint.
        self._call: FitArguments | None = None  # While TRAINING: the call.
        self._skipped = SkippedBatches()

    @classmethod
    def from_flags(cls, fields: dict[str, Any]) -> "Resumer":
        """Takes out of a Trainer's `fields` the flags that the first release pickled instead."""
        self = cls(fields["_step"])
        self.journal, self._asked = fields.pop("_journal"), Mark(fields.pop("_asked"))
        self._written, self._source = fields.pop("_written"), fields.pop("_replaying") or ""
        if fields.pop("_just_loaded"):
            self._state = State.REPLAYING if self._source else State.LOADED
        if fields.pop("_training"):
            fit = vars(fields["_fit"])
            self._state = State.TRAINING
            self._open_pass = fit["pass_number"] if self.journal.batches else None
            names = "loader epochs validation callbacks checkpoint checkpoint_every progress"
            self._call = FitArguments(**{name: fit[name] for name in names.split()})
        return self

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("lock", "_open_feed", "_stepped_over", "_skipped")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock(), _skipped=SkippedBatches())

    def history(self) -> History:
        """The epochs so far, with one that was stopped part-way but not one that is under way."""
        return self.journal.history(None if self._state is State.TRAINING else self._step.count)

    def save(self, path: FilePath) -> None:
        """Write the Trainer to `path`."""
        with signals.held, self.lock, self._before_validation():
            if self._call is not None:
                self._note(self._call)
            save_trainer(path, self._step, self.journal.record())
            self._written.add(full_path(path))

    def load(self, path: FilePath) -> None:
        """Read the Trainer from `path`, or raise and change nothing."""
        if self._state is State.TRAINING:
            raise RuntimeError("a callback cannot load a Trainer; fl.load restores the model alone")
        with signals.held:
            self.journal = load_trainer(path, self._step, Journal.from_record)
            self._state, self._asked = State.LOADED, self.journal.mark
            self._forget_pass()

    def catch_up(self, trainer: "Trainer", call: FitArguments) -> Span:
        """Take up any work of `call` that is already done, and return the whole of its work."""
        epochs, steps = start = self._asked
        more = Mark(epochs + call.epochs, steps)
        span = Span(start, more if call.steps is None else Mark(epochs, steps + call.steps))
        read = self.journal.batches if self._open_feed and self._may_go_on(call) else 0
        if self._state is State.REPLAYING and not self.journal.is_past(start):
            self._state = State.IDLE
        if call.checkpoint is not None and self._is_ahead(call.checkpoint):
            self._replay(trainer, call.checkpoint, span)
            if trainer.is_main:
                after = f", after {self.journal.spent} epochs" * (not self.journal.in_steps)
                where = f"step {trainer.steps:,}{after}"
                print(f"Resuming from {call.checkpoint}: {where}", file=sys.stderr)
        elif self._state is State.REPLAYING:
            # Between two calls the script has repeated changes that the file already holds.
            self._replay(trainer, self._source, span)
        if self._state is State.IDLE:
            self._start_afresh(call)
        else:
            self._restore(trainer, call, span)
        if self._state is State.REPLAYING:
            trained, ended = self.journal.trained_in(span), self.journal.ended_a_pass_in(span)
            self._skipped.add(call.loader, trained, read, ended)
        self._asked = span.stop
        self._stepped_over = None if call.steps is None else call.loader
        return span

    @contextmanager
    def training(self, call: FitArguments, span: Span) -> Iterator[None]:
        """The block in which `call` trains, and keeps the journal up to date."""
        self.journal.begin_call(span, call.validate_every, run_settings(self._step))
        self._state, self._call = State.TRAINING, call
        try:
            yield
        except BaseException:
            # Unlike a stop, a failure gives up no work.
            self._asked, self._stepped_over = self.journal.mark, None
            raise
        finally:
            with self.lock:
                self._state, self._call = State.IDLE, None
                self._note(call)
                self._validation = None
            if not self._may_go_on(call):
                self._forget_pass()

    @contextmanager
    def validating(self, loader: Iterable[Any]) -> Iterator[None]:
        """A block that a save or a failure treats as not begun, since a resumed run repeats it."""
        with self.lock:
            self._validation = before = Rewind(self._step, _position(loader))
        try:
            yield
        except BaseException:
            before.undo()
            raise
        with self.lock:
            self._validation = None

    @contextmanager
    def rest_of_pass(self, loader: Iterable[Any]) -> Iterator[Feed]:
        """The batches of the current pass that have not been trained on.

        A DataLoader is left at the end of the block, so that its threads do not read the data
        during a validation. Any other loader stays open, since it cannot be put back.
        """
        if not isinstance(loader, DataLoader):
            self._open_feed = self._open_feed or self._new_feed(loader)
            yield self._open_feed
            return
        state = loader.state_dict()
        if self._open_pass is None:
            self._open_pass = state["epochs_begun"]
        else:
            loader.load_state_dict(state | self._place_in_pass())
        with closing((feed := self._new_feed(loader)).batches):
            yield feed

    def finish_pass(self) -> None:
        """Count the current pass as done."""
        with self.lock:
            self.journal.finish_pass()
            self._forget_pass()

    def _new_feed(self, loader: Iterable[Any]) -> Feed:
        set_epoch(loader, self.journal.spent + self.journal.passes)
        done = self._skipped.take(loader, self.journal.batches)
        return new_feed(loader, done, self._step.strategy)

    def _place_in_pass(self) -> LoaderState:
        """By our own count, since a batch that was handed out may never have been trained on."""
        if self._open_pass is None:
            return {}
        return {"epoch": self._open_pass, "batch": self.journal.batches}

    def _forget_pass(self) -> None:
        feed, self._open_feed, self._open_pass = self._open_feed, None, None
        if feed:
            feed.batches.close()

    def _abandon_pass(self) -> None:
        self.journal.abandon_row(self._step.count)
        self.journal.abandon_pass()
        self._forget_pass()

    def _may_go_on(self, call: FitArguments) -> bool:
        """Whether `call` asks for steps on the loader of the latest, which made all of its own."""
        is_same = call.steps is not None and call.loader is self._stepped_over
        return is_same and self.journal.mark == self._asked and bool(self.journal.batches)

    def _start_afresh(self, call: FitArguments) -> None:
        if not self._may_go_on(call) or self._rejoin_pass(call.loader):
            self._abandon_pass()
        self.journal.spent, self.journal.stepped = self._asked

    def _rejoin_pass(self, loader: Iterable[Any]) -> str | None:
        """Go on where the latest call left `loader`, even if it was read since; or say why not."""
        if not isinstance(loader, DataLoader):
            return None
        begun = {"epochs_begun": loader.state_dict()["epochs_begun"]}
        return self._take_up(
            loader, (state := self.journal.calls[-1]["loaders"][0]) and state | begun
        )

    def _take_up(self, loader: Iterable[Any], state: LoaderState | None) -> str | None:
        """Make the pass that `state` is in the current one, or say why it does not fit `loader`."""
        fault = _restore_position(loader, state)
        if state and isinstance(loader, DataLoader) and not fault:
            self._open_pass = state["epoch"] if state["epoch"] < state["epochs_begun"] else None
            loader.load_state_dict(between_epochs(state))  # Until we read it, others may.
        return fault

    def _before_validation(self) -> AbstractContextManager[None]:
        return self._validation.undone() if self._validation else nullcontext()

    def _note(self, call: FitArguments) -> None:
        validation = self._validation.position if self._validation else _position(call.validation)
        training = validation if call.loader is call.validation else _position(call.loader)
        self.journal.note(
            [training and training | self._place_in_pass(), validation], call.callbacks
        )

    def _is_ahead(self, path: FilePath) -> bool:
        if path in self._written:
            return False
        question = f"whether {path} exists; it must be in a folder that they share"
        if not self._step.strategy.agree(os.path.exists(path), question):
            return False
        check_keeps_average(path, self._step)
        is_new = self._step.count == 0 and self._asked == Mark() and self._state is State.IDLE
        if not (is_ahead := steps_in(path) > self._step.count or is_new):
            check_replaceable(path, self._step)
        return is_ahead

    def _replay(self, trainer: "Trainer", path: FilePath, span: Span) -> None:
        script = script_settings(self._step, after_a_replay=self._state is State.REPLAYING)
        trainer.load(path)  # Not our own `load`, since a subclass may read more.
        self._state, self._source, self._asked = State.REPLAYING, path, span.start
        journal, now = self.journal, run_settings(self._step)
        is_other_kind = journal.has_begun(span.start) and journal.in_steps != span.in_steps
        if is_other_kind and not journal.has_finished(span):
            ours, theirs = ("steps", "epochs") if span.in_steps else ("epochs", "steps")
            raise ValueError(
                f"{path} goes on by {theirs} where this script asks for more {ours}, so it is not "
                "known what is left to do. Call trainer.load(path), and then fit what is left."
            )
        if trainer.is_main:
            warn_of_replaced(path, script, journal.settings_at(span.start, now), now)

    def _restore(self, trainer: "Trainer", call: FitArguments, span: Span) -> None:
        """Put the loaders and callbacks of `call` where the loaded file left them."""
        journal = self.journal
        recorded = [entry for entry in journal.calls if start_of(entry) < span.stop]
        if not recorded:
            return
        training, validation = recorded[-1]["loaders"]
        _restore_position(call.validation, validation)
        if recorded[-1] is not journal.calls[-1]:
            _restore_position(call.loader, training and between_epochs(training))
            return
        fault = self._take_up(call.loader, training)
        if not journal.has_finished(span):
            if journal.in_steps and not span.in_steps:
                self._abandon_pass()
            elif fault and journal.batches:
                self._give_up_epoch(fault)
        journal.restore_callbacks(call.callbacks)
        if self._state is State.REPLAYING:
            for callback in call.callbacks:
                callback.on_resume(trainer)

    def _give_up_epoch(self, fault: str) -> None:
        if self._state is State.REPLAYING:
            raise ValueError(f"{self._source} stops mid-epoch. {fault}")
        warnings.warn(f"{fault} Starting a new epoch instead.", stacklevel=6)
        self._abandon_pass()


def _position(loader: object) -> LoaderState | None:
    return between_epochs(loader.state_dict()) if isinstance(loader, DataLoader) else None


def _restore_position(loader: object, state: LoaderState | None) -> str | None:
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

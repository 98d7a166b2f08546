"""The loop of `Trainer.fit`: rows of the history, steps, and what happens between them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from numbers import Real
from typing import TYPE_CHECKING, Any

from fluxlet.core import atomic, signals
from fluxlet.train.batch_arguments import Arguments, batch_size
from fluxlet.train.callbacks import Callback
from fluxlet.train.claim import claimed
from fluxlet.train.feeds import Feed, copied_ahead
from fluxlet.train.fit_arguments import FitArguments
from fluxlet.train.journal import Mark, Span
from fluxlet.train.means import Outcome, numbers
from fluxlet.train.plan import Plan
from fluxlet.train.progress import ProgressBar
from fluxlet.train.quiet_steps import QuietSteps
from fluxlet.train.resume import Resumer
from fluxlet.train.step import Step
from fluxlet.train.termination import Termination

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer

Listener = Callable[["Trainer", dict[str, float]], None]


class Fit:
    """One call of `fit`. It saves and evaluates through `trainer`, which a user may subclass.

    Signals' handlers run only while it waits for a batch or validates. At those times the weights,
    the journal and the callbacks agree, so a handler may save, raise or exit.
    """

    plan: Plan
    """Of the row under way."""

    def __init__(
        self,
        trainer: "Trainer",
        step: Step,
        resumer: Resumer,
        quiet: QuietSteps,
        call: FitArguments,
    ) -> None:
        self.trainer, self.step, self.resumer, self.call = trainer, step, resumer, call
        self.quiet, self.stopped, self.termination = quiet, False, Termination(step.strategy)
        self.span = Span(Mark(), Mark())
        self.ran_out = False  # Whether the pass has ended, but is yet to be counted.
        # Metrics on the host cost a wait for the step, so only those who ask get them.
        self.listeners = [c for c in call.callbacks if _listens_to_steps(c)]

    def run(self) -> None:
        """Take up the checkpoint if there is one, and do the work that is left."""
        for loader in (self.call.validation, self.call.loader):
            self.step.strategy.align(loader)
        sigterm = self.termination.handled() if self.call.checkpoint else nullcontext()
        with sigterm, signals.held, ExitStack() as stack:
            if self.call.checkpoint:
                stack.enter_context(claimed(self.call.checkpoint, self.step.strategy))
            self.span = span = self.resumer.catch_up(self.trainer, self.call)
            first = self._good_steps_at_start()
            if not self._is_over():
                self._begin(stack)
            while not self._is_over():
                self._row()
                self.termination.poll()
                self._save()
            if span.start < span.stop and self.resumer.journal.has_finished(span):
                for callback in self.call.callbacks:
                    callback._on_last_epoch(self.trainer)
        if first is not None and span.start < span.stop and not self.stopped:
            self._warn_if_no_update(self._good_steps() - first)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"termination": None}  # A callback may copy the Trainer.

    def _begin(self, stack: ExitStack) -> None:
        """Start training, and leave all that must follow it to `stack`."""

        def wind_up() -> None:
            with stack:
                self._save()

        for callback in reversed(list(self.call.callbacks)):
            stack.callback(callback.on_end, self.trainer)
        stack.enter_context(self.resumer.training(self.call, self.span))
        if self.call.checkpoint:
            stack.enter_context(self.termination.armed(wind_up))

    def _good_steps(self) -> int:
        """A skipped step, as when f16 overflows, takes no place in an accumulation."""
        counts = self.step.guard.counts()
        return counts.steps - counts.skipped

    def _good_steps_at_start(self) -> int | None:
        """None if a whole epoch of this call was made before it was resumed."""
        journal, start = self.resumer.journal, self.span.start
        made = journal.stepped - start.steps if self.span.in_steps else journal.batches
        return self._good_steps() - made if journal.spent == start.epochs else None

    def _warn_if_no_update(self, steps: int) -> None:
        if self.step.pipeline.accumulations and self.step.pipeline.progress().held >= steps > 0:
            warnings.warn(
                f"fit made no update: its {steps} steps did not fill AccumGrad's window. Call "
                "trainer.optimizer.flush() to apply them. To silence this, train on more batches "
                "or lower AccumGrad's n.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _is_over(self) -> bool:
        return self.stopped or self.resumer.journal.has_finished(self.span)

    def _row(self) -> None:
        """Make the rest of a row of the history, unless it is stopped part-way."""
        self.plan = Plan(self.call, self.span, self.resumer.journal)
        title, before = self.plan.title(self.step.count), self.step.guard.counts()
        metrics = self._measured_steps(title)
        if skipped := self.step.check().faults - before.faults:
            message = (
                f"{title}: skipped {skipped} steps whose loss, gradient or Buffers were not finite"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        if metrics is not None:
            with self.resumer.lock:
                self.resumer.journal.finish_row(metrics, self.step.count)
                self._count_pass()
            self._tell([c.on_epoch for c in self.call.callbacks], self.resumer.journal.rows[-1])

    def _count_pass(self) -> None:
        if self.ran_out:
            self.ran_out = False
            self.resumer.finish_pass()

    def _tell(self, methods: Sequence[Listener], metrics: dict[str, float]) -> None:
        """Call each of `methods`, and put the numbers that it sets into `metrics` for the next."""
        with signals.finishing:
            for method in methods:
                method(self.trainer, own := dict(metrics))
                if own.keys() != metrics.keys() or any(own[k] is not metrics[k] for k in own):
                    metrics |= _numbers_in(own)

    def _measured_steps(self, title: str) -> dict[str, float] | None:
        """Train on the rest of a row, and validate. No metrics if it was stopped, or is empty."""
        journal, show = self.resumer.journal, self.call.progress and self.trainer.is_main
        bar = ProgressBar(title, self.plan.row_length(), journal.unreported, journal.means, show)
        metrics = None
        try:
            if self._steps_of_row(bar):
                with self.resumer.lock:
                    bar.measure()
                    self.step.weighting.warn(journal.means.by_rows())
                    trained = journal.means.result()
                metrics = numbers(trained | self._validate())
        finally:
            bar.close(metrics)
        return metrics

    def _steps_of_row(self, bar: ProgressBar) -> bool:
        """Train until the row is due, over as many passes as that takes; False if there is none."""
        journal, limit = self.resumer.journal, self.plan.limit
        while journal.unreported < limit:
            if not self._steps_of_pass(bar, limit):
                return False
            if journal.unreported and (journal.unreported >= limit or self.plan.pass_ends_row()):
                break
            self._count_pass()
            if self._is_over():
                return False
        return True

    def _steps_of_pass(self, bar: ProgressBar, limit: int) -> bool:
        """Train until the pass ends, or the row has `limit` steps; False if stopped before."""
        journal, loader = self.resumer.journal, self.call.loader
        last = self.plan.total if self.plan.pass_ends_row() else None
        with self.resumer.rest_of_pass(loader) as feed:
            params, most = self.step.pipeline.params, limit - journal.unreported
            batches = copied_ahead(feed.batches, loader, params, most)
            loops = feed.looks_ahead and batches is feed.batches
            while journal.unreported < limit and (fetched := _next(batches)) is not None:
                size, batch = fetched
                with self.resumer.lock:
                    outcome = self._step(batch)
                    journal.means.add(outcome, size)
                    bar.advance(size)
                ends_row = journal.batches == last or journal.unreported == limit
                if not self._between_steps(outcome, ends_row):
                    return False
                if loops and self.quiet.may_follow(self.step.count):
                    self._quiet_steps(feed, batch, bar, limit)
        if not journal.batches:
            raise self.plan.empty_pass_error()
        self.ran_out = journal.unreported < limit or self.plan.has_read_all()
        return True

    def _step(self, batch: Arguments) -> Outcome:
        before = self.step.count
        try:
            return Outcome(*self.step.run(batch))
        finally:
            # A step that raised, as for a second Ctrl-C, may still have been made.
            self.resumer.journal.advance(self.step.count - before)

    def _between_steps(self, outcome: Outcome, ends_row: bool) -> bool:
        """All that needs the weights and the journal to agree; False to leave the row here."""
        if self.listeners:
            count = self.step.count
            if due := [c.on_step for c in self.listeners if count % c._steps_apart() == 0]:
                self._tell(due, outcome.as_floats())
        self.termination.after_step()
        if self.stopped and not ends_row:
            return False
        if self.call.checkpoint_every and self.step.count % self.call.checkpoint_every == 0:
            self._save()
        return True

    def _quiet_steps(self, feed: Feed, like: Arguments, bar: ProgressBar, limit: int) -> None:
        """Train in one dispatch on the next batches of the form of `like`, if that can be done."""
        with signals.window:  # A handler that has waited may stop the run, or change the model.
            journal = self.resumer.journal
        left = self.plan.steps_left() or 0
        most = min(self._unwatched_steps(left), limit - journal.unreported)
        if not (group := self.quiet.find(self.step, feed, like, most, left)):
            return
        with self.resumer.lock, atomic():
            if outcomes := group.run(self.step):
                feed.skip(group.steps)
                journal.advance(group.steps)
                journal.means.add_stacked(outcomes, size := batch_size(like))
                bar.advance(size, group.steps)

    def _unwatched_steps(self, left: int) -> int:
        """How many of the steps that are `left` pass before one that `_between_steps` acts on."""
        periods = [self.call.checkpoint_every, *(c._steps_apart() for c in self.listeners)]
        waits = (period - 1 - self.step.count % period for period in periods if period)
        return 0 if self.stopped else min(waits, default=left)

    def _validate(self) -> dict[str, Any]:
        if (validation := self.call.validation) is None:
            return {}
        with self.resumer.validating(validation), signals.window:
            metrics = self.trainer.evaluate(validation)
        return {f"val_{name}": value for name, value in metrics.items()}

    def _save(self) -> None:
        if self.call.checkpoint is not None:
            self.trainer.save(self.call.checkpoint)


def _next(batches: Iterator[tuple[int, Arguments]]) -> tuple[int, Arguments] | None:
    with signals.window:
        return next(batches, None)


def _numbers_in(metrics: dict[Any, Any]) -> dict[str, float]:
    kept = {}
    for name, value in metrics.items():
        is_scalar = isinstance(value, Real) or getattr(value, "shape", None) == ()
        if is_scalar and isinstance(name, str):
            kept[name] = float(value)
        else:
            warnings.warn(
                f"A callback set {name!r} to a {type(value).__name__}, which is dropped. "
                "Give metrics only numbers, under names, and keep anything else on the callback.",
                stacklevel=1,
            )
    return kept


def _listens_to_steps(callback: Callback) -> bool:
    return getattr(callback.on_step, "__func__", None) is not Callback.on_step

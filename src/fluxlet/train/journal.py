"""How far a Trainer's calls to `fit` have got, which a checkpoint keeps.

The epochs of all the calls that ask for epochs are numbered straight on, and so are the steps of
all that ask for steps. A *pass* is one reading of a loader, and a *row* the steps between two
validations. They are the same unless `steps` or `validate_every` is given.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fluxlet.data.loader import LoaderState
from fluxlet.optim.engine.checkpoint import Settings
from fluxlet.train.callbacks import Callback
from fluxlet.train.checkpoint import Record
from fluxlet.train.history import History
from fluxlet.train.means import Means, numbers


class Mark(NamedTuple):
    """A place in a script: the epochs and the steps that its calls so far have asked for."""

    epochs: int = 0
    steps: int = 0


class Span(NamedTuple):
    """The work of one call."""

    start: Mark
    stop: Mark

    @property
    def in_steps(self) -> bool:
        return self.stop.steps > self.start.steps


@dataclass
class Journal:
    """The record of all of a Trainer's calls to `fit`."""

    rows: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each row so far."""
    spent: int = 0
    """The epochs finished, and those that an earlier call gave up by stopping."""
    batches: int = 0
    """The batches trained of the pass under way."""
    means: Means = field(default_factory=lambda: Means(finite_only=True))
    """The metrics of the row under way."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """For each call: where it began, its `settings`, the batches `trained`, its `loaders`, and
    whether it `ended_a_pass`."""
    callback_states: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """The class name and state of each of the latest call's callbacks."""
    bests: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each file of a `SaveBest`, the metric of the weights in it."""
    unreported: int = 0
    """The steps in `means`."""
    stepped: int = 0
    """As `spent`, for the steps of the calls that ask for steps."""
    passes: int = 0
    """The passes that those calls have finished or given up."""
    row_ends: list[int] = field(default_factory=list)
    """The Trainer's count of steps at each of `rows`, but for those that the first release made."""

    @classmethod
    def from_record(cls, record: Record) -> "Journal":
        """The journal that gave `record`."""
        rows, spent, batches = record["history"], record["spent"], record["batches"]
        added = {"unreported": batches} | {name: record[name] for name in _ADDED if name in record}
        means = Means.from_record(record)
        return cls(rows, spent, batches, means, record["calls"], record["callbacks"], **added)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Journal(unreported=state["batches"])) | state)

    def record(self) -> Record:
        """What a checkpoint keeps."""
        return {
            "history": self.rows,
            "spent": self.spent,
            "batches": self.batches,
            **self.means.record(),
            "calls": self.calls,
            "callbacks": self.callback_states,
            **{name: getattr(self, name) for name in _ADDED},
        }

    def history(self, unfinished_at: int | None) -> History:
        """The rows so far, with one that was stopped part-way if its count of steps is given."""
        rows, ends = self.rows, self.row_ends
        if unfinished_at is not None and self.unreported:
            rows, ends = [*rows, numbers(self.means.result())], [*ends, unfinished_at]
        by_steps = any(call.get("in_steps") or call.get("validate_every") for call in self.calls)
        return History(rows, steps=ends if by_steps and len(ends) == len(rows) else None)

    @property
    def mark(self) -> Mark:
        """The work that is done or given up."""
        return Mark(self.spent, self.stepped)

    @property
    def in_steps(self) -> bool:
        """Whether the latest call asked for steps."""
        return bool(self.calls) and self.calls[-1].get("in_steps", False)

    def has_begun(self, mark: Mark) -> bool:
        """Whether a call has begun at `mark`, or later."""
        return bool(self.calls) and start_of(self.calls[-1]) >= mark

    def is_past(self, mark: Mark) -> bool:
        """Whether any work, or the start of a call, is recorded beyond `mark`."""
        in_next_epoch = self.spent == mark.epochs and self.batches > 0 and not self.in_steps
        is_ahead = self.spent > mark.epochs or self.stepped > mark.steps
        return is_ahead or in_next_epoch or self.has_begun(mark)

    def has_finished(self, span: Span) -> bool:
        """Whether all of `span` is done, its last row included."""
        if not span.in_steps:
            return self.spent >= span.stop.epochs
        is_reported = not self.unreported or self.has_begun(span.stop)
        return self.stepped + is_reported > span.stop.steps

    def trained_in(self, span: Span) -> int:
        """The batches of `span` that have been trained on, in however many runs."""
        return sum(call.get("trained", 0) for call in self._calls_in(span))

    def ended_a_pass_in(self, span: Span) -> bool:
        """Whether the loader of `span` has been read to its end."""
        return any(call.get("ended_a_pass") for call in self._calls_in(span))

    def _calls_in(self, span: Span) -> list[dict[str, Any]]:
        return [call for call in self.calls if span.start <= start_of(call) < span.stop]

    def begin_call(self, span: Span, validate_every: int | None, settings: Settings) -> None:
        first = {"first": span.start.epochs, "first_step": span.start.steps}
        kind = {"in_steps": span.in_steps, "validate_every": validate_every}
        self.calls.append({**first, **kind, "settings": settings, "trained": 0})

    def advance(self, steps: int) -> None:
        """Count steps of the latest call."""
        self.batches += steps
        self.unreported += steps
        self.calls[-1]["trained"] += steps
        if self.in_steps:
            self.stepped += steps

    def finish_row(self, metrics: Mapping[str, float], count: int) -> None:
        """Close the current row, at the Trainer's step `count`."""
        self.rows.append(dict(metrics))
        self.row_ends.append(count)
        self.unreported, self.means = 0, Means(finite_only=True)

    def abandon_row(self, count: int) -> None:
        """Keep the metrics of an unfinished row, and make the next one start afresh."""
        if self.unreported:
            self.finish_row(numbers(self.means.result()), count)

    def finish_pass(self) -> None:
        self.calls[-1]["ended_a_pass"] = True
        self.spent += not self.in_steps
        self.abandon_pass()

    def abandon_pass(self) -> None:
        self.passes += self.in_steps and self.batches > 0
        self.batches = 0

    def note(self, loaders: list[LoaderState | None], callbacks: Iterable[Callback]) -> None:
        """Take down where the latest call's training and validation loaders and callbacks are."""
        self.calls[-1]["loaders"] = loaders
        self.callback_states = [(type(c).__name__, c.state_dict()) for c in callbacks]

    def settings_at(self, mark: Mark, now: Settings) -> Settings | None:
        """Those with which the call that began at `mark` was first made, if they can be known."""
        recorded = next((c.get("settings") for c in self.calls if start_of(c) == mark), None)
        may_have_changed = len(self.calls) > 1 or self.callback_states
        return recorded or (None if may_have_changed else now)

    def restore_callbacks(self, callbacks: Iterable[Callback]) -> None:
        """Give each of `callbacks` the state of the next unclaimed one of its class."""
        unclaimed = list(self.callback_states)
        for callback in callbacks:
            names = [name for name, _ in unclaimed]
            if type(callback).__name__ in names:
                callback.load_state_dict(unclaimed.pop(names.index(type(callback).__name__))[1])


def start_of(call: Mapping[str, Any]) -> Mark:
    """Where one of a journal's `calls` began."""
    return Mark(call["first"], call.get("first_step", 0))


_ADDED = ("bests", "unreported", "stepped", "passes", "row_ends")
"""The fields that the first release's files and pickles lack."""

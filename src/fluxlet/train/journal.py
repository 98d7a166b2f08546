"""How far `fit` has got: what lets a script that is run again skip the work already done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fluxlet.data import DataLoader
from fluxlet.train.callbacks import Callback
from fluxlet.train.history import History
from fluxlet.train.progress import Means

LoaderState = dict[str, int]


@dataclass
class Journal:
    """The record of all of a Trainer's calls to `fit`, whose epochs are numbered straight on."""

    rows: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each epoch so far."""
    spent: int = 0
    """The epochs finished, and those that an earlier call gave up by stopping."""
    batches: int = 0
    """The batches trained of the next epoch."""
    means: Means = field(default_factory=lambda: Means(finite_only=True))
    """Their metrics."""
    calls: list[dict[str, Any]] = field(default_factory=list)
    """For each call, its `first` epoch and where its training and validation `loaders` are."""
    callback_states: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    """The class name and state of each of the latest call's callbacks."""

    def history(self, with_unfinished: bool) -> History:
        """The epochs so far; `with_unfinished` includes one that was stopped part-way."""
        unfinished = [self.means.result()] if with_unfinished and self.batches else []
        return History([*self.rows, *unfinished])

    def is_past(self, epoch: int) -> bool:
        """Whether any work is recorded beyond the first `epoch` epochs."""
        return (self.spent, self.batches) > (epoch, 0)

    def finish_epoch(self, metrics: Mapping[str, float]) -> None:
        """Close the current epoch, with `metrics` as its row."""
        self.rows.append(dict(metrics))
        self.spent, self.batches, self.means = self.spent + 1, 0, Means(finite_only=True)

    def abandon_epoch(self) -> None:
        """Keep the metrics of an unfinished epoch, and make the next one start afresh."""
        if self.batches:
            self.finish_epoch(self.means.result())
            self.spent -= 1

    def note(self, loaders: Sequence[Any], epoch: int, callbacks: Sequence[Callback]) -> None:
        """Take down where the latest call's callbacks and its two loaders are.

        `epoch` is the training loader's number for the pass under way.
        """
        states = [it.state_dict() if isinstance(it, DataLoader) else None for it in loaders]
        training, validation = (state and between_epochs(state) for state in states)
        if training and self.batches:
            # Our own count, since a batch that was handed out may never have been trained on.
            training |= {"epoch": epoch, "batch": self.batches}
        self.calls[-1]["loaders"] = [training, validation]
        self.callback_states = [(type(c).__name__, c.state_dict()) for c in callbacks]

    def restore_callbacks(self, callbacks: Sequence[Callback]) -> None:
        """Give each of `callbacks` the state of the next unclaimed one of its class."""
        unclaimed = list(self.callback_states)
        for callback in callbacks:
            names = [name for name, _ in unclaimed]
            if type(callback).__name__ in names:
                callback.load_state_dict(unclaimed.pop(names.index(type(callback).__name__))[1])


def between_epochs(state: LoaderState) -> LoaderState:
    """A loader's `state`, changed so that its next pass is a new epoch."""
    return state | {"epoch": state["epochs_begun"], "batch": 0}

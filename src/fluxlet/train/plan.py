"""Where the rows of the history end, in one call of `fit`."""

import sys
from collections.abc import Sized

from fluxlet.data import DataLoader
from fluxlet.train.fit_arguments import FitArguments
from fluxlet.train.journal import Journal, Span


class Plan:
    """What is left of `span`, as `journal` moves on. Make one for each row."""

    def __init__(self, call: FitArguments, span: Span, journal: Journal) -> None:
        self._call, self._span, self._journal = call, span, journal
        self.total = _length(call.loader)
        """The batches in a pass, if that is known."""
        left = span.stop.steps - journal.stepped if span.in_steps else sys.maxsize // 2
        self.limit = min(journal.unreported + left, call.validate_every or sys.maxsize)
        """The steps at which the row ends, unless the end of a pass ends it sooner."""

    def steps_left(self) -> int | None:
        """In the whole call, if that is known."""
        journal, stop = self._journal, self._span.stop
        if self._span.in_steps:
            return stop.steps - journal.stepped
        return self.total and (stop.epochs - journal.spent) * self.total - journal.batches

    def row_length(self) -> int | None:
        """The steps that the row is expected to have."""
        journal, lengths = self._journal, [self._call.validate_every]
        if (left := self.steps_left()) is not None:
            lengths.append(journal.unreported + left)
        if self.total and not self._call.validate_every:
            lengths.append(journal.unreported + self.total - journal.batches)
        return min(filter(None, lengths), default=None)

    def pass_ends_row(self) -> bool:
        """Whether the row ends with the current pass."""
        is_last = not self._span.in_steps and self._journal.spent + 1 == self._span.stop.epochs
        return is_last or not self._call.validate_every

    def has_read_all(self) -> bool:
        """Whether the pass is known to be over. Most lengths may be estimates, as a stream's is."""
        loader = self._call.loader
        return self._journal.batches == self.total and (
            type(loader) in (list, tuple)
            or (isinstance(loader, DataLoader) and "num_observations" in loader.state_dict())
        )

    def title(self, count: int) -> str:
        """Of the row, for a Trainer that has made `count` steps."""
        journal, start, call = self._journal, self._span.start, self._call
        if self._span.in_steps:
            done = journal.stepped - start.steps - journal.unreported
            return f"steps {max(done, 0) + 1}-{done + (self.row_length() or 0)}/{call.steps}"
        epoch = f"epoch {journal.spent - start.epochs + 1}/{call.epochs}"
        first = count - journal.unreported + 1
        return f"{epoch}, from step {first}" if call.validate_every else epoch

    def empty_pass_error(self) -> ValueError:
        if made := self._span.in_steps and self._journal.stepped - self._span.start.steps:
            return ValueError(
                f"the loader ran out after {made} of {self._call.steps} steps, and gave no batches "
                "when it was read again; ask for fewer, or pass a loader that starts again"
            )
        return ValueError("the loader gave no batches")


def _length(loader: object) -> int | None:
    try:
        return len(loader) if isinstance(loader, Sized) else None
    except TypeError:  # A loader over a stream that has no length.
        return None

"""Taking back what an unfinished validation has changed."""

from collections.abc import Iterator
from contextlib import contextmanager

from fluxlet.core import Buffer, Names, assign
from fluxlet.data.loader import LoaderState
from fluxlet.train.step import Step


class Rewind:
    """The Buffers and random state of `step` as they are now, with a loader's `position`."""

    def __init__(self, step: Step, position: LoaderState | None) -> None:
        handles = [*Names(step.model).handles.values(), step.stream]
        self._values = {handle: handle.value for handle in handles if isinstance(handle, Buffer)}
        self.position = position

    def undo(self) -> None:
        """Give the Buffers their old values."""
        assign(self._values)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """A block in which the Buffers have their old values."""
        present = {buffer: buffer.value for buffer in self._values}
        try:
            self.undo()
            yield
        finally:
            assign(present)

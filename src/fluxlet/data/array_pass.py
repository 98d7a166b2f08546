"""An epoch over arrays in memory. It runs no code of the user's, so it may be read ahead unseen."""

import numpy as np

from fluxlet.data.collate import Batch, map_fields, ready_for_jax
from fluxlet.data.position import Position
from fluxlet.data.sources import Source


class ArrayPass:
    """The batches of `size` observations of `source` in `order`, from where `position` is."""

    def __init__(self, source: Source, order: np.ndarray, size: int, position: Position) -> None:
        self._source, self._order, self._size, self._position = source, order, size, position
        self._epoch, self._number = position.epoch, position.batch

    def __iter__(self) -> "ArrayPass":
        return self

    def __next__(self) -> Batch:
        indices = self._order[self._number * self._size : (self._number + 1) * self._size]
        if not len(indices):
            self._position.finish()
            raise StopIteration
        try:
            batch = ready_for_jax(self._source.batch(indices))
        except Exception as error:
            note_batch(error, self._number, indices)
            raise
        self.skip(1)
        return batch

    @property
    def whole_batches(self) -> int:
        """How many are left, without a smaller last one."""
        return max(len(self._order) // self._size - self._number, 0)

    def peek(self, count: int, room: int) -> Batch:
        """The next `count` whole batches along a new first axis, repeated until it has `room`."""
        indices = self._order[self._number * self._size :][: count * self._size]
        joined = self._source.batch(np.resize(indices, room * self._size))
        return _folded(ready_for_jax(joined), room, self._size)

    def skip(self, count: int) -> None:
        """Count batches as handed out."""
        self._number += count
        self._position.epoch, self._position.batch = self._epoch, self._number


def note_batch(error: Exception, number: int, indices: np.ndarray) -> None:
    """Say in `error` which batch was being read."""
    shown = np.array2string(indices, threshold=16, separator=", ")
    error.add_note(f"DataLoader was reading batch {number}: observations {shown}.")


def _folded(joined: Batch, room: int, size: int) -> Batch:
    if hasattr(joined, "__array__"):
        return np.asarray(joined).reshape(room, size, *joined.shape[1:])
    return map_fields(lambda column: _folded(column, room, size), joined)

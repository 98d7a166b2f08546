"""Making one batch, or one process's part of it, in any thread."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from fluxlet.data.array_pass import note_batch
from fluxlet.data.collate import Batch, Collate, ready_for_jax, take_rows
from fluxlet.data.padding import Padding
from fluxlet.data.randomness import with_batch_rng
from fluxlet.data.sources import Source

Select = Callable[[int], slice | np.ndarray]
"""From the size of a batch to the rows of it that are wanted."""

Part = tuple[int, Batch]
"""The size of a whole batch, and the wanted rows."""


@dataclass(frozen=True)
class Assembly:
    """What is done to the observations of each batch of a pass."""

    select: Select
    collate: Collate | None
    moves: tuple[Callable[[Batch], Batch], ...]
    x64: bool = field(default_factory=lambda: jax.enable_x64.value)  # Each thread has its own.

    def part(self, source: Source, whole: np.ndarray | None, key: tuple[int, int, int]) -> Part:
        """The batch of the observations `whole`, or of all. `key` is its epoch, number and seed."""
        epoch, number, seed = key
        whole = np.arange(len(source)) if whole is None else whole
        rows = self.select(len(whole))
        # A part must be padded to the length of the whole, so all of that is read.
        indices, kept = (whole, rows) if isinstance(self.collate, Padding) else (whole[rows], None)
        # The first index tells apart the parts that different processes read.
        entropy = (epoch, number, int(indices[0]), seed)
        try:
            with jax.enable_x64(self.x64):
                return len(whole), with_batch_rng(entropy, self._batch, source, indices, kept)
        except Exception as error:
            note_batch(error, number, indices)
            raise

    def moved(self, batch: Batch) -> Batch:
        for move in self.moves:
            with jax.enable_x64(self.x64):
                batch = move(batch)
        return batch

    def _batch(self, source: Source, indices: np.ndarray, kept: slice | np.ndarray | None) -> Batch:
        collate = self.collate
        batch = collate(source.observations(indices)) if collate else source.batch(indices)
        return self.moved(ready_for_jax(batch if kept is None else take_rows(batch, kept)))

"""The rest of an epoch's batches, and reading some of them early where that has no effect.

A loader that runs the user's code may read or change the model, so it is never asked early.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fluxlet.core import Param, atomic, peek
from fluxlet.core.arrays import from_host, is_numeric, is_wide, placement
from fluxlet.core.compiler.cache_key import skimmed
from fluxlet.data.array_pass import ArrayPass
from fluxlet.data.collate import ready_for_jax
from fluxlet.data.loader import DataLoader, array_pass, reads_only_arrays
from fluxlet.train.batch_arguments import Arguments, as_arguments, map_arrays
from fluxlet.train.parallel.single_device import Batches, Strategy
from fluxlet.train.running_ahead import is_remote, one_ahead

Stacks = list[np.ndarray]
"""The arrays of some batches, each along a new first axis."""


class Feed:
    """The batches of `loader` after the first `done`. This base shows none in advance."""

    looks_ahead = False
    """Whether `peek` may find anything."""

    is_regular = False
    """Whether all batches but an epoch's last are known to be alike."""

    def __init__(self, loader: Iterable[Any], done: int, strategy: Strategy) -> None:
        self.batches = strategy.batches(loader, done)

    def peek(self, like: Arguments, most: int, room: int) -> tuple[int, Stacks]:
        """How many of the next `most` batches are of the form of `like`, and those, in `room` rows.

        A batch that cannot be read is left for its own turn, to raise its error then.
        """
        return 0, []

    def skip(self, count: int) -> None:
        """Pass over batches from `peek`."""


def new_feed(loader: Iterable[Any], done: int, strategy: Strategy) -> Feed:
    """The feed that shows the most of `loader`."""
    if type(strategy) is Strategy:
        if type(loader) is list or type(loader) is tuple:
            return _ListFeed(loader, done, strategy)
        if type(loader) is DataLoader and reads_only_arrays(loader):
            return _ArrayFeed(loader, strategy)
    return Feed(loader, done, strategy)


def copied_ahead(
    batches: Batches, loader: object, params: Sequence[Param], most: int | None = None
) -> Iterator[tuple[int, Arguments]]:
    """`batches`, each on its way to `params` before the step on the one before it is started.

    A copy that came later would queue behind that step. No more than `most` are read early.
    """
    if not is_remote(params[0]) or not _may_be_read_early(loader):
        return batches
    chosen = islice(batches, most)
    if len(params[0].sharding.device_set) > 1:  # The strategy has copied each as it was read.
        return one_ahead(chosen)
    with atomic():
        target, wide = placement(peek(params[0])), any(map(is_wide, params))

    def copy(array: Any) -> Any:
        if not (isinstance(array, np.ndarray) and is_numeric(array)):
            return array
        return from_host(array, array.dtype if wide and is_wide(array) else None, target)

    return one_ahead((size, map_arrays(copy, batch)) for size, batch in chosen)


def _may_be_read_early(loader: object) -> bool:
    """Whether it runs none of the user's code, or already runs it ahead of the steps."""
    if isinstance(loader, DataLoader):
        return bool(loader.prefetch or loader.workers) or reads_only_arrays(loader)
    return type(loader) in (list, tuple) or bool(getattr(loader, "num_workers", 0))


class _ArrayFeed(Feed):
    looks_ahead = is_regular = True
    _pass: ArrayPass

    def __init__(self, loader: DataLoader, strategy: Strategy) -> None:
        self.batches = self._read(loader, strategy)

    def peek(self, like: Arguments, most: int, room: int) -> tuple[int, Stacks]:
        if not (count := min(most, self._pass.whole_batches)):
            return 0, []
        try:
            return count, skimmed(as_arguments(self._pass.peek(count, room)))[1]
        except ValueError:
            return 0, []

    def skip(self, count: int) -> None:
        self._pass.skip(count)

    def _read(self, loader: DataLoader, strategy: Strategy) -> Batches:
        self._pass = array_pass(loader)
        for batch in self._pass:
            yield strategy.put(as_arguments(batch))


class _ListFeed(Feed):
    looks_ahead = True

    def __init__(self, loader: Sequence[Any], done: int, strategy: Strategy) -> None:
        self._list, self._next = loader, 0
        super().__init__(self._items(), done, strategy)

    def peek(self, like: Arguments, most: int, room: int) -> tuple[int, Stacks]:
        form, rows = skimmed(like)[0], []
        for batch in self._list[self._next : self._next + most]:
            try:
                key, arrays = skimmed(as_arguments(ready_for_jax(batch)))
            except Exception:
                break
            if key != form:
                break
            rows.append(arrays)
        columns = zip(*rows, *rows[:1] * (room - len(rows)), strict=True)
        return len(rows), [np.array(list(map(np.asarray, column))) for column in columns]

    def skip(self, count: int) -> None:
        self._next += count

    def _items(self) -> Iterator[Any]:
        while self._next < len(self._list):
            self._next += 1
            yield self._list[self._next - 1]

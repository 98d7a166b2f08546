"""The DataLoader: which observations make each batch, and where an epoch has got to."""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict

import numpy as np

from fluxlet._checks import checked_count
from fluxlet.data.array_pass import ArrayPass
from fluxlet.data.assembly import Assembly, Part, Select
from fluxlet.data.buckets import Buckets
from fluxlet.data.collate import Batch, Collate, Observation
from fluxlet.data.padding import Padding, pad
from fluxlet.data.position import Position
from fluxlet.data.prefetch import map_ahead
from fluxlet.data.randomness import permutation, resolve_seed
from fluxlet.data.sources import Data, Source, as_source
from fluxlet.data.stream_passes import StreamPasses
from fluxlet.data.streams import Batching, StreamDataset, as_stream
from fluxlet.placement.conversion import BatchSource

# Copying a batch smaller than this out of memory costs less than handing it between threads.
_WORTH_A_THREAD = 1 << 20

LoaderState = dict[str, int]


_Position = Position  # Pickles from the first release look for it here, by this name.


class DataLoader(BatchSource):
    """Batches of observations; each pass over it is the next epoch.

    Args:
        data: An array (memory-mapped too), a tuple or dict of arrays of one length, or anything
            with `__len__` and `__getitem__`. A list is a list of observations. Any other iterable
            of observations, or a generator function, is a stream, which is read in order.
        batch_size: Observations in a batch.
        shuffle: Visit them in a new order each epoch.
        partial: Keep a last batch that is smaller than the others.
        collate: Makes a batch from a list of observations. By default they are stacked, field
            by field; `data.pad()` also pads them.
        bucket_by: Gives the size of an observation, such as `len`. Each batch then holds
            observations of like size. Without `shuffle`, they come from the smallest up.
        buffer_size: How many observations of a stream are held, to shuffle or bucket them.
        workers: Threads that read batches at the same time, which `data` must allow. The batches
            and their order do not depend on it.
        prefetch: Batches kept ready in the background, for each worker. With 0, and no workers,
            each is read by the thread that asks for it.
        seed: Fixes the order of every epoch and `batch_rng`. By default it follows `fl.seed`.

    ```pycon
    >>> x, y = np.zeros((5, 3)), np.arange(5)
    >>> [(x.shape, y.tolist()) for x, y in data.DataLoader((x, y), batch_size=2)]
    [((2, 3), [0, 1]), ((2, 3), [2, 3]), ((1, 3), [4])]

    ```
    """

    # Pickles from the first release lack these.
    _buckets: Buckets | None = None
    _stream: StreamPasses | None = None
    buffer_size = 1000

    def __init__(
        self,
        data: Data,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        partial: bool = True,
        collate: Collate | None = None,
        bucket_by: Callable[[Observation], float] | None = None,
        buffer_size: int = 1000,
        workers: int = 0,
        prefetch: int = 2,
        seed: int | None = None,
    ) -> None:
        if collate is not None and not callable(collate):
            raise TypeError(f"collate must be a function of a list or None; got {collate!r}.")
        if collate is pad:
            raise TypeError("collate takes what pad returns: write collate=data.pad().")
        self.data = data
        self._buckets = None if bucket_by is None else Buckets(bucket_by)
        self.batch_size = checked_count(batch_size, "batch_size", least=1)
        self.shuffle, self.partial, self.collate = bool(shuffle), bool(partial), collate
        self.workers = checked_count(workers, "workers", least=0)
        self.prefetch = checked_count(prefetch, "prefetch", least=0)
        self.buffer_size = checked_count(buffer_size, "buffer_size", least=1)
        if (stream := as_stream(data)) is None:
            self._check_not_empty()
        else:
            self._stream = StreamPasses(is_iterator=isinstance(stream.origin, Iterator))
        self._position = Position(resolve_seed(seed))
        self._moves: tuple[Callable[[Batch], Batch], ...] = ()

    @property
    def num_observations(self) -> int:
        """The length of the data. A stream that does not know its own raises a `TypeError`."""
        stream = None if self._stream is None else as_stream(self.data)
        return len(as_source(self.data) if stream is None else stream)

    def __len__(self) -> int:
        whole, rest = divmod(self.num_observations, self.batch_size)
        return whole + (self.partial and rest > 0)

    def __bool__(self) -> bool:
        return self._stream is not None or len(self) > 0

    def __repr__(self) -> str:
        options = (", shuffle=True" * self.shuffle) + (", partial=False" * (not self.partial))
        held = "stream" if self._stream else f"{self.num_observations:,} observations"
        return f"DataLoader(<{held}>, batch_size={self.batch_size}{options})"

    def __iter__(self) -> Generator[Batch, None, None]:
        if reads_only_arrays(self):
            yield from array_pass(self)
            return
        with closing(self._iter_parts(lambda size: slice(None))) as parts:
            for _, batch in parts:
                yield batch

    def _iter_parts(self, select: Select) -> Generator[Part, None, None]:
        position, threads = self._position, max(self.workers, 1)
        if self._stream:
            assembly = Assembly(select, self.collate, self._moves)
            yield from self._stream.parts(
                position, self._batching, assembly, threads, self._ahead()
            )
            return
        self._check_not_empty()
        epoch, first = position.begin()
        read = self._reader(epoch, select)
        parts = map_ahead(read, range(first, len(self)), threads=threads, ahead=self._ahead())
        with closing(parts):
            for consumed, part in enumerate(parts, first + 1):
                position.epoch, position.batch = epoch, consumed
                yield part
        position.finish()

    def state_dict(self) -> dict[str, int]:
        """The seed and the batches handed out so far, as plain numbers for a checkpoint."""
        position = asdict(self._position)
        del position["resuming"]
        if self._stream:
            return position | self._layout() | self._stream.state()
        buckets = {"buckets": self._buckets.checksum(as_source(self.data))} if self._buckets else {}
        return position | self._layout() | buckets

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from the batch after the last that `state` counts."""
        own = self.state_dict()
        if "seed" in state and ("buffer_size" in state) != ("buffer_size" in own):
            raise ValueError(
                "The DataLoader cannot resume: only one of it and the saved one streams."
            )
        if missing := sorted(own.keys() - state.keys() - {"buckets"}):
            raise ValueError(f"This is not a DataLoader's state: it lacks {', '.join(missing)}.")
        changes = [
            f"{name} was {state[name]} and is now {value}"
            for name, value in self._layout().items()
            if state[name] != value
        ]
        if state.get("buckets") != own.get("buckets"):
            changes.append("bucket_by, or the sizes that it gives, have changed")
        if changes:
            raise ValueError(f"The DataLoader cannot resume, because {'; '.join(changes)}.")
        names = ("seed", "epochs_begun", "epoch", "batch")
        numbers = {name: checked_count(state[name], name, least=0) for name in names}
        if self._stream:
            self._stream.load(state)
        elif numbers["batch"] > len(self):
            raise ValueError(f"The state is at batch {state['batch']}, of only {len(self)}.")
        # In place, because the loaders that move our batches to a device share it.
        vars(self._position).update(numbers, resuming=numbers["epoch"] < numbers["epochs_begun"])

    def _with_move(self, move: Callable[[Batch], Batch]) -> "DataLoader":
        """A loader that applies `move` to each batch.

        It shares our position, so that making one for each epoch does not repeat a shuffle.
        """
        moved = copy.copy(self)
        moved._moves = (*self._moves, move)
        return moved

    def _layout(self) -> dict[str, int]:
        """What must stay the same for a position to mean the same batches."""
        extent = "buffer_size" if self._stream else "num_observations"
        layout = {
            name: getattr(self, name) for name in (extent, "batch_size", "shuffle", "partial")
        }
        return layout | {"bucketed": self._buckets is not None} if self._stream else layout

    def _check_not_empty(self) -> None:
        if self.num_observations == 0:
            raise ValueError("DataLoader needs at least one observation, but the data are empty.")
        if len(self) == 0:
            raise ValueError(
                f"DataLoader would be empty: {self.num_observations} observations do not fill a "
                f"batch of {self.batch_size}. Lower batch_size, or pass partial=True."
            )

    def _ahead(self) -> int:
        """How many batches to read before they are asked for."""
        if self.workers:
            return self.workers * max(self.prefetch, 1)
        row_bytes = None if self._stream else as_source(self.data).bytes_in_memory
        if row_bytes is None or self.collate or self._moves:
            return self.prefetch
        return 0 if self.batch_size * row_bytes < _WORTH_A_THREAD else self.prefetch

    def _order(self, source: Source, epoch: int) -> np.ndarray | None:
        """The observations in the order of `epoch`, or None if that is the data's own."""
        seed, buckets = self._position.seed, self._buckets
        if buckets is None:
            return permutation(len(source), seed, epoch) if self.shuffle else None
        if self.shuffle:
            return buckets.shuffled(source, self.batch_size, seed, epoch)
        return buckets.ascending(source, len(self) * self.batch_size)

    def _reader(self, epoch: int, select: Select) -> Callable[[int], Part]:
        """A function, safe in any thread, from a batch's number to its size and contents."""
        source, size, seed = as_source(self.data), self.batch_size, self._position.seed
        length, collate, order = len(source), self.collate, self._order(source, epoch)
        if isinstance(collate, Padding):
            collate = collate.fitted_to(source)
        assembly = Assembly(select, collate, self._moves)

        def read(number: int) -> Part:
            start, stop = number * size, min((number + 1) * size, length)
            whole = np.arange(start, stop) if order is None else order[start:stop]
            return assembly.part(source, whole, (epoch, number, seed))

        return read

    def _batching(self, epoch: int) -> Batching:
        """How `epoch` of a stream is cut into batches."""
        stream = self.data if isinstance(self.data, StreamDataset) else StreamDataset(self.data)
        sizes = self.batch_size, self.partial, self.shuffle, self.buffer_size
        size_of = self._buckets.size_of if self._buckets else None
        return Batching(stream, *sizes, size_of, self.collate, self._position.seed, epoch)


def reads_an_iterator(loader: DataLoader) -> bool:
    """Whether its data can be read only once."""
    return loader._stream is not None and loader._stream.is_iterator


def stream_checksum(loader: DataLoader) -> int | None:
    """Of the first observation of a stream, once a batch has come; `None` for other data."""
    return None if loader._stream is None else loader._stream.marks.checksum


def reads_only_arrays(loader: DataLoader) -> bool:
    """Whether each batch is only a small copy of numbers in memory, made when it is asked for."""
    is_plain = not (loader.collate or loader._moves or loader.workers or loader._stream)
    return is_plain and as_source(loader.data).holds_numbers and not loader._ahead()


def array_pass(loader: DataLoader) -> ArrayPass:
    """Begin the next epoch of a loader that `reads_only_arrays`."""
    loader._check_not_empty()
    source, size, position = as_source(loader.data), loader.batch_size, loader._position
    order = loader._order(source, position.begin()[0])
    order = np.arange(len(source)) if order is None else order
    return ArrayPass(source, order[: len(loader) * size], size, position)


def read_parts(loader: DataLoader, select: Select) -> Generator[Part, None, None]:
    """One epoch in which only the rows `select(size)` of each batch are read.

    Yields the size of each whole batch with the part of it. This is how each of several processes
    reads only its share.
    """
    return loader._iter_parts(select)


def order_of_next_pass(loader: DataLoader) -> np.ndarray | None:
    """The observations that it will give; None if they keep the data's order, or are a stream's."""
    if loader._stream:
        return None
    position, size = loader._position, loader.batch_size
    epoch, done = (
        (position.epoch, position.batch) if position.resuming else (position.epochs_begun, 0)
    )
    order = loader._order(as_source(loader.data), epoch)
    return None if order is None else order[done * size : len(loader) * size]


def between_epochs(state: LoaderState) -> LoaderState:
    """A loader's `state_dict()`, changed so that its next pass is a new epoch."""
    return state | {"epoch": state["epochs_begun"], "batch": 0}

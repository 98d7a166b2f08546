"""Data that can only be read in order, and how it is cut into batches."""

import copy
import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from fluxlet.data.buckets import Buckets
from fluxlet.data.collate import (
    Collate,
    Observation,
    fields,
    from_torch,
    is_numeric_field,
    is_torch_tensor,
)
from fluxlet.data.padding import SAMPLE_SIZE, Padding
from fluxlet.data.randomness import buffer_rng
from fluxlet.data.sources import Data, Items, Source, Subset


@dataclass(frozen=True)
class StreamDataset:
    """The observations of `origin`, and what `map_obs` is to do to them.

    That is put off until they are in a batch, so that it is spared for those that a process leaves
    to others, or that a resumed run passes over.
    """

    origin: Data
    maps: tuple[Callable[[Source], Source], ...] = ()

    def unmapped(self) -> Iterator[Observation]:
        return iter(self.origin() if inspect.isgeneratorfunction(self.origin) else self.origin)

    def mapped(self, observations: list[Observation]) -> Source:
        source: Source = Items(observations)
        for wrap in self.maps:
            source = wrap(source)
        return source

    def __iter__(self) -> Iterator[Observation]:
        return (self.mapped([observation])[0] for observation in self.unmapped())

    def __len__(self) -> int:
        if not hasattr(self.origin, "__len__"):
            raise TypeError(f"This stream, a {type(self.origin).__name__}, has no length.")
        return len(self.origin)

    def set_epoch(self, epoch: int) -> None:
        if callable(tell := getattr(self.origin, "set_epoch", None)):
            tell(epoch)


def as_stream(data: Data) -> StreamDataset | None:
    """`data` as a stream; `None` if it can be read in any order, or is no data at all."""
    if isinstance(data, StreamDataset):
        return data
    if inspect.isgeneratorfunction(data):
        return StreamDataset(data)
    # A set's order changes from run to run, and a loader's items are batches already.
    is_loader = any(kind.__name__ == "DataLoader" for kind in type(data).__mro__)
    if not isinstance(data, Iterable) or isinstance(data, Mapping | Set) or is_loader:
        return None
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    getter = getattr(data, "__getitem__", None)
    inherited = getattr(getter, "__module__", None) == "torch.utils.data.dataset"
    is_stub = inherited and getattr(getter, "__qualname__", None) == "Dataset.__getitem__"
    is_indexed = hasattr(data, "__len__") and getter is not None and not is_stub
    return None if is_indexed or hasattr(data, "to_numpy") else StreamDataset(data)


@dataclass
class Batching:
    """One reading of `stream`, as a `Source` for each batch."""

    stream: StreamDataset
    batch_size: int
    partial: bool
    shuffle: bool
    buffer_size: int
    size_of: Callable[[Observation], float] | None
    collate: Collate | None
    seed: int
    epoch: int
    checksum: int = 0
    """Of the first observation, once that is read."""

    def __iter__(self) -> Iterator[Source]:
        observations, random = self._opened(), buffer_rng(self.seed, self.epoch)
        if self.shuffle:
            observations = _shuffled(observations, self.buffer_size, random)
        if self.size_of is None:
            batches = map(self.stream.mapped, _chunks(observations, self.batch_size))
            yield from filter(self._is_kept, batches)
            return
        pool_size = max(self.buffer_size // self.batch_size, 1) * self.batch_size
        for pool in _chunks(observations, pool_size):
            yield from filter(self._is_kept, self._bucketed(pool, Buckets(self.size_of), random))

    def _opened(self) -> Iterator[Observation]:
        """The observations, after a look at the first few."""
        observations = self.stream.unmapped()
        head = list(islice(observations, 1))
        self.checksum = _checksum(head, 1)
        least = 2 if self.batch_size > 1 or self.shuffle else 1  # Which the first batch needs.
        wanted = SAMPLE_SIZE if isinstance(self.collate, Padding) else least
        head += islice(observations, wanted - 1)
        if _checksum(head[:1], 1) != self.checksum:
            raise ValueError(
                "The stream changed an observation after giving it, so a batch would repeat its "
                "last one. Make it give a new array or dict each time, such as a copy."
            )
        if head and isinstance(self.collate, Padding):
            # Copies, since a mapped function may change what it is given.
            sample = copy.deepcopy(head) if self.stream.maps else head
            self.collate = self.collate.fitted_to(self.stream.mapped(sample))
        return chain(head, observations)

    def _bucketed(
        self, pool: list[Observation], buckets: Buckets, random: np.random.Generator
    ) -> Iterator[Source]:
        source = Items(self.stream.mapped(pool).observations(np.arange(len(pool))))
        if self.shuffle:
            order = buckets.shuffled(source, self.batch_size, int(random.integers(2**31)), 0)
        else:
            order = buckets.ascending(source, len(pool) - len(pool) % self._least_size())
        for start in range(0, len(order), self.batch_size):
            yield Subset(source, order[start : start + self.batch_size])

    def _least_size(self) -> int:
        return 1 if self.partial else self.batch_size

    def _is_kept(self, batch: Source) -> bool:
        return len(batch) >= self._least_size()


def _shuffled(
    items: Iterator[Observation], size: int, random: np.random.Generator
) -> Iterator[Observation]:
    """Each new item takes the place of a random one of `size`, which is given out."""
    buffer = list(islice(items, size))
    # Many at once, since a call of the generator takes microseconds.
    places = chain.from_iterable(iter(lambda: random.integers(size, size=1024).tolist(), None))
    for item, place in zip(items, places, strict=False):
        yield buffer[place]
        buffer[place] = item
    yield from (buffer[place] for place in random.permutation(len(buffer)))


def _chunks(items: Iterator[Observation], size: int) -> Iterator[list[Observation]]:
    while chunk := list(islice(items, size)):
        yield chunk


def _checksum(value: Any, start: int) -> int:
    """Of the text and numbers in `value`. Other objects may differ between equal runs."""
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(ascii(value).encode(), start)
    if (parts := fields(value)) is not None:
        for part in parts.values():
            start = _checksum(part, start)
    elif is_numeric_field(value) and not isinstance(value, np.ndarray):
        return _checksum(from_torch(value) if is_torch_tensor(value) else np.asarray(value), start)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), start)
    return start

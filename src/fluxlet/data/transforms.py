"""Transforming and splitting data without reading it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from fluxlet._checks import checked_count
from fluxlet.data.collate import Batch, Observation, map_fields
from fluxlet.data.randomness import permutation, resolve_seed
from fluxlet.data.sources import Data, Rows, Source, Subset, as_source
from fluxlet.data.streams import StreamDataset, as_stream


class _Mapped(Source):
    """A function of each observation of another source."""

    def __init__(self, f: Callable[[Any], Any], source: Source) -> None:
        self.f, self.source = f, source

    def __len__(self) -> int:
        return len(self.source)

    def observations(self, indices: np.ndarray) -> list[Observation]:
        return [self.f(observation) for observation in self.source.observations(indices)]


class _MappedBatches(_Mapped):
    """A function of each batch of another source."""

    def observations(self, indices: np.ndarray) -> list[Observation]:
        return as_source(self.batch(indices)).observations(np.arange(len(indices)))

    def batch(self, indices: np.ndarray) -> Batch:
        return self.f(self.source.batch(indices))


def map_obs(f: Callable[[Any], Any], data: Data, *, batched: bool = False) -> Data:
    """A data set whose observations are `f` of those of `data`, computed when they are read.

    An observation of a tuple of arrays is one tuple. With `batched`, `f` takes and returns a
    whole batch, which is much faster for array arithmetic. A stream gives a stream.

    ```pycon
    >>> doubled = data.map_obs(lambda pair: (2 * pair[0], pair[1]), ([1, 2, 3], ["a", "b", "c"]))
    >>> len(doubled), doubled[1]
    (3, (4, 'b'))

    ```
    """
    if not callable(f):
        raise TypeError(f"map_obs takes the function first, then the data; got {type(f).__name__}.")
    wrap = partial(_MappedBatches if batched else _Mapped, f)
    if (stream := as_stream(data)) is not None:
        return StreamDataset(stream.origin, (*stream.maps, wrap))
    return wrap(as_source(data))


def split_obs(
    data: Data,
    at: float | Sequence[float] = 0.8,
    *,
    shuffle: bool = False,
    seed: int | None = None,
) -> tuple[Data, ...]:
    """Split `data` into parts that have its structure and share no observation.

    `at` is the size of the first part, or of each part but the last, as a fraction (a float) or
    a count (an int). Arrays in memory give arrays; memory-mapped ones and data sets stay unread.

    ```pycon
    >>> (x, y), (x_test, y_test) = data.split_obs((np.zeros((10, 2)), np.arange(10)), at=0.7)
    >>> x.shape, y_test.tolist()
    ((7, 2), [7, 8, 9])

    ```
    """
    length = len(as_source(data))
    sizes = list(at) if isinstance(at, Sequence | np.ndarray) else [at]
    ends = [round(end) for end in accumulate(_as_count(size, length) for size in sizes)]
    bounds = list(pairwise([0, *ends, length]))
    if not sizes or any(start >= stop for start, stop in bounds):
        raise ValueError(
            f"Splitting {length} observations at {at} leaves a part empty. `at` gives the sizes of "
            "all parts but the last, which takes the rest."
        )
    if not shuffle:
        return tuple(_take(data, slice(start, stop)) for start, stop in bounds)
    order = permutation(length, resolve_seed(seed))
    return tuple(_take(data, order[start:stop]) for start, stop in bounds)


def kfolds(
    data: Data, k: int = 5, *, shuffle: bool = False, seed: int | None = None
) -> Iterator[tuple[Data, Data]]:
    """`k` pairs `(train, validation)`, in which each observation is held out exactly once.

    ```pycon
    >>> [validation.tolist() for train, validation in data.kfolds(np.arange(5), k=2)]
    [[0, 1, 2], [3, 4]]

    ```
    """
    length = len(as_source(data))
    if checked_count(k, "k", least=2) > length:
        raise ValueError(f"Cannot make {k} folds of {length} observations.")
    order = permutation(length, resolve_seed(seed)) if shuffle else np.arange(length)
    folds = np.array_split(order, k)
    return (
        (_take(data, np.concatenate(folds[:i] + folds[i + 1 :])), _take(data, fold))
        for i, fold in enumerate(folds)
    )


def _as_count(size: Any, length: int) -> float:
    if isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"`at` must hold fractions or counts; got {size!r}.")
    if isinstance(size, Integral):
        return int(size)
    if not 0 < float(size) < 1:
        raise ValueError(f"A fraction in `at` must lie between 0 and 1; got {size}.")
    return float(size) * length


def _take(data: Data, rows: slice | np.ndarray) -> Data:
    if isinstance(data, tuple | Mapping):
        return map_fields(lambda column: _take(column, rows), data)
    source = as_source(data)
    if isinstance(source, Rows) and (isinstance(rows, slice) or source.bytes_in_memory is not None):
        return source.array[rows]
    indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    return source.observations(indices) if isinstance(data, list) else Subset(source, indices)

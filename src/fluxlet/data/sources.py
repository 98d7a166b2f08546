"""One way to count and read observations, whatever holds them."""

import mmap
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.arrays import is_numeric
from fluxlet.data.collate import (
    Batch,
    Observation,
    fields,
    from_torch,
    is_torch_tensor,
    stack_observations,
    with_fields,
)
from fluxlet.data.frames import frame_as_array

Data: TypeAlias = Any
"""An array, a tuple or dict of them, anything with `__len__` and `__getitem__`, or a stream."""


class Source(ABC):
    """Observations that can be read in any order, singly or a batch at a time."""

    bytes_in_memory: int | None = None
    """The size of one observation if reading it is only a copy from memory."""

    holds_numbers = False
    """Whether it is only arrays of numbers in memory, so that no user's code reads it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def observations(self, indices: np.ndarray) -> list[Observation]:
        """The observations at `indices`, each by itself."""

    def batch(self, indices: np.ndarray) -> Batch:
        """The observations at `indices`, stacked in arrays that share no memory with the data."""
        return stack_observations(self.observations(indices))

    def __getitem__(self, index: int | slice) -> Any:
        positions = range(len(self))
        if isinstance(index, slice):
            return Subset(self, np.asarray(positions[index], np.intp))
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no observation {index} among {len(self)}.")
        return self.observations(np.array([positions[index]]))[0]


class Rows(Source):
    """The rows of a NumPy or JAX array."""

    def __init__(self, array: np.ndarray | jax.Array) -> None:
        self.array = array
        if not _is_memory_mapped(array):
            self.bytes_in_memory = array.nbytes // max(len(array), 1)
            self.holds_numbers = is_numeric(array)

    def __len__(self) -> int:
        return len(self.array)

    def observations(self, indices: np.ndarray) -> list[Observation]:
        return list(self.batch(indices))

    def batch(self, indices: np.ndarray) -> Batch:
        if not isinstance(self.array, np.ndarray):
            return jnp.take(self.array, indices, axis=0)
        array = np.asarray(self.array)
        # `take` is the faster, but first copies the whole of any other array.
        is_plain = array.flags.c_contiguous and array.flags.aligned
        return array.take(indices, axis=0) if is_plain else array[indices]


class Items(Source):
    """Anything with `__len__` and `__getitem__`."""

    def __init__(self, dataset: Data) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def observations(self, indices: np.ndarray) -> list[Observation]:
        # PyTorch's hook for reading many at once, which Hugging Face data sets implement.
        if read_many := getattr(type(self.dataset), "__getitems__", None):
            return list(read_many(self.dataset, indices.tolist()))
        return [self.dataset[index] for index in indices.tolist()]


class Columns(Source):
    """A tuple or dict of equally long sources."""

    def __init__(self, record: Data, where: str) -> None:
        self.record = record
        self.columns = {
            key: as_source(column, f"{where}[{key!r}]")
            for key, column in (fields(record) or {}).items()
        }
        lengths = {key: len(column) for key, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{where}[{key!r}] has {n}" for key, n in lengths.items())
            raise ValueError(
                f"Every part of the data needs the same length, but {listed}. "
                "Observations go along the first axis."
            )
        self.length = max(lengths.values(), default=0)
        sizes = [column.bytes_in_memory for column in self.columns.values()]
        if None not in sizes:
            self.bytes_in_memory = sum(filter(None, sizes))
        self.holds_numbers = all(column.holds_numbers for column in self.columns.values())

    def __len__(self) -> int:
        return self.length

    def observations(self, indices: np.ndarray) -> list[Observation]:
        rows = zip(*(column.observations(indices) for column in self.columns.values()), strict=True)
        return [with_fields(self.record, dict(zip(self.columns, row, strict=True))) for row in rows]

    def batch(self, indices: np.ndarray) -> Batch:
        if type(self.record) is tuple:  # The usual case, which runs at every step.
            return tuple([column.batch(indices) for column in self.columns.values()])
        batches = {key: column.batch(indices) for key, column in self.columns.items()}
        return with_fields(self.record, batches)


class Subset(Source):
    """Some observations of another source, read only when they are asked for."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self.source, self.indices = source, indices
        self.bytes_in_memory, self.holds_numbers = source.bytes_in_memory, source.holds_numbers

    def __len__(self) -> int:
        return len(self.indices)

    def observations(self, indices: np.ndarray) -> list[Observation]:
        return self.source.observations(self.indices[indices])

    def batch(self, indices: np.ndarray) -> Batch:
        return self.source.batch(self.indices[indices])


def as_source(data: Data, where: str = "data") -> Source:
    """The source that reads `data`; `where` names it in errors."""
    if isinstance(data, Source):
        return data
    if isinstance(data, tuple | Mapping):
        return Columns(data, where)
    if is_torch_tensor(data):
        data = from_torch(data)
    elif hasattr(data, "to_numpy"):  # Indexing a data frame picks columns, or rows by label.
        data = frame_as_array(data)
    if isinstance(data, np.ndarray | jax.Array):
        if data.ndim == 0:
            raise ValueError(f"{where} is a scalar, but needs a first axis of observations.")
        return Items(data) if data.dtype == object else Rows(data)
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not is_indexed:
        raise TypeError(
            f"{where} must be an array, a tuple or dict of arrays, or have __len__ and "
            f"__getitem__; got {type(data).__name__}. A stream can only be the whole of a "
            "DataLoader's or map_obs's data. An iterable of ready batches needs no DataLoader: "
            "give it to Trainer.fit."
        )
    return Items(data)


def _is_memory_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap)

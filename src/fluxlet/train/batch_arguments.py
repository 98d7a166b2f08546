"""A batch as the arguments of a loss function."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from numbers import Number
from typing import Any

import jax
import numpy as np

from fluxlet.core import Module
from fluxlet.core.arrays import is_array
from fluxlet.data.collate import is_torch_tensor
from fluxlet.data.loader import DataLoader, reads_an_iterator
from fluxlet.data.sources import Source
from fluxlet.tree import Tree
from fluxlet.tree.nodes import Parts, split

Arguments = tuple[Any, ...]

# More than `is_array` accepts: an array of text is never traced, but its rows are examples.
_COLUMNS = (np.ndarray, jax.Array)

_LOADER_PARTS = ("sampler", "batch_sampler", "dataset")

JAX_TYPES: set[type] = set()
"""The classes that `is_jax_array` has accepted. Code that runs at every step looks here first."""


class Withheld:
    """What a compiled step is told of a column of text: its length, and if it was an array."""

    def __init__(self, column: Sized) -> None:
        self.length = len(column)
        self.shape = (self.length,) if isinstance(column, np.ndarray) else ()
        self.ndim = len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Withheld) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        return f"<{self.length} texts>"


def is_jax_array(x: object) -> bool:
    """Its class is kept in `JAX_TYPES`, since `isinstance` is slow for JAX's arrays."""
    if found := isinstance(x, jax.Array):
        JAX_TYPES.add(type(x))
    return found


def as_arguments(batch: Tree) -> Arguments:
    """A tuple or list from a loader is unpacked, and anything else is one argument."""
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def arrays_in(batch: Tree) -> Iterator[Any]:
    """The arrays in `batch`, of numbers or of anything else, in order."""
    if isinstance(batch, _COLUMNS) or type(batch) is Withheld:
        yield batch
    elif parts := parts_of(batch):
        for value in parts.values:
            yield from arrays_in(value)


def map_arrays(f: Callable[[Any], Any], batch: Tree) -> Tree:
    """A batch like `batch`, with `f` applied to each array that JAX can take."""
    if is_array(batch):
        return f(batch)
    parts = parts_of(batch)
    return parts.build([map_arrays(f, value) for value in parts.values]) if parts else batch


def parts_of(batch: Tree) -> Parts | None:
    """A batch is any tree; but a Module in it, such as a teacher, holds no examples."""
    return None if isinstance(batch, Module) else split(batch)


def batch_size(batch: Tree) -> int:
    """The length of the first array in `batch` that has one, or else 1."""
    if type(batch) is tuple and batch and type(batch[0]) is np.ndarray and batch[0].ndim:
        return len(batch[0])  # The usual case, which runs at every step.
    return next((array.shape[0] for array in arrays_in(batch) if array.ndim), 1)


def check_loader(loader: object, name: str, passes: int) -> None:
    """Raise unless `loader`, known to the user as `name`, can give `passes` passes of batches."""
    parts = loader if isinstance(loader, tuple) else (loader,)
    only_data = bool(parts) and all(isinstance(p, _COLUMNS) or is_torch_tensor(p) for p in parts)
    if only_data or isinstance(loader, Mapping | str | Source) or hasattr(loader, "to_numpy"):
        raise TypeError(
            f"{name} must be an iterable of batches, got the data themselves; "
            "wrap it as data.DataLoader(..., batch_size=32), or put one batch in a list"
        )
    if _is_indexed_data_set(loader):
        raise _data_set_error(loader)
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"{name} must be an iterable of batches, got {type(loader).__name__}")
    if passes > 1 and isinstance(loader, DataLoader) and reads_an_iterator(loader):
        raise TypeError(
            f"{name} reads an iterator, which would be empty after its first pass; "
            "give the DataLoader a generator function, or an object with __iter__ and no __next__"
        )
    if passes > 1 and isinstance(loader, Iterator):
        raise TypeError(
            f"{name} is an iterator, which would be empty after its first pass; "
            "pass a list, a DataLoader or an object whose __iter__ starts again"
        )


def check_first_batch(loader: object, batch: Tree) -> None:
    """Raise if `loader` may be a data set, and `batch` has a bare number, as one label is."""
    names = [kind.__name__ for kind in type(loader).__mro__]
    if isinstance(loader, Iterable) and not any(name.endswith("Dataset") for name in names):
        return
    fields = batch.values() if isinstance(batch, Mapping) else as_arguments(batch)
    if any(isinstance(x, Number) or getattr(x, "shape", None) == () for x in fields):
        raise _data_set_error(loader)


def set_epoch(loader: object, epoch: int) -> None:
    """Tell the epoch to each part of `loader` that shuffles by it, as in PyTorch and `datasets`."""
    parts = [loader, loader.data] if isinstance(loader, DataLoader) else [loader]
    for _ in range(2):  # A batch sampler holds a sampler.
        parts += [getattr(part, name, None) for part in parts for name in _LOADER_PARTS]
    for part in {id(part): part for part in parts}.values():
        if callable(tell := getattr(part, "set_epoch", None)):
            tell(epoch)


def _is_indexed_data_set(loader: object) -> bool:
    """Whether it is a data set of PyTorch or Hugging Face, other than a stream, which may batch."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(loader).__mro__}
    is_data_set = not kinds.isdisjoint({("torch", "Dataset"), ("datasets", "Dataset")})
    return is_data_set and ("torch", "IterableDataset") not in kinds


def _data_set_error(loader: object) -> TypeError:
    return TypeError(
        f"expected batches, but this {type(loader).__name__} is a data set, which gives single "
        "rows. Wrap it as data.DataLoader(dataset, batch_size=32). If its items are batches "
        "already, pass list(dataset)."
    )

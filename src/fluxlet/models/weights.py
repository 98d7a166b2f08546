"""Moving a model's arrays from and to files in transformers' layout, one array at a time."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from fluxlet.core import Handle, RandomStream
from fluxlet.core.arrays import from_host
from fluxlet.core.handles import frames
from fluxlet.io.host_memory import aligned_empty
from fluxlet.io.safetensors.file import Container, Entry, bytes_of, encode_header, storage_order
from fluxlet.io.torch.state_dict import on_host
from fluxlet.models.pretrained import Place, Pretrained
from fluxlet.tree import walk

_OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_ROWS_AT_ONCE = 128  # A transposing copy of so few rows stays in the cache.


class Stored(NamedTuple):
    """An array in an open file. `in_base` says that its name has the architecture's prefix."""

    file: Container
    name: str
    in_base: bool

    @property
    def entry(self) -> Entry:
        return self.file.entries[self.name]


class Slot(NamedTuple):
    """One of a model's arrays, and its place in a file. `tied` says that an earlier slot has it."""

    path: str
    handle: Handle
    place: Place
    tied: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        *leading, last = self.handle.shape or (1,)
        shape = (*leading, last * self.place.parts) if self.handle.shape else ()
        axes = self.place.axes
        return tuple(shape[axis] for axis in np.argsort(axes)) if axes else shape

    def read(self, stored: Stored) -> np.ndarray:
        return self.part_of(stored.file.read(stored.name))

    def part_of(self, array: np.ndarray) -> np.ndarray:
        """This slot's numbers, from the stored array that holds them."""
        array = array.transpose(self.place.axes) if self.place.axes else array
        return np.split(array, self.place.parts, -1)[self.place.part] if array.ndim else array


def slots_of(model: Pretrained) -> list[Slot]:
    slots, seen = [], set()
    for visit in walk(model):
        handle = visit.node
        if visit.parent and isinstance(handle, Handle) and not isinstance(handle, RandomStream):
            place = model._place_of(visit.path, visit.parent.node)
            slots.append(Slot(visit.path, handle, place, handle.base in seen))
            seen.add(handle.base)
    return slots


@contextmanager
def opened(paths: Sequence[Path], prefix: str) -> Iterator[dict[str, Stored]]:
    """The arrays of these files by name, without `prefix`."""
    with ExitStack() as stack:
        arrays: dict[str, Stored] = {}
        for path in paths:
            file = Container(stack.enter_context(open(path, "rb")))
            for name in file.entries:
                if (key := _modern(name.removeprefix(f"{prefix}."))) in arrays:
                    raise ValueError(f"Cannot load {path}: the model's files hold {key!r} twice.")
                arrays[key] = Stored(file, name, name.startswith(f"{prefix}."))
        yield arrays


def _modern(name: str) -> str:
    endings = (ending for ending in _OLD_ENDINGS if name.endswith(ending))
    return next((name.removesuffix(old) + _OLD_ENDINGS[old] for old in endings), name)


def misfits(slots: Sequence[Slot], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """A line for each way in which stored arrays of these `shapes` do not fit `slots`."""
    lines = []
    for slot in slots:
        name = slot.place.name
        if name not in shapes and not slot.tied:
            lines.append(f"{name} is missing")
        elif shapes.get(name, slot.stored_shape) != slot.stored_shape:
            lines.append(f"{name} has the shape {shapes[name]}, not {slot.stored_shape}")
    wanted = {slot.place.name for slot in slots}
    lines += [f"{name} has no place in the model" for name in shapes if name not in wanted]
    return list(dict.fromkeys(lines))


def listed(lines: Sequence[str], most: int = 8) -> str:
    rest = [f"and {len(lines) - most} more"] * (len(lines) > most)
    return "".join(f"\n  {line}" for line in (*lines[:most], *rest))


def fill(slots: Sequence[Slot], arrays: Mapping[str, Stored], dtype: np.dtype) -> None:
    """Gives each slot its array, as `dtype`. `misfits` must have found nothing."""
    for slot in slots:
        if stored := arrays.get(slot.place.name):
            host = _converted(slot.read(stored), type_for(slot.handle, dtype), stored)
            if slot.tied:
                _check_tie(slot, host, stored)
            else:
                put(slot.handle, host)
            del host


def type_for(handle: Handle, dtype: np.dtype) -> np.dtype:
    is_narrowed = getattr(handle, "full_precision", False) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrowed else dtype


def put(handle: Handle, host: np.ndarray) -> None:
    """Gives `handle` the array `host`, in that dtype. It may take over the array's memory."""
    # Transfers that queued up would each hold their host array.
    frames.write({handle: from_host(host, host.dtype, copy=None).block_until_ready()}, lent=False)


def _converted(array: np.ndarray, dtype: np.dtype, stored: Stored) -> np.ndarray:
    origin = f"Cannot load {stored.file.path}: {stored.name}"
    if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
        raise ValueError(f"{origin} is {array.dtype}, and Fluxlet reads no quantised weights.")
    if array.dtype == dtype and array.flags.c_contiguous:
        return array
    copy = aligned_empty(array.shape, dtype)
    may_overflow = jnp.finfo(dtype).maxexp < jnp.finfo(array.dtype).maxexp
    for source, target in _blocks(array, copy):
        with np.errstate(over="ignore"):
            target[...] = source
        if may_overflow and np.isinf(target).sum() > np.isinf(source).sum():
            raise ValueError(f"{origin} has values that do not fit in {dtype}.")
    return copy


def _blocks(source: np.ndarray, target: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching pieces of the two, cut along the axis that comes first in `source`'s memory."""
    source, target = np.atleast_1d(source, target)
    axis = int(np.argmax(source.strides))
    cuts = range(_ROWS_AT_ONCE, source.shape[axis], _ROWS_AT_ONCE)
    return zip(np.split(source, cuts, axis), np.split(target, cuts, axis), strict=True)


def _check_tie(slot: Slot, host: np.ndarray, stored: Stored) -> None:
    if not np.array_equal(on_host(slot.handle), host):
        raise ValueError(
            f"Cannot load {stored.file.path}: the configuration ties {stored.name} to another "
            "array, but their values differ. Set tie_word_embeddings to false."
        )


def by_stored_name(model: Pretrained, *, with_ties: bool = False) -> dict[str, list[Slot]]:
    """The slots that make up each array of a saved file, under its whole name."""
    groups = collections.defaultdict(list)
    for slot in sorted(slots_of(model), key=lambda slot: slot.place.part):
        in_base = model._prefix and model._head_kind and not model._is_in_head(slot.path)
        if with_ties or not slot.tied:
            groups[f"{model._prefix}." * bool(in_base) + slot.place.name].append(slot)
    return dict(groups)


def write(file: BinaryIO, groups: Mapping[str, Sequence[Slot]]) -> None:
    entries = {name: Entry(s.stored_shape, s.handle.dtype) for name, (s, *_) in groups.items()}
    entries |= dict.fromkeys(batch_counts(groups), Entry((), np.dtype(np.int64)))
    file.write(encode_header(entries, {"format": "pt"}))
    for name in storage_order(entries):
        array = joined(groups[name]) if name in groups else np.zeros(())
        file.write(bytes_of(array.astype(entries[name].dtype, copy=False)))
        del array


def batch_counts(names: Iterable[str]) -> list[str]:
    """PyTorch reports a BatchNorm's count of batches as missing, though it has no use for it."""
    norms = [name.removesuffix("running_var") for name in names if name.endswith(".running_var")]
    return [f"{norm}num_batches_tracked" for norm in norms]


def joined(slots: Sequence[Slot]) -> np.ndarray:
    parts = [on_host(slot.handle) for slot in slots]
    array, axes = parts[0] if len(parts) == 1 else np.concatenate(parts, -1), slots[0].place.axes
    return array.transpose(np.argsort(axes)) if axes else array

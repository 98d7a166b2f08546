"""Writing the file that holds a model and, for a Trainer, further arrays and a JSON record."""

import collections
import functools
import warnings
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import closing
from typing import Any, Literal

import jax
import numpy as np

from fluxlet.core import Names, Param, untrained
from fluxlet.core.arrays import is_array
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.model.params import under_modules
from fluxlet.core.transforms.untrained_check import BARE_ARRAY
from fluxlet.io.atomic_write import FilePath, checked_path, replacing
from fluxlet.io.checkpoint.manifest import (
    TRAINER_PREFIX,
    Manifest,
    encode_manifest,
)
from fluxlet.io.fingerprints import fingerprint, frozen_params
from fluxlet.io.host_arrays import spans_processes, storable, to_host
from fluxlet.io.safetensors.diagnosis import METADATA
from fluxlet.io.safetensors.file import (
    CODES,
    Entry,
    bytes_of,
    encode_header,
    storage_order,
)
from fluxlet.io.ties import ties_of
from fluxlet.optim import Optimizer
from fluxlet.tree import Tree, walk


def save(path: FilePath, tree: Tree, *, only: Literal["trainable"] | None = None) -> None:
    """Writes the Params, Buffers and random state of `tree` to one safetensors file, by path.

    The file is replaced only once the new one is wholly on disk, so a crash or a full disk leaves
    the earlier one. Missing folders are made. A tie is stored once, and every bit is kept.

    `only="trainable"` leaves out the frozen Params, with checksums for `load` to compare.

    Examples:
        >>> model = nn.Dense(3, 2)
        >>> fl.save("model.safetensors", model)
        >>> twin = fl.load("model.safetensors", nn.Dense(3, 2))
        >>> np.array_equal(twin.weight.value, model.weight.value)
        True
    """
    path = checked_path(path, "save")
    write_checkpoint(path, tree, without=() if only is None else _frozen_paths(tree, only))
    if left_out := _left_out(tree):
        warnings.warn(f"Not saved in {path}:{left_out}", stacklevel=2)


def write_checkpoint(
    path: FilePath,
    model: Tree,
    *,
    arrays: Mapping[str, Any] | None = None,
    record: Any = None,
    collective: bool = False,
    without: Collection[str] = (),
) -> None:
    """Saves `model` with a Trainer's `arrays` and JSON `record`, one array at a time.

    A `collective` save is called by every process and written by the first; it returns in all of
    them or raises in all. A save is collective anyway if an array is split across processes. Of
    the Params at the paths `without`, only fingerprints are saved.
    """
    names = Names(model)
    _check_names(names, for_trainer=bool(arrays) or record is not None)
    held = {path: handle for path, handle in names.handles.items() if path not in without}
    held |= {TRAINER_PREFIX + name: a for name, a in (arrays or {}).items()}
    with LOCK:
        left_out = {path: fingerprint(names.handles[path]) for path in without}
        entries = {name: _entry(name, storable(array)) for name, array in held.items()}
        everything = (*held.values(), *names.handles.values())
        collective = collective or any(spans_processes(storable(array)) for array in everything)
    record = {} if arrays and record is None else record
    manifest = Manifest(ties_of(model, names), dict.fromkeys(entries, 0), record, left_out)
    with closing(_contents(held, entries)) as contents:
        write = functools.partial(_write, path, entries, manifest, contents)
        if collective and jax.process_count() > 1:
            _write_in_first_process(path, write, contents)
        else:
            write()


def _frozen_paths(tree: Tree, only: object) -> Collection[str]:
    if not isinstance(only, str) or only != "trainable":
        raise ValueError(f'Expected only to be "trainable" or None; got {only!r}.')
    names = Names(tree)
    frozen = frozen_params(names)
    if frozen and len(frozen) == sum(isinstance(h, Param) for h in names.handles.values()):
        raise ValueError(
            'Every Param is frozen, so no weight would be saved; drop only="trainable".'
        )
    return frozen


def _left_out(tree: Tree) -> str:
    """A line for each thing that looks like state. In a Module, a bare array is a constant."""
    reasons, visits = untrained(tree), walk(tree)
    for visit, in_module in zip(visits, under_modules(visits), strict=True):
        if is_array(visit.node) and in_module:
            reasons.pop(visit.path, None)
        elif is_array(visit.node):
            reasons[visit.path] = BARE_ARRAY
        elif isinstance(visit.node, Optimizer):
            reasons[visit.path] = "an Optimizer; save and load its .state in its place"
    return "".join(f"\n  {path} is {reason}" for path, reason in reasons.items())


def _check_names(names: Names, *, for_trainer: bool) -> None:
    if not names.handles and not for_trainer:
        raise ValueError(
            "Expected a tree with Params or Buffers, and there is nothing to save in this one. "
            "Pass the model itself, not its state, or wrap bare arrays in fl.Param or fl.Buffer; "
            "a Trainer has its own save method."
        )
    for name in names.handles:
        if name == METADATA or (for_trainer and name.startswith(TRAINER_PREFIX)):
            raise ValueError(f"The file format reserves the path {name!r}; rename that dict key.")


def _entry(name: str, array: Any) -> Entry:
    if array.dtype not in CODES:
        raise TypeError(f"Cannot save {name!r}: safetensors has no dtype for {array.dtype}.")
    return Entry(tuple(array.shape), np.dtype(array.dtype))


def _contents(
    held: Mapping[str, Any], entries: Mapping[str, Entry]
) -> Generator[tuple[str, np.ndarray], None, None]:
    # Under the lock the arrays are of one moment, and can be borrowed: reading their values would
    # make the next training step copy them all.
    with LOCK:
        for name in storage_order(entries):
            if _entry(name, array := storable(held[name])) != entries[name]:
                raise ValueError(f"Cannot save {name!r}: its shape changed during the save.")
            yield name, to_host(array)


def _write(
    path: FilePath,
    entries: Mapping[str, Entry],
    manifest: Manifest,
    contents: Iterable[tuple[str, np.ndarray]],
) -> None:
    body = len(encode_header(entries, encode_manifest(manifest, entries)))
    with replacing(path) as file:
        file.seek(body)
        for name, array in contents:
            manifest.checksums[name] = zlib.crc32(raw := bytes_of(array))
            file.write(raw)
            del array, raw  # Before the next is gathered.
        file.seek(0)
        file.write(encode_header(entries, encode_manifest(manifest, entries)))


def _write_in_first_process(path: FilePath, write: Callable[[], None], contents: Iterable) -> None:
    from jax.experimental.multihost_utils import broadcast_one_to_all

    written = False
    try:
        if jax.process_index() == 0:
            write()
            written = True
    finally:
        # Even after a failure: the other processes are waiting to gather the remaining arrays.
        collections.deque(contents, maxlen=0)
        written = bool(broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError(f"The first process could not save {path}; any earlier file is kept.")

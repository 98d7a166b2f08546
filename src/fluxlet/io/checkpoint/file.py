"""One file that holds a model and, for a Trainer, further arrays and a JSON record."""

import collections
import functools
import os
import warnings
import zlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from fluxlet.core import Names, Param, untrained
from fluxlet.core.arrays import is_array
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.model.params import under_modules
from fluxlet.core.transforms.untrained_check import BARE_ARRAY
from fluxlet.io.atomic_write import FilePath, replacing
from fluxlet.io.checkpoint.manifest import Manifest, decode_manifest, encode_manifest
from fluxlet.io.fingerprints import differences, fingerprint, frozen_params
from fluxlet.io.host_arrays import placed_like, spans_processes, storable, to_host
from fluxlet.io.load_into import Source, prepare_fill
from fluxlet.io.safetensors.diagnosis import METADATA
from fluxlet.io.safetensors.file import (
    CODES,
    Container,
    Entry,
    bytes_of,
    encode_header,
    storage_order,
)
from fluxlet.io.ties import ties_of
from fluxlet.optim import Optimizer
from fluxlet.tree import walk

Tree = TypeVar("Tree")

TRAINER_PREFIX = "trainer/"
_DIFFERENCES_SHOWN = 5

_FROM_TORCH = (
    "PyTorch wrote this file, and fl.load does not transpose its weights. Use "
    "fl.load_torch(model, safetensors.numpy.load_file(path))."
)
_ALREADY_TURNED = "If they are in Fluxlet's layout already, use fl.load_state in the same way."


def save(path: FilePath, tree: Any, *, only: Literal["trainable"] | None = None) -> None:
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
    path = _checked_path(path, "save")
    write_checkpoint(path, tree, without=() if only is None else _frozen_paths(tree, only))
    if left_out := _left_out(tree):
        warnings.warn(f"Not saved in {path}:{left_out}", stacklevel=2)


def load(path: FilePath, tree: Tree, strict: bool = True) -> Tree:
    """Fills `tree` in place from a safetensors file, by name, and returns it.

    The arrays keep the tree's dtypes and devices. The file may be a Trainer's, or another writer's.
    Everything is checked first, so that on an error `tree` is unchanged. With `strict=False`, names
    that are missing, extra or of another shape are skipped, and listed in a warning.

    If the file leaves out frozen Params, `tree` must have those very weights already.
    """
    with open_checkpoint(_checked_path(path, "load")) as file:
        try:
            fill = file.prepare(tree, strict=strict)
        except ValueError as error:
            if file.is_from_torch:
                error.add_note(_FROM_TORCH)
            raise
        if file.is_from_torch:
            warnings.warn(f"Loading {path}: {_FROM_TORCH} {_ALREADY_TURNED}", stacklevel=2)
        fill()
    return tree


def write_checkpoint(
    path: FilePath,
    model: Any,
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


class Checkpoint:
    """An open file. `record` and `arrays`, which has shapes and dtypes, are a Trainer's."""

    def __init__(self, container: Container) -> None:
        self._container, self._manifest = container, decode_manifest(container)
        self.record = self._manifest.record
        self.arrays: dict[str, Entry] = {}
        self._model: dict[str, Entry] = {}
        for name, entry in container.entries.items():
            if self.record is not None and name.startswith(TRAINER_PREFIX):
                self.arrays[name.removeprefix(TRAINER_PREFIX)] = entry
            else:
                self._model[name] = entry

    @property
    def is_from_torch(self) -> bool:
        """Whether the file says that PyTorch wrote it, and is not one of ours repacked."""
        return self._container.metadata.get("format") == "pt" and not self._manifest.checksums

    def prepare(
        self, model: Any, *, strict: bool = True, any_base: bool = False
    ) -> Callable[[], None]:
        """Checks `model` against the file, and the whole file. Calling the result fills `model`.

        With `any_base`, the Params that the file leaves out may have any values.
        """
        sources = {
            name: Source(entry.shape, entry.dtype, functools.partial(self._container.read, name))
            for name, entry in self._model.items()
        }
        options: dict[str, Any] = {"ties": self._manifest.ties, "verify": self._verify}
        options["left_out"] = self._manifest.left_out
        fill = prepare_fill(model, sources, strict=strict, origin=self._container.path, **options)
        if not any_base and (lines := list(differences(Names(model), self._manifest.left_out))):
            self._report_other_base(lines, strict)
        return fill

    def read(self, name: str, like: Any = None) -> Any:
        """One of `arrays`: in NumPy, or with the dtype and on the devices of the array `like`."""
        host = self._container.read(TRAINER_PREFIX + name)
        return host if like is None else placed_like(host, like)

    def mapped(self) -> dict[str, np.ndarray]:
        """Read-only views of the model's stored arrays."""
        self._verify()
        return {
            name: view for name, view in self._container.mapped().items() if name in self._model
        }

    def _report_other_base(self, lines: list[str], strict: bool) -> None:
        fault = (
            f"it leaves out frozen weights, and the model differs in {len(lines)} of them:"
            + "".join(f"\n  {line}" for line in lines[:_DIFFERENCES_SHOWN])
        )
        if strict:
            raise ValueError(
                f"Cannot load {self._container.path}: {fault}\nGive the model the weights that it "
                "had then, in that precision. fl.load(..., strict=False) loads over any others."
            )
        warnings.warn(f"Loading {self._container.path}: {fault}", stacklevel=4)

    def _verify(self) -> None:
        for name, recorded in self._manifest.checksums.items():
            if self._container.checksum(name) != recorded:
                raise ValueError(
                    f"Cannot load {self._container.path}: {name!r} fails its checksum, so the file "
                    "is damaged or has been edited."
                )


@contextmanager
def open_checkpoint(path: FilePath) -> Iterator[Checkpoint]:
    """Holds the file open, so that a save to `path` meanwhile does not change what is read."""
    path = os.path.expanduser(path)
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise ValueError(f"Cannot load {path}: it is a device or a pipe, not an ordinary file.")
    with open(path, "rb") as file:
        yield Checkpoint(Container(file))


def _checked_path(path: Any, action: str) -> FilePath:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"Expected a path first, as in fl.{action}(path, model); got {type(path).__name__}."
        )
    return path


def _frozen_paths(tree: Any, only: object) -> Collection[str]:
    if not isinstance(only, str) or only != "trainable":
        raise ValueError(f'Expected only to be "trainable" or None; got {only!r}.')
    names = Names(tree)
    frozen = frozen_params(names)
    if frozen and len(frozen) == sum(isinstance(h, Param) for h in names.handles.values()):
        raise ValueError(
            'Every Param is frozen, so no weight would be saved; drop only="trainable".'
        )
    return frozen


def _left_out(tree: Any) -> str:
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

"""Filling a model from a checkpoint, or from any other safetensors file."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fluxlet.core import Names
from fluxlet.io.atomic_write import FilePath, checked_path
from fluxlet.io.checkpoint.manifest import TRAINER_PREFIX, decode_manifest
from fluxlet.io.fingerprints import differences
from fluxlet.io.host_arrays import placed_like
from fluxlet.io.load_into import Source, prepare_fill
from fluxlet.io.safetensors.file import (
    Container,
    Entry,
)
from fluxlet.tree import Tree, TreeT

_DIFFERENCES_SHOWN = 5

_FROM_TORCH = (
    "PyTorch wrote this file, and fl.load does not transpose its weights. Use "
    "fl.load_torch(model, safetensors.numpy.load_file(path))."
)
_ALREADY_TURNED = "If they are in Fluxlet's layout already, use fl.load_state in the same way."


def load(path: FilePath, tree: TreeT, strict: bool = True) -> TreeT:
    """Fills `tree` in place from a safetensors file, by name, and returns it.

    The arrays keep the tree's dtypes and devices. The file may be a Trainer's, or another writer's.
    Everything is checked first, so that on an error `tree` is unchanged. With `strict=False`, names
    that are missing, extra or of another shape are skipped, and listed in a warning.

    If the file leaves out frozen Params, `tree` must have those very weights already.
    """
    with open_checkpoint(checked_path(path, "load")) as file:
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
        self, model: Tree, *, strict: bool = True, any_base: bool = False
    ) -> Callable[[], None]:
        """Checks `model` against the file, and the whole file. Calling the result fills `model`.

        With `any_base`, the Params that the file leaves out may have any values.
        """
        sources = {
            name: Source(entry.shape, entry.dtype, functools.partial(self._container.read, name))
            for name, entry in self._model.items()
        }
        fill = prepare_fill(
            model,
            sources,
            strict=strict,
            origin=self._container.path,
            ties=self._manifest.ties,
            verify=self._verify,
            left_out=self._manifest.left_out,
        )
        if not any_base and (lines := list(differences(Names(model), self._manifest.left_out))):
            self._report_other_base(lines, strict)
        return fill

    def read(self, name: str, like: Any = None) -> Any:
        """One of `arrays`: in NumPy, or with the dtype and on the devices of the array `like`."""
        host = self._container.read(TRAINER_PREFIX + name)
        return host if like is None else placed_like(host, like)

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

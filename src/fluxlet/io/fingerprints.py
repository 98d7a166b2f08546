"""Recognising the frozen Params that a file leaves out."""

import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fluxlet.core import Handle, Names, Param, peek
from fluxlet.core.handles.locking import LOCK
from fluxlet.io.host_arrays import to_host
from fluxlet.io.safetensors.file import bytes_of
from fluxlet.io.ties import is_view

_NUMBERS_AT_ONCE = 1 << 20


class Fingerprint(NamedTuple):
    """An array's shape, and the checksum of its values: in float32 if they are narrower floats."""

    shape: tuple[int, ...]
    checksum: int


# By the id of an array, and whether it is seen transposed. An array never changes, and a step
# leaves a frozen Param the one that it has, so each is read once however often it is checked.
_known: dict[tuple[int, bool], Fingerprint] = {}


def fingerprint(handle: Handle) -> Fingerprint:
    with LOCK:
        array = peek(handle.base)
        if (key := (id(array), is_view(handle))) not in _known:
            host = to_host(array).T if is_view(handle) else to_host(array)
            _known[key] = Fingerprint(host.shape, _checksum(host))
            weakref.finalize(array, _known.pop, key, None)
        return _known[key]


def frozen_params(names: Names) -> dict[str, Handle]:
    return {path: h for path, h in names.handles.items() if isinstance(h, Param) and h.frozen}


def differences(names: Names, expected: Mapping[str, Fingerprint]) -> Iterator[str]:
    """A line for each path at which the tree does not have the expected array."""
    for path, wanted in expected.items():
        if (handle := names.find(path)) is None:
            yield f"{path} (the model has none)"
        elif handle.shape != wanted.shape:
            yield f"{path} (of shape {handle.shape}, not {wanted.shape})"
        elif fingerprint(handle) != wanted:
            yield f"{path} (other values)"


def _checksum(host: np.ndarray) -> int:
    # Widened, so that a half-precision model and its exact float32 copy count as the same.
    is_narrow = jnp.issubdtype(host.dtype, jnp.floating) and host.dtype.itemsize < 4
    flat, checksum = host.reshape(-1), 0
    for start in range(0, flat.size, _NUMBERS_AT_ONCE):
        piece = flat[start : start + _NUMBERS_AT_ONCE]
        checksum = zlib.crc32(bytes_of(piece.astype(np.float32) if is_narrow else piece), checksum)
    return checksum

"""The safetensors container, read and written one array at a time.

The safetensors library checks a file's structure, but its writer wants every array at once and its
reader maps the whole file, so the bytes are moved here.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from fluxlet.io.host_memory import ALIGNMENT, aligned_empty
from fluxlet.io.safetensors.diagnosis import HEADER_LIMIT, LENGTH_BYTES, METADATA, why_unreadable

DTYPES = {
    code: np.dtype(scalar)
    for code, scalar in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "U16": np.uint16,
        "U32": np.uint32,
        "U64": np.uint64,
        "I8": np.int8,
        "I16": np.int16,
        "I32": np.int32,
        "I64": np.int64,
        "F8_E4M3": jnp.float8_e4m3fn,
        "F8_E5M2": jnp.float8_e5m2,
        "F16": np.float16,
        "BF16": jnp.bfloat16,
        "F32": np.float32,
        "F64": np.float64,
        "C64": np.complex64,
    }.items()
}
CODES = {dtype: code for code, dtype in DTYPES.items()}

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Entry:
    """What the header says of one array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def storage_order(entries: Mapping[str, Entry]) -> list[str]:
    """The names with the widest elements first, which aligns every array without gaps."""
    return sorted(entries, key=lambda name: -entries[name].dtype.itemsize)


def encode_header(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """All that precedes the arrays' bytes, which must follow in `storage_order`."""
    header: dict[str, Any] = {METADATA: metadata}
    start = 0
    for name in storage_order(entries):
        entry = entries[name]
        offsets = [start, start := start + entry.nbytes]
        header[name] = {"dtype": CODES[entry.dtype], "shape": entry.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    if len(text) > HEADER_LIMIT:
        raise ValueError(
            f"Cannot save: the names and metadata take {len(text):,} bytes, "
            f"and safetensors allows {HEADER_LIMIT:,}"
        )
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def bytes_of(array: np.ndarray) -> memoryview:
    """The array's bytes in row-major order; a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Container:
    """An open safetensors file: its `entries` and `metadata`, and its arrays on request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.path = file, file.name
        _check_structure(file)
        header = json.loads(file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        self.entries = {name: self._entry(name, fields) for name, fields in header.items()}
        body = file.tell()
        self._starts = {name: body + fields["data_offsets"][0] for name, fields in header.items()}

    def read(self, name: str) -> np.ndarray:
        """A new, aligned array, wherever its bytes lie in the file."""
        array = aligned_empty(self.entries[name].shape, self.entries[name].dtype)
        self._file.seek(self._starts[name])
        self._read_into(bytes_of(array))
        return array

    def checksum(self, name: str) -> int:
        """The CRC-32 of an array's bytes."""
        size, crc = self.entries[name].nbytes, 0
        chunk = memoryview(bytearray(min(size, _CHUNK_BYTES)))
        self._file.seek(self._starts[name])
        for done in range(0, size, _CHUNK_BYTES):
            self._read_into(part := chunk[: size - done])
            crc = zlib.crc32(part, crc)
        return crc

    def _read_into(self, buffer: memoryview) -> None:
        if self._file.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
            raise ValueError(f"Cannot load {self.path}: it was truncated while being read")

    def _entry(self, name: str, fields: Mapping[str, Any]) -> Entry:
        if fields["dtype"] not in DTYPES:
            raise ValueError(
                f"Cannot load {self.path}: {name!r} has the dtype {fields['dtype']}, "
                f"and Fluxlet reads {', '.join(DTYPES)}"
            )
        return Entry(tuple(fields["shape"]), DTYPES[fields["dtype"]])


def _check_structure(file: BinaryIO) -> None:
    import safetensors

    try:
        with safetensors.safe_open(file.name, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        cause = why_unreadable(file, os.fstat(file.fileno()).st_size)
        raise ValueError(
            f"Cannot load {file.name}: {cause or f'its header is damaged ({error})'}"
        ) from None

"""The IDX files that MNIST and its relatives come in."""

import gzip
import io
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 22
# Zeros shrink a thousandfold, so a small file could fill the memory. MNIST shrinks fivefold.
_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH = 1 << 28, 100


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """The array in an IDX file, gzipped or plain, with the file's own shape and dtype.

    Raises:
        ValueError: The file is truncated, damaged or not IDX, or its name says otherwise than its
            header (a file of labels called `...-idx3-ubyte`), or it is gzipped and claims over
            256 MiB and over 100 times its own size. The message names the file.
    """
    path = Path(path)
    with path.open("rb") as file:
        # By content, not by suffix: browsers unpack a download and keep its name.
        zipped = file.peek(2).startswith(_GZIP_MAGIC)
        try:
            return _read_array(gzip.GzipFile(fileobj=file) if zipped else file, path)
        except EOFError as error:
            raise ValueError(f"{path} is truncated: its gzip stream ends early.") from error
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is damaged: {error}.") from error


def _read_array(stream: io.BufferedIOBase, path: Path) -> np.ndarray:
    magic = _read_exactly(stream, 4, path, "header")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES or magic[3] == 0:
        raise ValueError(f"{path} is not an IDX file: it starts with {bytes(magic)!r}.")
    dtype, rank = np.dtype(_DTYPES[magic[2]]), magic[3]
    _check_name(path, dtype, rank)
    shape = np.frombuffer(_read_exactly(stream, 4 * rank, path, "shape"), ">u4").tolist()
    what = f"array of shape {tuple(shape)}"
    size = math.prod(shape) * dtype.itemsize
    if isinstance(stream, gzip.GzipFile):
        _check_growth(path, size, what)
    content = _read_exactly(stream, size, path, what)
    # Reading to the end also makes gzip check its CRC.
    if stream.read(1):
        raise ValueError(f"{path} is mislabelled: it holds more than the {what} in its header.")
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _check_growth(path: Path, size: int, what: str) -> None:
    packed = path.stat().st_size
    if size > max(_ALWAYS_UNPACKED_BYTES, _MOST_GROWTH * packed):
        raise ValueError(
            f"{path} is implausible: its {packed:,} gzipped bytes claim an {what}, which needs "
            f"{size:,}. If that is right, unpack the file first."
        )


def _check_name(path: Path, dtype: np.dtype, rank: int) -> None:
    named = re.search(r"[-._]idx(\d+)[-._](ubyte)?", path.name)
    if named and (int(named[1]) != rank or (named[2] and dtype != np.uint8)):
        raise ValueError(
            f"{path} is mislabelled: its name says {named[0].strip('-._')}, but it holds a "
            f"{rank}-dimensional array of {dtype.name}."
        )


def _read_exactly(stream: io.BufferedIOBase, size: int, path: Path, what: str) -> bytearray:
    # In chunks, so that memory follows what the file holds and not what its header claims.
    content = bytearray()
    while len(content) < size:
        chunk = stream.read(min(size - len(content), _CHUNK_BYTES))
        if not chunk:
            raise ValueError(
                f"{path} is truncated: its {what} needs {size:,} bytes and has {len(content):,}."
            )
        content += chunk
    return content

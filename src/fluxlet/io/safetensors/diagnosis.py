"""Why a file does not open as safetensors, in terms of what usually happened to it."""

import json
from typing import BinaryIO

LENGTH_BYTES = 8
HEADER_LIMIT = 100_000_000
METADATA = "__metadata__"

_FROM_PYTORCH = (
    "Fluxlet never unpickles; read it with torch.load(path, weights_only=True) and pass the "
    "state dict to fl.load_torch"
)
_SIGNATURES = {
    (b"version https://git-lfs",): (
        "it is a Git LFS pointer, not the file that it stands for; fetch that with `git lfs pull`"
    ),
    (b"PK\x03\x04",): f"it is a zip archive, such as a PyTorch pickle or a .npz. {_FROM_PYTORCH}",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        f"it is a pickle, as PyTorch writes. {_FROM_PYTORCH}"
    ),
    (b"\x1f\x8b",): "it is compressed with gzip; unpack it first",
    (b"\x93NUMPY",): "it is a NumPy .npy file; read it with numpy.load and use fl.load_state",
    (b"\x89HDF",): "it is an HDF5 file, not safetensors",
    (b"GGUF",): "it is a GGUF file, not safetensors",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "it is a web page; download the file that it links to",
}


def why_unreadable(file: BinaryIO, size: int) -> str | None:
    """The cause, for a file of `size` bytes; None if all that can be said is a bad header."""
    if size == 0:
        return "it is empty"
    start = file.read(64)
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    # The first bytes of a real header's length can spell a signature, so its brace decides.
    if start[LENGTH_BYTES : LENGTH_BYTES + 1] != b"{":
        known = (cause for prefixes, cause in _SIGNATURES.items() if start.startswith(prefixes))
        other = "it is truncated" if size <= LENGTH_BYTES else "it is not a safetensors file"
        return next(known, f"{other} (it starts with {start[:16]!r})")
    if LENGTH_BYTES + length > size:
        return _claims_more(LENGTH_BYTES + length, size)
    if length > HEADER_LIMIT:
        return f"its header claims {length:,} bytes, and safetensors allows {HEADER_LIMIT:,}"
    file.seek(LENGTH_BYTES)
    try:
        header = json.loads(file.read(length))
        ends = [fields["data_offsets"][1] for name, fields in header.items() if name != METADATA]
        claimed = LENGTH_BYTES + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    if claimed < size:
        return f"it is damaged: {size - claimed:,} bytes follow the last array in its header"
    return _claims_more(claimed, size) if claimed > size else None


def _claims_more(claimed: int, size: int) -> str:
    return (
        f"it is truncated or its header is damaged: the header claims {claimed:,} bytes, "
        f"but the file holds {size:,}"
    )

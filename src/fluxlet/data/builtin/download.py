"""Fetching a file of known content into a cache."""

import hashlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16
# Above every file that we fetch; it only stops a wrong server from filling the disk.
_MOST_BYTES = 64 << 20


def fetch(mirrors: Sequence[str], sha256: str, path: Path) -> None:
    """Leave at `path` the file with hash `sha256`, from the first mirror that has it.

    Nothing is downloaded if it is there already. `path` never holds a partial file.

    Raises:
        OSError: No mirror gave it; the message says what went wrong with each.
    """
    from http.client import HTTPException

    if path.is_file() and _sha256(path) == sha256:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    for mirror in mirrors:
        try:
            return _download(mirror + path.name, sha256, path)
        except (OSError, HTTPException) as error:
            failures.append(f"{mirror}{path.name}: {error}")
    raise OSError("; ".join(failures))


def _download(url: str, sha256: str, path: Path) -> None:
    # A name of its own, since the processes of one job may all download at once.
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        _copy(url, partial, label=path.name)
        if (found := _sha256(partial)) != sha256:
            raise OSError(f"its SHA-256 hash is {found} instead of {sha256}")
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _copy(url: str, path: Path, label: str) -> None:
    from urllib.error import HTTPError
    from urllib.request import urlopen

    from tqdm import tqdm

    try:
        response = urlopen(url, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        raise
    bar = tqdm(desc=label, total=response.length, unit="B", unit_scale=True, disable=None)
    with response, bar, path.open("wb") as file:
        while chunk := response.read(_CHUNK_BYTES):
            bar.update(file.write(chunk))
            if file.tell() > _MOST_BYTES:
                raise OSError(f"it is larger than {_MOST_BYTES:,} bytes")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

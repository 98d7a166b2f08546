"""Replacing a file so that a crash at any moment leaves the old contents or the new."""

import errno
import glob
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

if sys.platform != "win32":
    import fcntl

FilePath: TypeAlias = str | os.PathLike[str]

_TOKEN_BYTES = 6
# With the dots, the token and the suffix, this many characters of UTF-8 fit in a 255-byte name.
_STEM_LENGTH = 56


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` once the block has ended and it is on disk."""
    target = _checked_target(path)
    _sweep_drafts(target)
    try:
        with _draft(target) as file:
            with suppress(OSError):  # There may be no old file, or no modes on this file system.
                shutil.copymode(target, file.name)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":
                file.close()  # Elsewhere it stays open, and so locked, until it has its name.
            os.replace(file.name, target)
    except OSError as error:
        reason = f"{error.strerror or error}; nothing was saved and any earlier file is kept"
        raise OSError(error.errno, reason, os.fspath(path)) from error
    _sync_folder(target.parent)


def checked_path(path: object, action: str) -> FilePath:
    """`path`, the first argument of `fl.save` or `fl.load`. PyTorch takes it second."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"Expected a path first, as in fl.{action}(path, model); got {type(path).__name__}."
        )
    return path


def check_writable(path: FilePath) -> None:
    """Raises now what saving to `path` would raise later, short of a full disk."""
    with _draft(_checked_target(path)):
        pass


def hidden_beside(target: Path, suffix: str) -> Path:
    """A hidden name in the folder of `target`, which no other target shares."""
    digest = zlib.crc32(os.fsencode(target.name))
    return target.with_name(f".{target.name[:_STEM_LENGTH]}.{digest:08x}.{suffix}")


def _checked_target(path: FilePath) -> Path:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "expected a file name, not a folder", os.fspath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {path}: it is a device or a pipe, not an ordinary file")
    if target.exists() and not os.access(target, os.W_OK):  # A rename would ignore its mode.
        raise PermissionError(errno.EACCES, "the file is write-protected", os.fspath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def _draft(target: Path) -> Iterator[BinaryIO]:
    """A locked file beside `target`, removed at the end unless it has been renamed."""
    while True:
        name = f".{target.name[:_STEM_LENGTH]}.{secrets.token_hex(_TOKEN_BYTES)}.partial"
        draft = target.with_name(name)
        try:
            with open(draft, "xb") as file:
                _lock(file, wait=True)
                if draft.exists():  # Another save may have swept it up before we held the lock.
                    yield file
                    return
        finally:
            draft.unlink(missing_ok=True)


def _sweep_drafts(target: Path) -> None:
    """Removes what killed saves left behind: the drafts whose lock nobody holds."""
    token = "[0-9a-f]" * 2 * _TOKEN_BYTES
    for draft in target.parent.glob(f".{glob.escape(target.name[:_STEM_LENGTH])}.{token}.partial"):
        with suppress(OSError), open(draft, "r+b") as file:
            if _lock(file, wait=False):
                draft.unlink()


def _lock(file: BinaryIO, *, wait: bool) -> bool:
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:  # Held by a live save, or a file system without locks.
        return False
    return True


def _sync_folder(folder: Path) -> None:
    """Puts the rename on disk, where the system lets a folder be opened and synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)

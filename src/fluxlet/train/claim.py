"""Keeping two live runs from writing one checkpoint."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fluxlet.io.atomic_write import FilePath, hidden_beside
from fluxlet.train.parallel.single_device import Strategy

if sys.platform != "win32":
    import fcntl

_claimed: dict[Path, object] = {}
"""The locks that this process holds, since the system keeps out only other processes."""


@contextmanager
def claimed(checkpoint: FilePath, strategy: Strategy) -> Iterator[None]:
    """A block in which no other run may use `checkpoint`. A claim ends with its process."""
    lock = hidden_beside(Path(os.path.realpath(checkpoint)), "lock")
    with ExitStack() as stack:
        is_taken = strategy.is_main and not (_claim_here(lock, stack) and _lock(lock, stack))
        if strategy.largest([is_taken])[0]:
            raise RuntimeError(
                f"another run that is still going uses {checkpoint} as its checkpoint; "
                "stop that run, or choose another path"
            )
        yield


def _claim_here(lock: Path, stack: ExitStack) -> bool:
    if is_ours := _claimed.setdefault(lock, stack) is stack:
        stack.callback(_claimed.pop, lock)
    return is_ours


def _lock(lock: Path, stack: ExitStack) -> bool:
    while sys.platform != "win32":
        file = stack.enter_context(lock.open("ab"))
        try:
            # Not flock, which a loader's forked workers would go on holding after our death.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
        with suppress(FileNotFoundError):  # Its last holder may have just removed it.
            if os.path.samestat(os.fstat(file.fileno()), lock.stat()):
                stack.callback(lock.unlink, missing_ok=True)
                break
    return True

"""Where an iterator would stand, had a rerun not skipped the calls of `fit` that read it."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class _Account:
    iterator: Iterator[object]
    skipped: int
    read: int
    restarts: bool = False


class SkippedBatches:
    """An iterator's skipped batches are dropped only if a later call reads from it."""

    def __init__(self) -> None:
        self._accounts: dict[int, _Account] = {}
        self._unread = 0  # Of all iterators, forgotten ones included, since the last warning.

    def add(self, loader: object, skipped: int, read: int, ended: bool) -> None:
        """Note a replayed call, which may have `ended` a pass.

        This run itself has `read` so many batches of the pass that is open.
        """
        # Forget those that the script has let go, with their data. Few take a weak reference.
        held = {key: a for key, a in self._accounts.items() if sys.getrefcount(a.iterator) > 2}
        if isinstance(loader, Iterator):
            account = held.setdefault(id(loader), _Account(loader, 0, read))
            account.skipped += skipped
            # If it is read again after its end, its own `__iter__` starts it afresh.
            account.restarts |= ended and inspect.isfunction(type(loader).__iter__)
            self._unread += skipped
        self._accounts = held

    def take(self, loader: object, done: int) -> int:
        """How many batches to drop from `loader`, when `done` of its pass have been trained on."""
        account = self._accounts.pop(id(loader), None)
        self._unread -= account.skipped if account else 0
        if self._unread > 0 and isinstance(loader, Iterator):
            warnings.warn(
                f"Resuming skipped {self._unread:,} batches of the iterators of earlier calls of "
                "fit, without reading them. If this call's iterator continues one of those, as "
                "islice(stream, n) does, it repeats their batches. In that case give each call the "
                "stream itself: fit(stream, steps=n).",
                stacklevel=2,
            )
            self._unread = 0
        if account is None or account.restarts:
            return done
        return max(account.skipped, done - account.read)

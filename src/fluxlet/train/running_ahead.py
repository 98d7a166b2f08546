"""Keeping a GPU busy: the host copies batches early, and reads results some steps late.

A model anywhere but on the first CPU device is treated so, which lets CPUs test it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from fluxlet.core import Buffer, Param

Item = TypeVar("Item")

LAG = 8
"""A result is read this many steps late, so the device still has work while the host waits."""


def is_remote(param: Param) -> bool:
    """Whether batches must be copied to reach `param`, and its results to be read."""
    devices: Any = param.sharding.device_set
    first, *others = devices
    return bool(others) or first.platform != "cpu" or first != jax.local_devices(backend="cpu")[0]


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """`items`, each given once the next has been taken. An error waits for its own turn."""
    waiting: deque[Item] = deque()
    try:
        for item in items:
            waiting.append(item)
            if len(waiting) > 1:
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    yield from waiting


class LateChecks:
    """Checks of Buffers as they were `LAG` steps ago. Every process makes them at the same step."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[int, jax.Array, Callable[[np.ndarray], object]]] = deque()

    def add(self, count: int, buffer: Buffer, check: Callable[[np.ndarray], object]) -> None:
        """After the step numbered `count`: keep `buffer`'s array for `check`."""
        self.waiting.append((count + LAG, buffer.value, check))

    def run(self, count: int) -> None:
        """Make the checks that are due."""
        while self.waiting and self.waiting[0][0] <= count:
            _, array, check = self.waiting.popleft()
            check(np.asarray(array))

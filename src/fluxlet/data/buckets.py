"""Orders in which each batch holds observations of like size."""

import math
import zlib
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from fluxlet.data.collate import Observation
from fluxlet.data.randomness import bucket_rng, permutation, with_fixed_rng
from fluxlet.data.sources import Source

# Sizes are blurred by this fraction either way, so that neighbours meet in new batches each epoch.
_BLUR = 0.05
_READ_AT_ONCE = 64


class Buckets:
    """Measures each observation once, with `size_of`, and orders them by the result."""

    def __init__(self, size_of: Callable[[Observation], float]) -> None:
        if not callable(size_of):
            raise TypeError(f"bucket_by must be a function of an observation; got {size_of!r}.")
        self.size_of = size_of
        self._sizes = np.empty(0)

    def checksum(self, source: Source) -> int:
        """A positive number that changes with the sizes, and so with the batches."""
        return zlib.crc32(self._measured(source).astype("<f8").tobytes()) % (2**31 - 1) + 1

    def ascending(self, source: Source, count: int) -> np.ndarray:
        """The first `count` observations, from the smallest to the largest."""
        return np.argsort(self._measured(source)[:count], kind="stable")

    def shuffled(self, source: Source, batch_size: int, seed: int, epoch: int) -> np.ndarray:
        """Whole batches of like sizes in a random order, and then the observations left over."""
        order, random = permutation(len(source), seed, epoch), bucket_rng(seed, epoch)
        # Those left over are chosen before sorting, or `partial=False` would drop the largest.
        whole, rest = np.split(order, [len(order) - len(order) % batch_size])
        blurred = self._measured(source)[whole] * random.uniform(1 - _BLUR, 1 + _BLUR, len(whole))
        batches = whole[np.argsort(blurred, kind="stable")].reshape(-1, batch_size)
        return np.concatenate([random.permutation(batches).ravel(), rest])

    def _measured(self, source: Source) -> np.ndarray:
        if len(self._sizes) != len(source):
            self._sizes = with_fixed_rng(self._measure, source)
        return self._sizes

    def _measure(self, source: Source) -> np.ndarray:
        sizes = np.empty(len(source))
        for start in range(0, len(source), _READ_AT_ONCE):
            indices = np.arange(start, min(start + _READ_AT_ONCE, len(source)))
            for index, observation in zip(indices, source.observations(indices), strict=True):
                sizes[index] = _checked_size(self.size_of(observation), int(index))
        return sizes


def _checked_size(size: Any, index: int) -> float:
    is_number = isinstance(size, Real) or getattr(size, "shape", None) == ()
    if not is_number or not math.isfinite(size):
        raise ValueError(
            f"bucket_by must give one finite number, such as a length; for observation {index} "
            f"it gave {size!r}."
        )
    return float(size)

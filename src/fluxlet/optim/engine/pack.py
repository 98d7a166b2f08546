"""Keeping the state of small Params in one array, since each array adds to a program's start.

Checkpoints and `Optimizer.state` still see a Buffer for each moment: a live view of its part.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from fluxlet.core import Buffer, as_array
from fluxlet.core.arrays import from_host, placement
from fluxlet.core.handles.part import Part
from fluxlet.ops.kernels.in_place import Packed

# In numbers. Loading a part copies the whole pack, so that stays small.
_LARGEST_PART, _LARGEST_PACK = 1 << 14, 1 << 18
# Parts begin on cache lines of their own, which threads then do not share.
_ALIGNMENT = 16


def packed(buffers: Sequence[Buffer]) -> list[Buffer]:
    """`buffers`, of float32 on one device, with a `Part` of one new pack for each small one."""
    starts, size = {}, 0
    for k, buffer in enumerate(buffers):
        if 0 < buffer.size <= _LARGEST_PART and size + buffer.size <= _LARGEST_PACK:
            starts[k], size = size, size + math.ceil(buffer.size / _ALIGNMENT) * _ALIGNMENT
    if len(starts) < 2:
        return list(buffers)
    numbers = np.zeros(size, np.float32)
    for k, start in starts.items():
        numbers[start : start + buffers[k].size] = np.ravel(array := buffers[k].value)
    pack = Buffer(from_host(numbers, np.float32, placement(array)))
    return [Part(pack, starts[k], b.shape) if k in starts else b for k, b in enumerate(buffers)]


class InPlace:
    """Gives a kernel some weights with their state, as `old`, and stores what it returns."""

    def __init__(self, weights: Sequence[Array], buffers: Sequence[Sequence[Buffer]]) -> None:
        self._buffers = buffers
        packs = (b.pack for own in buffers for b in own if isinstance(b, Part))
        self._pack = next(packs, None)
        self.old = Packed(
            [[x, *map(self._read, own)] for x, own in zip(weights, buffers, strict=True)],
            None if self._pack is None else self._pack.value,
        )

    def write(self, new: Packed) -> list[Any]:
        """Store the `new` state, and return the new weights."""
        if self._pack is not None:
            self._pack.set_value(new.pack)  # type: ignore[arg-type]
        for own, (_, *arrays) in zip(self._buffers, new.arrays, strict=True):
            for buffer, array in zip(own, arrays, strict=True):
                if not isinstance(array, int):
                    buffer.set_value(array)
        return [weight for weight, *_ in new.arrays]

    def _read(self, buffer: Buffer) -> Array | int:
        in_pack = isinstance(buffer, Part) and buffer.pack is self._pack
        return buffer.start if in_pack else as_array(buffer)  # type: ignore[attr-defined]

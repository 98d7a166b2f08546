"""Small messages between processes, outside the step. Every process must make the same calls."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import multihost_utils


def gather(numbers: Sequence[int]) -> np.ndarray:
    """A row of `numbers`, each below 2³², from every process."""
    return multihost_utils.process_allgather(np.array(numbers, np.uint32))


def same_everywhere(number: int) -> bool:
    """Whether every process has this `number`."""
    return len(np.unique(gather([number]))) == 1


def array_of_main(array: np.ndarray) -> np.ndarray:
    """Process 0's `array`, which has the same shape and dtype in all. Every bit is kept."""
    if array.size == 0:
        return array
    sent = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    received = np.asarray(multihost_utils.broadcast_one_to_all(sent), np.uint8)
    return received.view(array.dtype).reshape(array.shape)


def value_of_main(value: Any) -> Any:
    """Process 0's `value`, which is anything that JSON holds."""
    text = json.dumps(value).encode()
    padded = text.ljust(int(gather([len(text)]).max()))
    return json.loads(array_of_main(np.frombuffer(padded, np.uint8)).tobytes())


def concatenate(part: Any, sizes: np.ndarray) -> np.ndarray:
    """The rows of every process's `part`, in order; `sizes` says how many each has."""
    part = np.asarray(part)
    padding = [(0, sizes.max() - len(part))] + [(0, 0)] * (part.ndim - 1)
    parts = multihost_utils.process_allgather(np.pad(part, padding))
    return np.concatenate([rows[:size] for rows, size in zip(parts, sizes, strict=True)])

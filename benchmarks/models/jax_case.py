"""How a JAX program is waited for, and its memory read."""

from collections.abc import Callable
from typing import Any

import jax

from benchmarks.worker import Case


def jax_case(step: Callable[[], Any], parameters: int, device: jax.Device) -> Case:
    case = Case(step, jax.block_until_ready, parameters)
    if device.platform != "cpu":
        case.peak_bytes = lambda: device.memory_stats()["peak_bytes_in_use"]
    return case

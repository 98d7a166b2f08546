"""Noticing that a traced function drew from the global state of `numpy.random` or `random`."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from fluxlet.core.tracing.dependencies import Watch


@contextmanager
def refusing_global_draws(*roots: object) -> Iterator[list[object]]:
    """Raise after the block if code that `roots` lead to drew in it. The block may add roots."""
    before, suspects = _states(), list(roots)
    yield suspects
    if drawn := {module for module, state in _states().items() if state != before[module]}:
        # A loader's threads may draw meanwhile, so only a module that the code names counts.
        watch = Watch()
        watch.add("", suspects)
        watch.complete()
        for module in drawn & watch.random_modules:
            raise TypeError(
                f"A traced function drew from {module.__name__}, and would repeat those numbers "
                "for every call, iteration and example. Draw with jax.random and fl.next_key(), "
                "or pass the numbers as an argument."
            )


def _states() -> dict[ModuleType, bytes]:
    states = {np.random: np.random.get_state(legacy=False), random: random.getstate()}
    return {module: pickle.dumps(state) for module, state in states.items()}

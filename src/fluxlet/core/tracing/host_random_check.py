"""Noticing that a traced function drew from one of NumPy's or `random`'s generators."""

import pickle
import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from fluxlet.core.model.module import Module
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


class Generators:
    """The generators within a function's reach, and their states before it could draw from them."""

    def __init__(self, watch: Watch) -> None:
        self._before: dict[int, tuple[object, object]] = {}
        self._layers = weakref.WeakValueDictionary[int, Module]()
        self._add(watch)

    def note(self, holder: object, name: str | None) -> None:
        """Take in what the function is about to use, which the watch may not have reached."""
        if name or id(holder) not in self._layers:
            watch = Watch()
            watch.add("", getattr(holder, name, None) if name else holder)
            watch.complete()
            self._add(watch)

    def refuse_draws(self, watch: Watch) -> None:
        for position, generator in watch.generators.items():
            if self._before.get(id(generator), (None, None))[1] != _state(generator):
                raise TypeError(
                    f"{watch.label(position)} is a {type(generator).__name__}, whose numbers would "
                    "be compiled in as constants. Draw with jax.random and fl.next_key() instead."
                )

    def _add(self, watch: Watch) -> None:
        self._layers.update({id(m): m for m in watch.members if isinstance(m, Module)})
        for generator in watch.generators.values():
            self._before.setdefault(id(generator), (generator, _state(generator)))


def _state(generator: object) -> object:
    if isinstance(generator, random.SystemRandom):
        return object()  # It has no state that could show that it was left alone.
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)


def _states() -> dict[ModuleType, bytes]:
    states = {np.random: np.random.get_state(legacy=False), random: random.getstate()}
    return {module: pickle.dumps(state) for module, state in states.items()}

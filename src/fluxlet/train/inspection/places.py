"""Tracing a step so that the name of each operation tells which layer it belongs to.

The paths that `fl.jit` puts in those names cannot be read back: a teacher has its student's, a
plain function has none, and a layer may be called `body`, like a part of a loop.
"""

import functools
import re
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import jax

from fluxlet.core import Module, following_calls
from fluxlet.core.compiler.rehearsal import Rehearsal
from fluxlet.core.handles.frames import current_frame
from fluxlet.core.model.printing import value_text
from fluxlet.train.loss_scale import LossScale
from fluxlet.train.nonfinite import Guard
from fluxlet.train.parallel.single_device import Strategy
from fluxlet.train.unread_text import BatchJit
from fluxlet.tree import Tree

MODEL, LOSS, OPTIMISER = "(model)", "(loss)", "(optimiser)"
"""The paths of work outside the layers: the root's own code, the loss function, the update."""

_SCOPE = "fluxlet_layer_"
_NUMBERS = re.compile(rf"{_SCOPE}(\d+)")


class Step(Protocol):
    """The parts of a Trainer's step that are needed to look inside it."""

    model: Tree
    train: BatchJit
    strategy: Strategy
    guard: Guard
    scale: LossScale | None


class Place(NamedTuple):
    """Where in a step an operation is."""

    path: str
    stage: Literal["forward", "backward", "update"]


class Layers:
    """Numbers the layers of `model` as they are called.

    Attributes:
        titles: The call that built each, by path, in the order of their first calls.
    """

    def __init__(self, model: Tree) -> None:
        self.titles: dict[str, str] = {}
        self._model, self._depth = model, 0

    def place_of(self, name: str) -> Place:
        """For the name of an operation, in a jaxpr or in XLA's program."""
        numbers = _NUMBERS.findall(name)
        if not numbers and "jvp(" not in name:
            return Place(OPTIMISER, "update")
        path = list(self.titles)[int(numbers[-1])] if numbers else LOSS
        return Place(path, "backward" if "transpose(" in name else "forward")

    def numbering(self, function: Callable[..., Tree], /, *batch: Tree) -> Tree:
        with following_calls(self._model, self._in_scope):
            return function(*batch)

    def _in_scope(self, paths: list[str], layer: Tree, run: Callable[[], Tree]) -> Tree:
        if not paths and (self._depth or not isinstance(layer, Module)):
            return run()  # It counts as a part of its caller.
        path = (paths[0] or MODEL) if paths else f"(another {type(layer).__name__})"
        if path not in self.titles:
            self.titles[path] = value_text(layer)
        self._depth += 1
        try:
            with jax.named_scope(f"{_SCOPE}{list(self.titles).index(path)}"):
                return run()
        finally:
            self._depth -= 1


class StepRehearsal(BatchJit, Rehearsal):
    """A Trainer's step, with its layers numbered, which trains nothing."""


def rehearsal_of(step: Step) -> tuple[StepRehearsal, Layers]:
    if current_frame():
        raise TypeError("A Trainer's step cannot be inspected from inside a transform.")
    layers = Layers(step.model)
    function = functools.partial(layers.numbering, step.train.function)
    return StepRehearsal(function, name="Trainer.step"), layers

"""Noticing the layers that a gradient puts in train mode, though it is not training them."""

import warnings
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import cast

from fluxlet.core.handles import frames
from fluxlet.core.handles.frames import Cell, Frame
from fluxlet.core.handles.handle import handles
from fluxlet.core.handles.param import Param
from fluxlet.core.model.modes import checked_training, mode, unpinned_buffers
from fluxlet.core.model.module import Module, automatic_mode, modules, training_listener
from fluxlet.core.model.params import Params
from fluxlet.tree import Tree


class _Unstated(int):
    def __repr__(self) -> str:
        return "True"


UNSTATED = cast(bool, _Unstated(True))
"""The default of `training`: true, but not because the caller said so."""

_Layers = weakref.WeakValueDictionary[int, Module]


class ModeCheck:
    """Sets the mode of one gradient. A layer that trains outside its tree is called a stray.

    Strays are handed to the enclosing gradient, if there is one, and the outermost warns of them.
    """

    def __init__(self, training: bool, wrt: Tree, *, inside_training: bool) -> None:
        """`inside_training` says that an enclosing gradient differentiates Params."""
        self._wrt, self._outer = wrt, training_listener.get()
        self._training = training is UNSTATED or checked_training(training)
        stated_outside = self._outer is None and (inside_training or automatic_mode.get())
        self._is_stated = training is not UNSTATED or stated_outside
        # Weakly, so that the copies that a loss makes and drops are forgotten.
        self._trained, self._called = _Layers(), _Layers()

    @contextmanager
    def running(self) -> Iterator[None]:
        listener = None if self._is_stated else self._note_training
        with mode(self._training, listener), frames.listening(self._note_call):
            yield

    def settle(self, frame: Frame, differentiated: Collection[Cell]) -> None:
        """Deal with the strays. Without a Param to train, `frame` forgets their statistics."""
        strays = self._strays(frame, differentiated)
        if self._outer:
            for layer in strays:
                self._outer(layer)
        elif strays and differentiated:
            _warn(
                f"In train mode, but not in the tree being differentiated: {self._paths(strays)}. "
                "Pin a fixed model, such as a teacher, with fl.testmode(model). If it should "
                "train, as in a GAN, use fl.trainmode(model) or give fl.gradient training=True."
            )
        elif strays:
            for buffer in set().union(*map(unpinned_buffers, strays)):
                frame.written.pop(buffer, None)
            _warn(
                f"In train mode, in a gradient that trains no Param: {self._paths(strays)}. No "
                "statistics were stored. For the model as it predicts, as in a saliency map, give "
                "fl.gradient training=False; to train and store statistics, training=True."
            )

    def _note_training(self, layer: Module) -> None:
        self._trained[id(layer)] = layer

    def _note_call(self, layer: object, _name: str | None) -> None:
        if isinstance(layer, Module):
            self._called[id(layer)] = layer

    def _strays(self, frame: Frame, differentiated: Collection[Cell]) -> list[Module]:
        if not self._trained:
            return []
        own = set(map(id, modules(self._wrt).values()))
        others = [layer for key, layer in self._trained.items() if key not in own]
        strays = [m for m in others if all(h.base._born < frame.born for h in handles(m))]
        return self._apart(strays, differentiated) if isinstance(self._wrt, Params) else strays

    def _apart(self, layers: list[Module], differentiated: Collection[Cell]) -> list[Module]:
        """With only Params given, a layer is judged by the Params of the models that hold it."""
        training: set[int] = set()
        fixed: set[int] = set()
        for key, model in list(self._called.items()) if layers else ():
            if key not in training and (
                held := {h for h in handles(model) if isinstance(h, Param)}
            ):
                group = fixed if held.isdisjoint(differentiated) else training
                group.update(map(id, modules(model).values()))
        return [layer for layer in layers if id(layer) in fixed and id(layer) not in training]

    def _places(self, layer: Module) -> Iterator[tuple[Module, str]]:
        """The called models that hold `layer`, outermost first, each with its path in them."""
        for model in list(self._called.values()):
            yield from ((model, path) for path, m in modules(model).items() if m is layer)

    def _paths(self, strays: list[Module]) -> str:
        def named(layer: Module) -> str:
            model, path = next(self._places(layer), (layer, ""))
            return type(layer).__name__ + f" at {path} of a {type(model).__name__}" * bool(path)

        more = f" and {len(strays) - 3} more" * (len(strays) > 3)
        return ", ".join(map(named, strays[:3])) + more


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=7)

"""Following the calls of a model's layers, each under the path by which it was reached."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from fluxlet.core.contexts import set_to
from fluxlet.core.model.module import Module, call_plainly, observer
from fluxlet.core.model.selection import ancestry, every_route
from fluxlet.core.types import Function
from fluxlet.tree import Key, Tree, Visit

Around = Callable[[list[str], Tree, Callable[[], Tree]], Tree]
"""Takes a layer's paths, the layer, and a function that makes the call; gives the call's result."""


class Slot(NamedTuple):
    """A place in a container's list or dict, and the layer in it, which may be a plain function."""

    holder: Tree
    key: Key
    layer: Function


def in_slots(holder: Tree, layers: Sequence[Function]) -> Sequence[Function]:
    """The `layers` of a list or dict, as callables that tell any observer of their places."""
    if (observe := observer.get()) is None:
        return layers

    def call(slot: Slot, /, *args: object, **kwargs: object) -> Tree:
        return observe(slot, lambda _, /, *a, **k: slot.layer(*a, **k), args, kwargs)

    keys = list(holder if isinstance(holder, Mapping) else range(len(holder)))
    if [id(holder[key]) for key in keys] != list(map(id, layers)):  # A subclass chose others.
        return layers
    return [functools.partial(call, Slot(holder, key, holder[key])) for key in keys]


def following_calls(model: Tree, around: Around) -> AbstractContextManager[None]:
    """A block in which `around` makes each call of a layer.

    A layer outside `model` has no paths. One has several if it is tied, and its caller holds it
    under each of them.
    """
    routes, outer = _Routes(model), observer.get() or call_plainly
    running: list[list[str]] = []

    def observe(
        layer: Module | Slot, call: Function, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tree:
        run, paths = functools.partial(outer, layer, call, args, kwargs), routes.to(layer, running)
        if paths and running and paths == running[-1]:  # The layer in a slot, or its base class.
            return run()
        running.append(paths)
        try:
            return around(paths, layer.layer if isinstance(layer, Slot) else layer, run)
        finally:
            running.pop()

    return set_to(observer, observe)


class _Routes:
    """Every path to each Module and each slot of a model."""

    def __init__(self, model: Tree) -> None:
        self._visits: dict[Hashable, list[Visit]] = collections.defaultdict(list)
        for visit in every_route(model):
            if isinstance(visit.node, Module):
                self._visits[id(visit.node)].append(visit)
            if visit.parent and callable(visit.node):
                self._visits[id(visit.parent.node), visit.key].append(visit)

    def to(self, layer: Module | Slot, running: Sequence[list[str]]) -> list[str]:
        """The most direct paths from the innermost of the `running` layers that holds `layer`."""
        key = (id(layer.holder), layer.key) if isinstance(layer, Slot) else id(layer)
        visits = self._visits.get(key, [])
        for callers in reversed(running) if len(visits) > 1 else ():
            if held := [v for v in visits if any(a.path in callers for a in ancestry(v))]:
                visits = held
                break
        depths = [sum(isinstance(a.node, Module) for a in ancestry(v)) for v in visits]
        return [v.path for v, depth in zip(visits, depths, strict=True) if depth == min(depths)]

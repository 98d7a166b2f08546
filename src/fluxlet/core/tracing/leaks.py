"""Refusing traced values that outlive their transform."""

import gc
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fluxlet._jax_internals import Tracer
from fluxlet.core.handles import frames
from fluxlet.core.handles.handle import Handle
from fluxlet.core.model.module import Module, restore_attributes
from fluxlet.tree import Key, Tree
from fluxlet.tree.nodes import split
from fluxlet.tree.traversal import SCALARS


def leak_error(place: str) -> ValueError:
    return ValueError(
        f"A compiled or transformed function stored a traced value in {place}, where it would "
        "never be updated. Return it, or make an fl.Buffer beforehand and call its set_value."
    )


@contextmanager
def refusing_leaks() -> Iterator[None]:
    """If the block leaves a traced value in a layer that it uses, take it out again and raise."""
    if frames.is_being_staged():  # The transform outside will look.
        yield
        return
    layers = _UsedLayers()
    try:
        with frames.listening(layers.note):
            yield
    except BaseException:
        layers.repair()
        raise
    if layers.leaks():
        gc.collect()  # A layer that the block made and dropped may hold what it likes.
        if places := layers.repair():
            raise leak_error(places[0])


class _Held(NamedTuple):
    """A traced value, and where a layer holds it."""

    path: str
    container: Tree
    key: Key
    value: object


class _UsedLayers:
    """The layers that are called or edited, and what each held before that."""

    def __init__(self) -> None:
        self._layers = weakref.WeakValueDictionary[int, Module]()
        self._before: dict[int, tuple[dict[str, object], list[_Held]]] = {}
        self._guards: list[weakref.ref[Module]] = []

    def note(self, layer: object, _name: str | None) -> None:
        if isinstance(layer, Module) and id(layer) not in self._layers:
            key, attributes, before = id(layer), vars(layer).copy(), self._before
            self._layers[key] = layer
            before[key] = attributes, list(_traced_in(attributes, "", set()))
            # Or the record of a dropped layer would keep its children alive.
            self._guards.append(weakref.ref(layer, lambda _: before.pop(key, None)))

    def leaks(self) -> list[tuple[Module, _Held]]:
        return [
            (layer, held)
            for key, layer in list(self._layers.items())
            for held in _traced_in(vars(layer), type(layer).__name__, set())
            if not any(held.value is old.value for old in self._before[key][1])
        ]

    def repair(self) -> list[str]:
        """Take out the leaks, and say where they were."""
        leaks = self.leaks()
        for _, held in reversed(leaks):
            if isinstance(held.container, list | dict):
                del held.container[held.key]  # type: ignore[arg-type]
        for layer, _ in leaks:
            restore_attributes(layer, self._before[id(layer)][0])
        return [held.path for _, held in leaks]


def _traced_in(node: Tree, path: str, seen: set[int]) -> Iterator[_Held]:
    """The traced values under `node`, short of other Modules."""
    if id(node) in seen or not (parts := split(node)):
        return
    seen.add(id(node))
    for key, child in zip(parts.keys, parts.values, strict=True):
        if type(child) in SCALARS or isinstance(child, Module):
            continue
        if isinstance(child.base._array if isinstance(child, Handle) else child, Tracer):
            yield _Held(f"{path}.{key}", node, key, child)
        else:
            yield from _traced_in(child, f"{path}.{key}", seen)

"""Putting each layer's path into the metadata of the operations that it traces.

Profilers and XLA's dumps then show which layer an operation came from.
"""

import contextvars
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import jax

from fluxlet.core.contexts import set_to
from fluxlet.tree import Tree, walk

Result = TypeVar("Result")

layer_paths = contextvars.ContextVar[dict[int, str] | None]("layer_paths", default=None)
"""The path of each layer by its id. None while nothing is being compiled."""


def naming_layers(models: Iterable[Tree]) -> AbstractContextManager[None]:
    """A block in which a layer's path starts at the first of `models` that holds it."""
    paths: dict[int, str] = {}
    for model in models:
        if id(model) not in paths:
            paths = _paths_in(model) | paths
    return set_to(layer_paths, (layer_paths.get() or {}) | paths)


def call_under_path(layer: object, call: Callable[[], Result]) -> Result:
    """Inside `naming_layers`. A layer that is in none of its models counts as a model itself."""
    path = (layer_paths.get() or {}).get(id(layer))
    if path == "":
        return call()
    with naming_layers([layer]) if path is None else jax.named_scope(path):
        return call()


def _paths_in(model: Tree) -> dict[int, str]:
    with suppress(ValueError):  # A tree with a cycle has no paths, but it can be called.
        return {id(v.node): v.path for v in walk(model) if v.first and callable(v.node)}
    return {id(model): ""}

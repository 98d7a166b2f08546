"""Training and testing modes, and freezing: the flags that can be set on a subtree."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypedDict

import numpy as np

from fluxlet.core.contexts import set_to
from fluxlet.core.handles.handle import Handle, handles
from fluxlet.core.handles.locking import atomic
from fluxlet.core.handles.param import Buffer, Param
from fluxlet.core.handles.random import holds_numbers
from fluxlet.core.model.module import (
    Module,
    TrainingListener,
    automatic_mode,
    modules,
    training_listener,
)
from fluxlet.core.model.paths import Names
from fluxlet.tree import Tree, TreeT, walk


class Flags(TypedDict):
    """The paths of a tree's frozen handles, and its pinned modes by path."""

    frozen: list[str]
    modes: dict[str, bool]


@contextmanager
def mode(training: bool, listener: TrainingListener | None = None) -> Iterator[None]:
    """Set the automatic mode inside the block. `listener` is told of each layer that follows it."""
    with set_to(automatic_mode, checked_training(training)), set_to(training_listener, listener):
        yield


def checked_training(training: object) -> bool:
    if not isinstance(training, bool | np.bool_):
        raise TypeError(f"training must be True or False; got {training!r}.")
    return bool(training)


def trainmode(tree: TreeT, mode: bool | str | None = True) -> TreeT:
    """Pin every Module in `tree` to train mode, in place, and return `tree`.

    `False` pins test mode. `"auto"` or `None` restores the default: training inside a gradient
    computation and testing elsewhere.
    """
    return _pin_all(tree, _checked_mode(mode))


def testmode(tree: TreeT, mode: bool | str | None = True) -> TreeT:  # noqa: PT028
    """Pin every Module in `tree` to test mode, in place, and return `tree`.

    `False` pins train mode, and `"auto"` or `None` restores the default.

    ```pycon
    >>> dropout = fl.testmode(nn.Dropout(0.5))
    >>> fl.gradient(lambda x: dropout(x).sum(), jnp.ones(3)).tolist()
    [1.0, 1.0, 1.0]

    ```
    """
    testing = _checked_mode(mode)
    return _pin_all(tree, None if testing is None else not testing)


testmode.__test__ = False  # type: ignore[attr-defined]  # Or pytest collects it where imported.


def freeze(tree: TreeT) -> TreeT:
    """Stop training every Param in `tree`, in place, and return `tree`.

    Its normalisation layers then use and keep their running statistics, unless pinned to train
    mode.
    """
    return _freeze_all(tree, True)


def unfreeze(tree: TreeT) -> TreeT:
    """Train every Param in `tree` again, and return `tree`."""
    return _freeze_all(tree, False)


def uses_batch_statistics(layer: Module) -> bool:
    """Whether a normalisation layer should use its batch's statistics and update its own."""
    if layer._pinned is not None or not automatic_mode.get():
        return layer.training
    own = handles(layer)
    deciding = [handle for handle in own if isinstance(handle, Param)] or own
    return not (deciding and all(handle.frozen for handle in deciding)) and layer.training


def unpinned_buffers(layer: Module) -> set[Buffer]:
    """The Buffers under `layer`, apart from random state and those of layers with a pinned mode."""
    visits = walk(layer, lambda node: isinstance(node, Module) and node._pinned is not None)
    return {v.node for v in visits if isinstance(v.node, Buffer) and holds_numbers(v.node)}


def flags(tree: Tree) -> Flags:
    """The paths of the frozen handles in `tree`, and its pinned modes, as plain data."""
    pinned = {path: m._pinned for path, m in modules(tree).items() if m._pinned is not None}
    frozen = [path for path, handle in Names(tree).handles.items() if handle.frozen]
    return {"frozen": frozen, "modes": pinned}


def load_flags(tree: Tree, saved: Flags) -> None:
    """Make `flags(tree)` equal `saved`; or raise, and change nothing."""
    names, layers, modes = Names(tree), modules(tree), saved["modes"]
    found = {path: names.find(path) for path in saved["frozen"]}
    unknown = [path for path, handle in found.items() if handle is None]
    if unknown := unknown + [path for path in modes if path not in layers]:
        raise ValueError(f"There are flags for {', '.join(unknown)}, which this model lacks.")
    pins = {path: _checked_mode(modes.get(path)) for path in layers}
    frozen = {handle.base for handle in found.values() if handle is not None}
    with atomic():
        for handle in names.handles.values():
            handle.base._set_frozen(handle.base in frozen)
        for path, layer in layers.items():
            _pin(layer, pins[path])


def _checked_mode(mode: object) -> bool | None:
    if isinstance(mode, bool | np.bool_):
        return bool(mode)
    if mode is None or (isinstance(mode, str) and mode == "auto"):
        return None
    raise ValueError(f'A mode is True, False, "auto" or None; got {mode!r}.')


def _pin_all(tree: TreeT, training: bool | None) -> TreeT:
    for visit in walk(tree):
        if isinstance(visit.node, Module):
            _pin(visit.node, training)
    return tree


def _pin(module: Module, training: bool | None) -> None:
    if training is None:
        vars(module).pop("_pinned", None)
    else:
        vars(module)["_pinned"] = training


def _freeze_all(tree: TreeT, frozen: bool) -> TreeT:
    if isinstance(tree, Iterator):
        raise TypeError("Expected a tree; got an iterator. Make a list of it first.")
    found: list[Handle] = handles(tree)
    if not found and hasattr(tree, "dtype"):
        raise TypeError("A bare array cannot be frozen; pass the fl.Param that holds it.")
    with atomic():
        for handle in found:
            handle._set_frozen(frozen)
    return tree

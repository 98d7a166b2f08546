"""A tree's Params, Buffers and random state, by path."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.handles.handle import Handle, assign, can_hold
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.handles.param import load_fault
from fluxlet.core.handles.random import STREAM, RandomStream
from fluxlet.core.model.paths import Names
from fluxlet.core.types import ArrayLike, Shaped
from fluxlet.tree import Tree, TreeT


def state(tree: Tree) -> dict[str, jax.Array]:
    """The Params, Buffers and random state of `tree` by path, as they all were at one moment.

    A tie appears once, under its first path.
    """
    named = Names(tree).handles
    with LOCK:
        return {path: handle.value for path, handle in named.items()}


def load_state(tree: TreeT, mapping: Mapping[str, ArrayLike], strict: bool = True) -> TreeT:
    """Fill `tree` in place from what `fl.state` gave, and return it.

    Any one name of a tie fills it; if several are given, they must agree. An error lists each
    missing, extra and mismatched name, and leaves `tree` as it was. `strict=False` lets names be
    missing or extra.

    ```pycon
    >>> source, target = nn.Dense(2, 2), nn.Dense(2, 2)
    >>> bool((fl.load_state(target, fl.state(source)).weight == source.weight.value).all())
    True

    ```
    """
    if not isinstance(mapping, Mapping):
        raise TypeError(f"Expected a mapping from paths to arrays; got {type(mapping).__name__}.")
    arrays = {name: _with_shape(value) for name, value in mapping.items()}
    match = match_state(tree, arrays)
    if not strict:
        match.missing, match.extra = [], []
    if problems := match.problems():
        raise ValueError(f"The state does not fit the model:\n{problems}")
    for handle, names in match.found.items():
        _check_tie(names, arrays)
        if fault := load_fault(handle, functools.partial(arrays.__getitem__, name := names[0][0])):
            raise ValueError(f"The state does not fit: {name} {fault}")
    assign({names[0][1]: arrays[names[0][0]] for names in match.found.values()})
    return tree


@dataclass
class Match:
    """How the names of a mapping line up with a tree."""

    found: dict[Handle, list[tuple[str, Handle]]] = field(default_factory=dict)
    """For each handle that can be filled: its names in the mapping, and what stands at each."""
    missing: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)

    def problems(self) -> str:
        """A line for each name that does not line up."""
        return "\n".join(
            [f"  missing: {name}" for name in self.missing]
            + [f"  extra: {name}" for name in self.extra]
            + [f"  mismatched: {name} ({why})" for name, why in self.mismatched.items()]
        )


def match_state(tree: Tree, mapping: Mapping[str, Shaped]) -> Match:
    """Line `mapping` up with `tree`, looking only at the shapes and dtypes of its values."""
    names, match, named = Names(tree), Match(), set()
    for name, value in mapping.items():
        handle = names.find(name) if isinstance(name, str) else None
        if handle is None:
            match.extra += [name] if name != STREAM else []
            continue
        named.add(handle.base)
        if why := _misfit(handle, value):
            match.mismatched[name] = why
        else:
            match.found.setdefault(handle.base, []).append((name, handle))
    match.missing = [
        path
        for path, handle in names.handles.items()
        if handle.base not in named and not isinstance(handle, RandomStream)
    ]
    return match


def _misfit(handle: Handle, value: Shaped) -> str | None:
    # An empty Buffer is a placeholder for state whose size is not known yet.
    if handle._may_resize() and handle.size == 0:
        return None
    if tuple(value.shape) != handle.shape:
        return f"expected shape {handle.shape}, got {tuple(value.shape)}"
    if not can_hold(handle.dtype, value.dtype):
        return f"expected {handle.dtype}, got {value.dtype}"
    return None


def _with_shape(value: ArrayLike) -> jax.Array | np.ndarray:
    if isinstance(value, Handle):
        return value.value
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _check_tie(
    names: list[tuple[str, Handle]], arrays: Mapping[str, jax.Array | np.ndarray]
) -> None:
    def upright(name: str, handle: Handle) -> jax.Array | np.ndarray:
        return arrays[name] if handle is handle.base else arrays[name].T

    for other in names[1:]:
        first, second = upright(*names[0]), upright(*other)
        equal = np.array_equal if isinstance(first, np.ndarray) else jnp.array_equal
        if first is not second and not equal(first, second, equal_nan=True):
            raise ValueError(
                f"{names[0][0]} and {other[0]} are tied in the model, but their values differ."
            )

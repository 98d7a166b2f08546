"""A copy of a model or a function that later training and edits of the original do not reach."""

import contextlib
import functools
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np

from fluxlet.core import Handle, Module, testmode
from fluxlet.core.arrays import private_copy
from fluxlet.core.handles.handle import copy_with
from fluxlet.core.tracing import bytecode
from fluxlet.tree.nodes import attributes, split


class Copier:
    """Copies trees, keeping ties, with each Module pinned to test mode.

    A copied handle shares its array, which never changes. A function that refers to weights is
    made anew, around copies of the variables and globals that it reads. Other objects are shared.
    """

    def __init__(self) -> None:
        self.made: list[object] = []
        self._copies: dict[int, tuple[object, object]] = {}

    def __call__(self, x: Any) -> Any:
        if id(x) not in self._copies:
            self._remember(x, self._copy(x))
        return self._copies[id(x)][1]

    def _remember(self, x: object, copy: Any) -> Any:
        if copy is not x and id(x) not in self._copies:
            self.made.append(copy)
        self._copies[id(x)] = x, copy
        return copy

    def _copy(self, x: Any) -> object:
        if isinstance(x, Handle):
            return copy_with(x, x.value) if x.base is x else self(x.base).T
        if isinstance(x, jax.Array):
            return private_copy(x)  # Its owner may donate it.
        if isinstance(x, np.ndarray):
            return _read_only(x.copy())
        if isinstance(x, Module):
            return self._module(x)
        if parts := split(x):
            return parts.build(list(map(self, parts.values)))
        if not _leads_to_weights(x):
            return x
        if isinstance(x, MethodType):
            return MethodType(self(x.__func__), self(x.__self__))
        if isinstance(x, functools.partial):
            return functools.partial(self(x.func), *self(x.args), **self(x.keywords))
        return self._function(x)

    def _module(self, layer: Module) -> Module:
        # Remembered while it is still empty, since its attributes may lead back to it.
        copy = self._remember(layer, testmode(object.__new__(type(layer))))
        for name, value in attributes(layer).items():
            if name not in vars(copy):
                object.__setattr__(copy, name, self(value))
        return copy

    def _function(self, f: FunctionType) -> FunctionType:
        cells = {name: CellType() for name in f.__code__.co_freevars}
        copy = FunctionType(f.__code__, dict(f.__globals__), closure=tuple(cells.values()))
        self._remember(f, functools.update_wrapper(copy, f))
        for name, value in _variables(f).items():
            cells[name].cell_contents = self._variable(value)
        copy.__globals__.update({name: self._variable(x) for name, x in _globals(f).items()})
        copy.__defaults__, copy.__kwdefaults__ = self(f.__defaults__), self(f.__kwdefaults__)
        vars(copy).update({name: self._variable(x) for name, x in vars(f).items()})
        return copy

    def _variable(self, x: object) -> object:
        """A list without weights, such as a log, stays the one that its owner holds."""
        return self(x) if _leads_to_weights(x) else x


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _leads_to_weights(root: object) -> bool:
    pending, seen = [root], {}
    while pending:
        if isinstance(x := pending.pop(), Module | Handle | jax.Array | np.ndarray):
            return True
        if id(x) not in seen:
            seen[id(x)] = x
            pending += _children(x)
    return False


def _children(x: Any) -> Iterable[object]:
    if isinstance(x, MethodType):
        return x.__func__, x.__self__
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, FunctionType) and not bytecode.is_library(x.__globals__.get("__name__")):
        return *_variables(x).values(), *_globals(x).values(), x.__defaults__, x.__kwdefaults__
    return parts.values if (parts := split(x)) else ()


def _variables(f: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            found[name] = cell.cell_contents
    return found


def _globals(f: FunctionType) -> dict[str, object]:
    table = f.__globals__
    names = bytecode.globals_read(f.__code__) if bytecode.is_users(table.get("__name__")) else ()
    return {name: table[name] for name in names if name in table}

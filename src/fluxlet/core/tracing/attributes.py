"""Which attributes of an object that is not a tree are watched, and what cannot be watched."""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import is_dataclass
from types import ModuleType
from typing import TypeAlias

import jax
import numpy as np

from fluxlet.core.arrays import is_array
from fluxlet.core.model.module import Module
from fluxlet.core.tracing import bytecode
from fluxlet.core.tracing.bytecode import CALLED, COMPUTED_OF_SELF, Names
from fluxlet.core.tracing.snapshot import ABSENT, Snapshot
from fluxlet.tree import Key, Tree
from fluxlet.tree.nodes import attributes, isleaf, slot_names

Children: TypeAlias = Iterable[tuple[Key, object]]

NO_NAMES: Names = frozenset()

# Up to these sizes, comparing at every call costs a few microseconds.
COMPARED_BYTES, _COMPARED_ITEMS = 1 << 16, 1 << 10

_OPERATORS = ("add", "sub", "mul", "truediv", "pow", "matmul")
_IMPLICIT = frozenset(
    f"__{name}__"
    for names in (
        ("getitem", "getattr", "getattribute", "missing", "len", "contains", "get"),
        ("call", "enter", "bool", "int", "index", "float", "array", "jax_array", "lt", "gt"),
        (side + name for name in _OPERATORS for side in ("", "r")),
    )
    for name in names
)
"""The methods that code calls without naming them."""


class NamedAttributes:
    """Looks up names in objects, classes and modules, each once, and notes them in `snapshot`.

    Attributes:
        holders: By id, the plain objects and the classes met so far.
        reflecting: The ids of the objects whose methods read their attributes by computed names.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.holders: dict[int, object] = {}
        self.reflecting: set[int] = set()
        self._snapshot = snapshot
        self._looked_up: dict[int, Names] = {}

    def of(self, x: object, names: Names) -> tuple[Children, Names]:
        """The attributes of `x` that `names` lead to, and the names to look up in those."""
        if isinstance(x, ModuleType):
            tables = [vars(x)] if bytecode.is_users(x.__name__) else []
        elif isinstance(x, type):
            tables = [vars(base) for base in bytecode.users_classes(x)]  # type: ignore[misc]
            if tables:
                self.holders[id(x)] = x
        elif _is_open(x):
            return self._of_instance(x, names)
        else:
            return (), names
        fresh = self._fresh(x, names)
        found = [self.entries(held, [n for n in fresh if _plain(n) in held]) for held in tables]
        return [entry for entries in found for entry in entries], names

    def entries(
        self, table: Mapping[str, object], names: Iterable[str]
    ) -> list[tuple[str, object]]:
        """What `table` holds under `names`, with each method and property as its function."""
        chosen = dict.fromkeys(
            _plain(n) for n in names if _may_mean(n, table.get(_plain(n), ABSENT))
        )
        values = {n: self._snapshot.get(functools.partial(table.get, n, ABSENT)) for n in chosen}
        return [(name, _unbound(value)) for name, value in values.items() if value is not ABSENT]

    def unnamed(self, holder: object) -> list[str]:
        """The public attributes of a plain object or class that are not watched."""
        if isinstance(holder, type) and (issubclass(holder, Module) or is_dataclass(holder)):
            return []
        named = self._looked_up.get(id(holder), NO_NAMES)
        return [name for name in _settings_of(holder) if name not in named and name[:1] != "_"]

    def _of_instance(self, x: Tree, names: Names) -> tuple[Children, Names]:
        cls, is_small = x.__class__, not _is_data_set(x)
        implicit = _IMPLICIT if is_small else NO_NAMES
        names = bytecode.with_methods(cls, names - {COMPUTED_OF_SELF}, implicit)
        if COMPUTED_OF_SELF in names:
            self.reflecting.add(id(x))
        if id(x) not in self._looked_up:
            self._watch_class(x)
        if isleaf(x) and is_small and _is_container(cls):
            names = names.union(_settings_of(x))
        fresh = self._fresh(x, names)
        entries: list[tuple[Key, object]] = [("class", cls)] if fresh else []
        if isleaf(x) or isinstance(x, dict | list):
            entries += self._own_entries(x, fresh)
        return entries, names

    def _watch_class(self, x: object) -> None:
        """Reloading a file gives objects new classes. A snapshot must not keep a Module alive."""
        held = weakref.proxy(x) if isinstance(x, Module) else x
        self._snapshot.get(functools.partial(getattr, held, "__class__"))

    def _own_entries(self, x: Tree, names: list[str]) -> list[tuple[str, object]]:
        own, cls = getattr(x, "__dict__", {}), x.__class__
        if id(x) not in self.holders:
            self.holders[id(x)] = x
            self._snapshot.add(own.keys())  # It may gain an attribute that the code asks for.
        shadowing = [n for n in names if n[:2] != "__" and hasattr(cls, _plain(n))]
        entries = self.entries(own, [*(n for n in names if _plain(n) in own), *shadowing])
        for name in names:
            getter = functools.partial(getattr, x, _plain(name), None)
            if _plain(name) in slot_names(cls) and _may_mean(name, getter()):
                entries.append((_plain(name), self._snapshot.get(getter)))
        return entries

    def _fresh(self, x: object, names: Names) -> list[str]:
        """Those of `names` that have not been looked up in `x` before."""
        before = self._looked_up.get(id(x), NO_NAMES)
        if names is before or names <= before:
            return []
        self._looked_up[id(x)] = names | before if before else names
        return sorted(name for name in names - before if name in _IMPLICIT or name[:2] != "__")


def why_unwatched(x: object) -> str | None:
    """For a leaf whose contents can change unnoticed, what it is and how to hold it instead."""
    kind = type(x).__name__
    if isinstance(x, np.ndarray):
        repair = "pass it as an argument, or hold it in an fl.Buffer or a JAX array"
        return f"a NumPy array of over 64 KiB; {repair}" if x.flags.writeable else None
    if _is_data_set(x):
        return f"a {kind} of over {_COMPARED_ITEMS} items; take what you need from it beforehand"
    if _is_editable_library_object(x):
        return f"a {kind}; copy what you need into a dict or a JAX array"
    return None


def _is_editable_library_object(x: object) -> bool:
    cls = type(x)
    editable = hasattr(cls, "__setitem__") and not isinstance(x, jax.Array)
    return editable and bytecode.is_library(cls.__module__)


def _is_open(x: object) -> bool:
    """Whether the attributes of `x` may be a user's settings."""
    cls = type(x)
    if bytecode.is_users(cls.__module__):
        return not is_array(x)
    is_record = cls.__hash__ in (None, object.__hash__) and hasattr(x, "__dict__")
    is_special = callable(x) or hasattr(cls, "__getitem__")
    return bytecode.is_library(cls.__module__) and is_record and not is_special


def _is_container(cls: type) -> bool:
    """Whether a user's class looks up items or attributes by code of its own."""
    hooks = {"__getitem__", "__getattr__", "__getattribute__"}
    return any(hooks & vars(base).keys() for base in bytecode.users_classes(cls))


def _is_data_set(x: object) -> bool:
    if isinstance(x, Sized) and isleaf(x) and bytecode.is_users(type(x).__module__):
        with suppress(TypeError, NotImplementedError):  # As a stream's `__len__` may raise.
            return len(x) > _COMPARED_ITEMS
    return False


def _settings_of(x: object) -> list[str]:
    """The names of the data that `x` and its classes hold."""
    classes = bytecode.users_classes(x if isinstance(x, type) else type(x))
    shared = [name for base in classes for name, value in vars(base).items() if _is_data(value)]
    return shared if isinstance(x, type) else list(dict.fromkeys([*attributes(x), *shared]))


def _plain(name: str) -> str:
    return name.removesuffix(CALLED)


def _may_mean(name: str, value: object) -> bool:
    """Code that calls `.mean()` cannot mean an attribute `mean` that holds a number."""
    return value is ABSENT or not (name.endswith(CALLED) and _is_data(value))


def _is_data(value: object) -> bool:
    return not (callable(value) or hasattr(type(value), "__get__"))


def _unbound(value: object) -> object:
    if isinstance(value, property):
        return value.fget
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value

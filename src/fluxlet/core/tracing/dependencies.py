"""Everything besides arrays that a function's trace may depend on.

A `Watch` follows trees, closures, and the globals and attributes that users' code names. It gives a
list of tokens, equal for equal structures, and a snapshot that shows quickly when to look again.
"""

import argparse
import collections
import functools
import random
import weakref
from collections.abc import Iterable, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core.arrays import is_array
from fluxlet.core.handles.frames import Cell
from fluxlet.core.handles.handle import Handle
from fluxlet.core.handles.param import Param
from fluxlet.core.model.module import Module, is_reference
from fluxlet.core.tracing import bytecode
from fluxlet.core.tracing.snapshot import Snapshot
from fluxlet.tree import Key, Tree
from fluxlet.tree.nodes import Parts, isleaf, slot_names, split
from fluxlet.tree.traversal import SCALARS

HOST_GENERATORS = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    random.Random,
)
# NumPy arrays can be edited in place. Up to this size, comparing them costs a few microseconds.
_COMPARED_BYTES = 1 << 16
_ABSENT = object()
_NO_NAMES: frozenset[str] = frozenset()

Token: TypeAlias = tuple[Any, ...]
"""A hashable summary of one object: its class, then its value, its identity or its keys."""

Origin: TypeAlias = tuple[int, Key]
"""The position of the object that led to this one, or -1, and the key under which it did."""

Children: TypeAlias = Iterable[tuple[Key, object]]

_Pending: TypeAlias = tuple[object, int, Key, frozenset[str], bool]
"""An object, its origin, the attributes to look up in it, and whether a Module holds it."""


class Same:
    """A key that equals only a key for the very same object."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.target is self.target

    def __hash__(self) -> int:
        return id(self.target)


def token_of(x: object) -> Token:
    """A key for a leaf: its value if it has an immutable one, and otherwise its identity."""
    cls = type(x)
    if cls is float:
        return cls, repr(x)  # NaN equals itself here, and -0.0 does not equal 0.0.
    if cls in SCALARS:
        return cls, x
    if cls.__eq__ is not object.__eq__ and not isinstance(x, Handle):
        try:
            hash(x)
        except TypeError:
            return cls, Same(x)
        if isinstance(x == x, bool | np.bool_):  # Unlike a tensor's, which compares entries.
            return cls, x
    return cls, Same(x)


class Watch:
    """A record of the objects given to `add`, and of all that they lead to.

    Attributes:
        tokens: One for each object reached.
        members: The cells and Modules reached, in order.
        traced: By position, the handles made under a trace and the tracers that Modules hold.
        generators: By position, the NumPy and `random` generators.
        random_modules: Which of `numpy.random` and `random` the code names.
    """

    def __init__(self) -> None:
        self.tokens: list[Token] = []
        self.members: list[Cell | Module] = []
        self.traced: dict[int, object] = {}
        self.generators: dict[int, object] = {}
        self.random_modules: set[ModuleType] = set()
        self.snapshot = Snapshot()
        self.origins: list[Origin] = []
        self._in_module: list[bool] = []
        self._positions: dict[int, int] = {}
        self._alive: list[object] = []
        self._looked_up: dict[int, frozenset[str]] = {}
        self._holders: dict[int, object] = {}
        self._attributes_read: set[str] = set()

    def add(self, label: str, root: object, *, exchangeable: bool = False) -> None:
        """Record `root`. If it is `exchangeable`, other handles in its places give equal tokens."""
        self._follow([(root, -1, label, _NO_NAMES, False)], exchangeable)

    def complete(self) -> None:
        """Record, of every plain object and class reached, the attributes that any code reads.

        An object may be handed to any function, so this comes after the last `add`.
        """
        count = -1
        while count != len(self.tokens):
            count, names = len(self.tokens), frozenset(self._attributes_read)
            for holder in list(self._holders.values()):
                children, inner = self._named_attributes(holder, names)
                position = self._positions[id(holder)]
                self._follow([(x, position, key, inner, False) for key, x in children], False)

    def add_attribute(self, holder: object, name: str) -> None:
        """Record whatever the attribute `name` of `holder` is."""
        value = self.snapshot.get(functools.partial(getattr, holder, name, _ABSENT))
        self.add(f"{type(holder).__name__}.{name}", value)

    def add_token(self, label: str, token: Token) -> None:
        self.origins.append((-1, label))
        self._in_module.append(False)
        self.tokens.append(token)

    def refuse_generators(self) -> None:
        for position, generator in self.generators.items():
            raise TypeError(
                f"{label(self.origins, position)} is a {type(generator).__name__}, whose numbers "
                "would be compiled in as constants. Draw with jax.random and fl.next_key() instead."
            )

    def has(self, x: object) -> bool:
        return id(x) in self._positions

    def position(self, x: object) -> int | None:
        return self._positions.get(id(x))

    def module_tokens(self) -> list[Token]:
        """The tokens of Modules and their attributes, wherever in the list those come."""
        pairs = zip(self.tokens, self._in_module, strict=True)
        return [token for token, inside in pairs if inside and token[0] != "again"]

    def _follow(self, pending: list[_Pending], exchangeable: bool) -> None:
        while pending:
            x, parent, key, names, in_module = pending.pop()
            position = len(self.tokens)
            self.origins.append((parent, key))
            self._in_module.append(in_module)
            if type(x) in SCALARS:
                self.tokens.append(token_of(x))
                continue
            children, names, in_module = self._record(x, position, names, exchangeable)
            pending += [(child, position, key, names, in_module) for key, child in children][::-1]

    def _record(
        self, x: object, position: int, names: frozenset[str], exchangeable: bool
    ) -> tuple[Children, frozenset[str], bool]:
        """Append the token of `x`. Gives its children, their names, and if a Module holds them."""
        in_module = self._in_module[position]
        if (
            type(x) is not tuple
            and (first := self._positions.setdefault(id(x), position)) < position
        ):
            self.tokens.append(("again", first))
            return *self._named_attributes(x, names), False
        self._alive.append(x)
        if isinstance(x, Cell):
            return self._record_cell(x, exchangeable), names, in_module
        if parts := split(x):
            if isinstance(x, Module):
                self.members.append(x)
                self._in_module[position] = in_module = True
            self._watch_node(x, parts)
            methods, names = self._named_attributes(x, names)
            rest = [("settings", item) for item in (*parts.rest, *filter(is_reference, parts.keys))]
            return [*zip(parts.keys, parts.values, strict=True), *rest, *methods], names, in_module
        return *self._record_leaf(x, position, names), False

    def _record_cell(self, cell: Cell, exchangeable: bool) -> Children:
        if isinstance(cell, Handle) and cell.base is not cell:
            self.tokens.append((type(cell), "view"))
            return [("T", cell.base)]
        if cell._born:
            self.traced[len(self.tokens)] = cell
        self.tokens.append((type(cell), None if exchangeable else weakref.ref(cell)))
        self.members += (cell, cell._grad) if isinstance(cell, Param) else (cell,)
        return ()

    def _watch_node(self, x: Tree, parts: Parts) -> None:
        keys = parts.keys if isinstance(parts.keys, range) else tuple(parts.keys)
        self.tokens.append((type(x), keys, len(parts.rest)))
        contents = x.data if isinstance(x, collections.UserDict) else x
        if isinstance(contents, dict):
            self.snapshot.add(contents.keys())
            self.snapshot.add(contents.values())
        elif isinstance(x, list | collections.deque):
            self.snapshot.add(x)
        elif not isinstance(x, tuple):
            self.snapshot.add(getattr(x, "__dict__", {}).values())
            for name in slot_names(x.__class__):
                self.snapshot.get(functools.partial(getattr, x, name, _ABSENT))

    def _record_leaf(
        self, x: object, position: int, names: frozenset[str]
    ) -> tuple[Children, frozenset[str]]:
        if isinstance(x, FunctionType):
            self.tokens.append((FunctionType, Same(x.__code__)))
            return self._captured(x), bytecode.names_in(x.__code__)
        if isinstance(x, MethodType):
            self.tokens.append((MethodType, None))
            name = getattr(x.__func__, "__name__", "")
            return [("self", x.__self__), ("function", x.__func__)], names | {name}
        if isinstance(x, functools.partial):
            self.tokens.append((functools.partial, None))
            inner = bytecode.function_in(x.func)
            names = names | bytecode.names_in(inner.__code__) if inner else names
            return [("func", x.func), ("args", x.args), ("keywords", x.keywords)], names
        if isinstance(x, set):
            self.snapshot.add(x)
            self.tokens.append((set, frozenset(x)))
            return [("member", item) for item in x if is_reference(item)], names
        if isinstance(x, np.ndarray) and is_array(x) and x.nbytes <= _COMPARED_BYTES:
            self.tokens.append((np.ndarray, (x.shape, x.dtype, self.snapshot.contents(x))))
            return (), names
        owner = x.__self__ if isinstance(x, BuiltinMethodType) else x
        if isinstance(owner, HOST_GENERATORS):
            self.generators[position] = owner
        if x is np.random or x is random:
            self.random_modules.add(x)
        if isinstance(x, Tracer) and self._in_module[position]:
            self.traced[position] = x
        self.tokens.append(token_of(x))
        return self._named_attributes(x, names)

    def _captured(self, f: FunctionType) -> Children:
        """The variables that `f` closes over, its defaults, and the globals that it reads."""
        home = f.__globals__.get("__name__")
        if bytecode.is_library(home):
            return [("wrapped", vars(f)["__wrapped__"])] if "__wrapped__" in vars(f) else []
        captured: list[tuple[Key, object]] = [("defaults", f.__defaults__)]
        captured.append(("defaults", f.__kwdefaults__))
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            try:
                value = self.snapshot.get(functools.partial(getattr, cell, "cell_contents"))
            except ValueError:  # The variable has not been assigned yet.
                continue
            captured.append((name, value))
        if bytecode.is_users(home):
            captured += self._entries(f.__globals__, bytecode.globals_read(f.__code__))
            self._attributes_read |= bytecode.attributes_read(f.__code__)
            owners = bytecode.variables_before(f.__code__, "random")
            if any(value is np and name in owners for name, value in captured):
                self.random_modules.add(np.random)
        return captured

    def _named_attributes(
        self, x: object, names: frozenset[str]
    ) -> tuple[Children, frozenset[str]]:
        """Those attributes of a user's object, class or module that the code so far has named."""
        if isinstance(x, ModuleType):
            holders = [vars(x)] if bytecode.is_users(x.__name__) else []
        elif isinstance(x, type):
            holders = [vars(base) for base in bytecode.users_classes(x)]  # type: ignore[misc]
            if holders:
                self._holders[id(x)] = x
        elif isinstance(x, SimpleNamespace | argparse.Namespace) or (
            bytecode.is_users(type(x).__module__) and not is_array(x)
        ):
            return self._instance_attributes(x, bytecode.with_methods(type(x), names))  # type: ignore[arg-type]
        else:
            return (), names
        fresh = self._fresh(x, names)
        found = [self._entries(held, [name for name in fresh if name in held]) for held in holders]
        return [entry for entries in found for entry in entries], names

    def _instance_attributes(
        self, x: Tree, names: frozenset[str]
    ) -> tuple[Children, frozenset[str]]:
        fresh = self._fresh(x, names)
        entries: list[tuple[Key, object]] = [("class", type(x))] if fresh else []
        if isleaf(x):
            own = getattr(x, "__dict__", {})
            if id(x) not in self._holders:
                self._holders[id(x)] = x
                self.snapshot.add(own.keys())  # It may gain an attribute that the code asks for.
            entries += self._entries(own, [n for n in fresh if n in own or hasattr(type(x), n)])
            for name in sorted(set(slot_names(x.__class__)).intersection(fresh)):
                entries.append((name, self.snapshot.get(functools.partial(getattr, x, name, None))))
        return entries, names

    def _fresh(self, x: object, names: frozenset[str]) -> list[str]:
        """Those of `names` that have not been looked up in `x` before."""
        before = self._looked_up.get(id(x), _NO_NAMES)
        if names is before or names <= before:
            return []
        self._looked_up[id(x)] = names | before if before else names
        return sorted(name for name in names - before if name == "__call__" or name[:2] != "__")

    def _entries(
        self, holder: Mapping[str, object], names: Iterable[str]
    ) -> list[tuple[str, object]]:
        values = {n: self.snapshot.get(functools.partial(holder.get, n, _ABSENT)) for n in names}
        return [
            (name, value.fget if isinstance(value, property) else getattr(value, "__func__", value))
            if isinstance(value, property | staticmethod | classmethod)
            else (name, value)
            for name, value in values.items()
            if value is not _ABSENT
        ]


def label(origins: list[Origin], position: int) -> str:
    """The way by which a watch came to the object at `position`."""
    keys = []
    while position >= 0:
        position, key = origins[position]
        keys.append(str(key))
    return ".".join(filter(None, reversed(keys))) or "the function"

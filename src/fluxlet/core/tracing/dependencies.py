"""Everything besides arrays that a function's trace may depend on.

A `Watch` follows trees, closures, and the globals and attributes that users' code names. It gives a
list of tokens, equal for equal structures, and a snapshot that shows quickly when to look again.
"""

import collections
import functools
import random
import weakref
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import TypeAlias

import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core.handles.frames import Cell
from fluxlet.core.handles.handle import Handle
from fluxlet.core.handles.param import Param
from fluxlet.core.model.module import Module, is_reference
from fluxlet.core.tracing import bytecode
from fluxlet.core.tracing.attributes import (
    COMPARED_BYTES,
    NO_NAMES,
    Children,
    NamedAttributes,
    why_unwatched,
)
from fluxlet.core.tracing.bytecode import Names
from fluxlet.core.tracing.snapshot import ABSENT, Snapshot
from fluxlet.core.tracing.tokens import Same, Token, token_of
from fluxlet.tree import Key, Tree
from fluxlet.tree.nodes import Parts, slot_names, split
from fluxlet.tree.traversal import SCALARS

HOST_GENERATORS = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    random.Random,
)

Origin: TypeAlias = tuple[int, Key]
"""The position of the object that led to this one, or -1, and the key under which it did."""

_Pending: TypeAlias = tuple[object, int, Key, Names, bool]
"""An object, its origin, the attributes to look up in it, and whether a Module holds it."""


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
        self._attributes = NamedAttributes(self.snapshot)
        self._unwatched: dict[int, str] = {}
        self._reflecting: str | None = None
        self._attributes_read: set[str] = set()

    def add(self, label: str, root: object, *, exchangeable: bool = False) -> None:
        """Record `root`. If it is `exchangeable`, other handles in its places give equal tokens."""
        self._follow([(root, -1, label, NO_NAMES, False)], exchangeable)

    def complete(self) -> None:
        """Record, of every plain object and class reached, the attributes that any code reads.

        An object may be handed to any function, so this comes after the last `add`.
        """
        count = -1
        while count != len(self.tokens):
            count, names = len(self.tokens), frozenset(self._attributes_read)
            for holder in list(self._attributes.holders.values()):
                children, inner = self._attributes.of(holder, names)
                position = self._positions[id(holder)]
                self._follow([(x, position, key, inner, False) for key, x in children], False)

    def add_attribute(self, holder: object, name: str) -> None:
        """Record whatever the attribute `name` of `holder` is."""
        value = self.snapshot.get(functools.partial(getattr, holder, name, ABSENT))
        self.add(f"{type(holder).__name__}.{name}", value)

    def add_token(self, label: str, token: Token) -> None:
        self.origins.append((-1, label))
        self._in_module.append(False)
        self.tokens.append(token)

    def unwatched(self) -> dict[str, str]:
        """By label, what was reached but can change unnoticed, with the reason and the repair."""
        found = dict(self._unwatched)
        for key, holder in self._attributes.holders.items():
            reader = "it" if key in self._attributes.reflecting else self._reflecting
            if reader and (names := self._attributes.unnamed(holder)):
                listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
                why = f"an object whose {listed} {reader} may read by a computed name"
                found.setdefault(self._positions[key], f"{why}; make it a dict or a dataclass")
        return {self.label(position): why for position, why in found.items()}

    def label(self, position: int) -> str:
        """The way by which the watch came to the object at `position`."""
        keys = []
        while position >= 0:
            position, key = self.origins[position]
            keys.append(str(key))
        return ".".join(filter(None, reversed(keys))) or "the function"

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
        self, x: object, position: int, names: Names, exchangeable: bool
    ) -> tuple[Children, Names, bool]:
        """Append the token of `x`. Gives its children, their names, and if a Module holds them."""
        in_module = self._in_module[position]
        if (
            type(x) is not tuple
            and (first := self._positions.setdefault(id(x), position)) < position
        ):
            self.tokens.append(("again", first))
            return *self._attributes.of(x, names), False
        self._alive.append(x)
        if isinstance(x, Cell):
            return self._record_cell(x, exchangeable), names, in_module
        if parts := split(x):
            if isinstance(x, Module):
                self.members.append(x)
                self._in_module[position] = in_module = True
            self._watch_node(x, parts)
            methods, names = self._attributes.of(x, names)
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
                self.snapshot.get(functools.partial(getattr, x, name, ABSENT))

    def _record_leaf(self, x: object, position: int, names: Names) -> tuple[Children, Names]:
        if isinstance(x, FunctionType):
            self.tokens.append((FunctionType, Same(x.__code__)))
            return self._captured(x), bytecode.names_in(x)
        if isinstance(x, MethodType):
            self.tokens.append((MethodType, None))
            name = getattr(x.__func__, "__name__", "")
            return [("self", x.__self__), ("function", x.__func__)], names | {name}
        if isinstance(x, functools.partial):
            self.tokens.append((functools.partial, None))
            inner = bytecode.function_in(x.func)
            names = names | bytecode.names_in(inner) if inner else names
            return [("func", x.func), ("args", x.args), ("keywords", x.keywords)], names
        if isinstance(x, set):
            self.snapshot.add(x)
            self.tokens.append((set, frozenset(x)))
            return [("member", item) for item in x if is_reference(item)], names
        if isinstance(x, collections.ChainMap | MappingProxyType):
            self.tokens.append((type(x), tuple(x)))
            self.snapshot.add(x.keys())
            self.snapshot.add(x.values())
            methods, names = self._attributes.of(x, names)
            return [*x.items(), *methods], names
        if isinstance(x, np.ndarray) and x.nbytes <= COMPARED_BYTES:
            self.tokens.append((np.ndarray, (x.shape, x.dtype, self.snapshot.contents(x))))
            return (), names
        owner = x.__self__ if isinstance(x, BuiltinMethodType) else x
        if isinstance(owner, HOST_GENERATORS):
            self.generators[position] = owner
        if x is np.random or x is random:
            self.random_modules.add(x)
        if isinstance(x, Tracer) and self._in_module[position]:
            self.traced[position] = x
        if why := why_unwatched(x):
            self._unwatched[position] = why
        self.tokens.append(token_of(x))
        return self._attributes.of(x, names)

    def _captured(self, f: FunctionType) -> Children:
        """The variables that `f` closes over, its defaults, and the globals that it reads."""
        home = f.__globals__.get("__name__")
        if bytecode.is_library(home):
            return [("wrapped", vars(f)["__wrapped__"])] if "__wrapped__" in vars(f) else []
        if bytecode.is_users(home) or "__wrapped__" in vars(f):
            # Reloading a module replaces these, and keeps the function.
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(f, name) is not None:
                    self.snapshot.get(functools.partial(getattr, f, name))
        captured: list[tuple[Key, object]] = [("defaults", f.__defaults__)]
        captured.append(("defaults", f.__kwdefaults__))
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            try:
                value = self.snapshot.get(functools.partial(getattr, cell, "cell_contents"))
            except ValueError:  # The variable has not been assigned yet.
                continue
            captured.append((name, value))
        if bytecode.is_users(home):
            captured += self._attributes.entries(f.__globals__, bytecode.globals_read(f.__code__))
            self._note_reads(f, captured)
        return captured

    def _note_reads(self, f: FunctionType, captured: Children) -> None:
        names, reads = bytecode.names_in(f), bytecode.reads(f.__code__)
        self._attributes_read |= names
        if bytecode.COMPUTED in names:
            self._reflecting = f.__qualname__
        if any(value is np and (name, "random") in reads for name, value in captured):
            self.random_modules.add(np.random)

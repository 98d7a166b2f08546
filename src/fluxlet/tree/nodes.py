"""One level of a tree: which objects have children, and how to put them back."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax

Tree: TypeAlias = Any
"""Nested lists, dicts, dataclasses and Modules, or any part of one. Its form shows at run time."""

TreeT = TypeVar("TreeT")
"""A tree, in a function whose result has the same form."""

Key: TypeAlias = Hashable
"""The index, dict key or attribute name under which a node holds a child."""

Builder: TypeAlias = Callable[[Sequence[Tree]], Tree]
Predicate: TypeAlias = Callable[[Tree], bool]
Chooser: TypeAlias = Callable[[Tree], Iterable[str] | None]
"""Gives the names of a node's children that may train, or None for all."""


class Parts(NamedTuple):
    """A node taken apart. `build(values)` makes a node like it around other values."""

    keys: Sequence[Key]
    values: Sequence[Tree]
    build: Builder
    rest: Sequence[object] = ()
    """Whatever else `build` puts in the new node."""


Splitter = Callable[[Tree], Parts]

Entry = TypeVar("Entry")

_splitters: dict[type, Splitter | None] = {}
_trainable_names: dict[type, Chooser | None] = {}


def split(x: Tree) -> Parts | None:
    """The parts of `x`, or None for a leaf."""
    splitter = _splitter_of(type(x))  # type: ignore[arg-type]
    return splitter(x) if splitter else None


def split_trainable(x: Tree) -> Parts | None:
    """The parts of `x` that may train. They do not suffice to build it again."""
    parts = split(x)
    choose = parts and _inherited(_trainable_names, type(x))
    if parts is None or not choose or (names := choose(x)) is None:
        return parts
    chosen = _checked_names(names, parts.keys, f"{type(x).__name__}'s trainable")
    kept = [pair for pair in zip(parts.keys, parts.values, strict=True) if pair[0] in chosen]
    return parts._replace(keys=[key for key, _ in kept], values=[value for _, value in kept])


def isleaf(x: Tree) -> bool:
    """Whether `x` is a leaf: an array, a handle, a number, a function, any unregistered object."""
    return _splitter_of(type(x)) is None  # type: ignore[arg-type]


def keeps_children_as_attributes(x: Tree) -> bool:
    """Whether the keys of `x` name its attributes, as in a dataclass or a registered class."""
    splitter = _splitter_of(type(x))  # type: ignore[arg-type]
    return getattr(splitter, "func", splitter) is split_object


def functor(x: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """The children of `x`, and a function that builds a node like `x` around other children.

    The children of a list or plain tuple are a list or tuple, those of any other node a dict, and
    those of a leaf `()`.

    ```pycon
    >>> children, rebuild = fl.functor(nn.Dense(2, 3))
    >>> rebuild(children).weight is children["weight"]
    True

    ```
    """
    parts = split(x)
    if parts is None:
        return (), lambda children: x

    def rebuild(children: Tree) -> Tree:
        named = isinstance(children, Mapping)
        if len(children) != len(parts.keys) or (named and set(children) != set(parts.keys)):
            given = list(children) if named else f"{len(children)} children"
            raise ValueError(f"This {type(x).__name__} needs {list(parts.keys)}; got {given}.")
        return parts.build([children[key] for key in parts.keys] if named else list(children))

    return _children(x, parts), rebuild


def trainable(x: Tree) -> Tree:
    """Those children of `x` that may train, in the form that `functor` gives them."""
    parts = split_trainable(x)
    return () if parts is None else _children(x, parts)


def register(
    cls: type | None = None,
    fields: Iterable[str] | None = None,
    trainable: Iterable[str] | Callable[[Tree], Iterable[str]] | None = None,
) -> Any:
    """Make `cls` and its subclasses tree nodes, and return it. Also works as a decorator.

    Args:
        cls: A class whose instances can be rebuilt by setting their attributes.
        fields: The attributes that are children; by default, all. The others are carried over.
        trainable: The children that may train, or a function of the instance that names them.

    ```pycon
    >>> @fl.register(trainable=["scale"])
    ... class Affine:
    ...     def __init__(self):
    ...         self.scale, self.shift = fl.Param(1.0), fl.Param(0.0)
    >>> fl.params(Affine()).paths
    ('scale',)

    ```
    """
    if cls is None:
        return functools.partial(register, fields=fields, trainable=trainable)
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class; got an instance of {type(cls).__name__}.")
    names = None if fields is None else _checked_names(fields, None, "fields")
    if trainable is None or callable(trainable):
        choose = trainable
    else:
        chosen = _checked_names(trainable, names, "trainable")
        choose = lambda _: chosen  # noqa: E731
    splitter: Splitter | None = functools.partial(split_object, fields=names)
    if issubclass(cls, tuple | list | dict):
        splitter = _splitter_of(cls)
        if splitter is None or names is not None:
            raise TypeError(f"{cls.__name__} keeps its children as items, not as attributes.")
    register_splitter(cls, splitter, choose)
    return cls


def register_splitter(
    cls: type, splitter: Splitter | None, trainable: Chooser | None = None
) -> None:
    """Make `cls` a node that `splitter` takes apart, or with None a leaf."""
    _splitters[cls] = splitter
    _trainable_names[cls] = trainable
    _splitter_of.cache_clear()


def split_object(x: Tree, fields: Sequence[str] | None = None, hidden: Sequence[str] = ()) -> Parts:
    """The parts of an object whose children are its `fields`, or all attributes not `hidden`."""
    cls, rest = type(x), attributes(x)
    keys = fields if fields is not None else [name for name in rest if name not in hidden]
    if fields is not None:
        _checked_names(fields, rest, f"{cls.__name__}'s fields")
    values = [rest.pop(key) for key in keys]

    def build(values: Sequence[Tree]) -> Tree:
        new: Tree = object.__new__(cls)
        for name, value in (*zip(keys, values, strict=True), *rest.items()):
            object.__setattr__(new, name, value)
        return new

    return Parts(keys, values, build, [item for pair in rest.items() for item in pair])


def attributes(x: Tree) -> dict[str, object]:
    """A new dict of the instance attributes of `x`, those in slots included."""
    slots = {name: getattr(x, name) for name in slot_names(type(x)) if hasattr(x, name)}  # type: ignore[arg-type]
    return slots | getattr(x, "__dict__", {})


@functools.lru_cache(maxsize=4096)
def slot_names(cls: type) -> tuple[str, ...]:
    """The attributes that instances of `cls` keep outside their `__dict__`."""
    owners = [vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base)]
    return tuple(n for owner in owners for n in owner if type(owner[n]) is MemberDescriptorType)


@functools.lru_cache(maxsize=4096)
def _splitter_of(cls: type) -> Splitter | None:
    if any(base in _splitters for base in cls.__mro__):
        return _inherited(_splitters, cls)
    if cls in (list, tuple):
        return lambda x: Parts(range(len(x)), x, cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return lambda x: Parts(x._fields, x, x.__class__._make)
    if cls is dict:
        return _split_dict
    if issubclass(cls, dict | collections.UserDict | list | collections.deque):
        return _split_collection
    if dataclasses.is_dataclass(cls):
        return split_object
    if cls is not type(None) and jax.tree_util.is_tree_node(cls):
        return _split_pytree
    return None


def _inherited(table: Mapping[type, Entry], cls: type) -> Entry | None:
    return next((table[base] for base in cls.__mro__ if base in table), None)


def _split_dict(x: dict) -> Parts:
    keys = list(x)
    return Parts(keys, list(x.values()), lambda values: dict(zip(keys, values, strict=True)))


def _split_collection(x: Tree) -> Parts:
    """A subclass of dict or list is copied, so that it keeps its type and its settings."""
    named = isinstance(x, Mapping)
    keys = list(x) if named else range(len(x))
    empty = copy.copy(x)
    empty.clear()

    def build(values: Sequence[Tree]) -> Tree:
        new = copy.copy(empty)
        if named:
            for key, value in zip(keys, values, strict=True):
                new[key] = value
        else:
            new.extend(values)
        return new

    return Parts(keys, [x[key] for key in keys] if named else list(x), build)


def _split_pytree(x: Tree) -> Parts:
    pairs, structure = jax.tree.flatten_with_path(x, is_leaf=lambda child: child is not x)
    build = functools.partial(jax.tree.unflatten, structure)
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    return Parts(keys, [value for _, value in pairs], build, [structure])


def _children(x: Tree, parts: Parts) -> Tree:
    if isinstance(parts.keys, range):
        return tuple(parts.values) if isinstance(x, tuple) else list(parts.values)
    return dict(zip(parts.keys, parts.values, strict=True))


def _checked_names(
    names: Iterable[str], known: Collection[Key] | None, title: str
) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else tuple(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{title} must be attribute names; got a {type(name).__name__}.")
        if known is not None and name not in known:
            raise ValueError(f"{title} names {name!r}, which is not among {list(known)}.")
    return names

"""Hashable summaries of objects, which are equal when a trace could not tell them apart."""

from typing import Any, TypeAlias

import numpy as np

from fluxlet.core.handles.handle import Handle
from fluxlet.tree.traversal import SCALARS

Token: TypeAlias = tuple[Any, ...]
"""A hashable summary of one object: its class, then its value, its identity or its keys."""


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

"""Which globals and attributes a piece of Python code mentions, and whose code it is."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"jax", "jaxlib", "numpy", "scipy", "optax", "torch"}
_OURS = __name__.partition(".")[0]


def is_library(module_name: Any) -> bool:
    """Whether a module is one of those whose innards never hold a user's model or settings."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_users(module_name: Any) -> bool:
    """Whether a module is neither a library's nor Fluxlet's own."""
    return not is_library(module_name) and str(module_name).partition(".")[0] != _OURS


def users_classes(cls: type) -> list[type]:
    """The classes that `cls` inherits from, itself included, which a user wrote."""
    return [base for base in cls.__mro__ if is_users(base.__module__)]


@functools.lru_cache(maxsize=4096)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """The global names that `code`, or a function inside it, reads."""
    loads = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    return tuple({step.argval: None for step in loads if step.opname == "LOAD_GLOBAL"})


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Every name in `code` that might be an attribute's."""
    return frozenset(name for inner in _nested(code) for name in inner.co_names)


@functools.lru_cache(maxsize=4096)
def with_methods(cls: Any, names: frozenset[str]) -> frozenset[str]:
    """`names`, and all that is mentioned by the methods of `cls` that they lead to."""
    found, pending = set(), [*names, "__call__"]
    classes = users_classes(cls)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            for method in filter(None, (function_in(vars(base).get(name)) for base in classes)):
                pending += names_in(method.__code__)
    return frozenset(found)


def function_in(member: Any) -> FunctionType | None:
    """The innermost plain function of a method, property or decorated function."""
    if isinstance(member, property):
        return function_in(member.fget)
    if isinstance(member, staticmethod | classmethod):
        return function_in(member.__func__)
    if callable(member) and (wrapped := getattr(member, "__dict__", {}).get("__wrapped__")):
        return function_in(wrapped)
    return member if isinstance(member, FunctionType) else None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

"""Which globals and attributes a piece of Python code mentions, and whose code it is."""

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType

# Any other installed package is looked into, since it may be the user's own.
_LIBRARIES = sys.stdlib_module_names.union(
    ["jax", "jaxlib", "ml_dtypes", "numpy", "scipy", "optax", "chex", "einops", "torch"],
    ["sklearn", "pandas", "matplotlib", "PIL", "tqdm", "pytest", "_pytest"],
)
_OURS = __name__.partition(".")[0]
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def is_library(module_name: str | None) -> bool:
    """Whether a module is one of those whose innards never hold a user's model or settings."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_users(module_name: str | None) -> bool:
    """Whether a module is neither a library's nor Fluxlet's own."""
    return not is_library(module_name) and str(module_name).partition(".")[0] != _OURS


def users_classes(cls: type) -> list[type]:
    """The classes that `cls` inherits from, itself included, which a user wrote."""
    return [base for base in cls.__mro__ if is_users(base.__module__)]


@functools.lru_cache(maxsize=4096)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """The global names that `code`, or a function inside it, reads."""
    return tuple({step.argval: None for step in _steps(code) if step.opname == "LOAD_GLOBAL"})


@functools.lru_cache(maxsize=4096)
def attributes_read(code: CodeType) -> frozenset[str]:
    """The attributes that `code` reads, of whatever object."""
    dotted = (step.argval for step in _steps(code) if step.opname in _ATTRIBUTE_LOADS)
    return frozenset([*dotted, *_quoted_attributes(code)])


@functools.lru_cache(maxsize=4096)
def variables_before(code: CodeType, attribute: str) -> frozenset[str]:
    """Each `name` for which `code` reads `name.attribute`."""
    pairs = itertools.pairwise(_steps(code))
    return frozenset(
        first.argval
        for first, second in pairs
        if second.opname in _ATTRIBUTE_LOADS and second.argval == attribute
    )


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """Every name in `code` that might be an attribute's."""
    names = (name for inner in _nested(code) for name in inner.co_names)
    return frozenset([*names, *_quoted_attributes(code)])


@functools.lru_cache(maxsize=4096)
def with_methods(cls: type, names: frozenset[str]) -> frozenset[str]:
    """`names`, and all that is mentioned by the methods of `cls` that they lead to."""
    found, pending = set(), [*names, "__call__"]
    classes = users_classes(cls)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            for method in filter(None, (function_in(vars(base).get(name)) for base in classes)):
                pending += names_in(method.__code__)
    return frozenset(found)


def function_in(member: object) -> FunctionType | None:
    """The innermost plain function of a method, property or decorated function."""
    if isinstance(member, property):
        return function_in(member.fget)
    if isinstance(member, staticmethod | classmethod):
        return function_in(member.__func__)
    if callable(member) and (wrapped := getattr(member, "__dict__", {}).get("__wrapped__")):
        return function_in(wrapped)
    return member if isinstance(member, FunctionType) else None


def _quoted_attributes(code: CodeType) -> Iterator[str]:
    for inner in _nested(code):
        if {"getattr", "hasattr", "vars", "__dict__"}.intersection(inner.co_names):
            yield from (constant for constant in inner.co_consts if isinstance(constant, str))


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    steps = (step for inner in _nested(code) for step in dis.get_instructions(inner))
    return (step for step in steps if step.opname != "EXTENDED_ARG")


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

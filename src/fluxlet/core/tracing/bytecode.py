"""Which globals and attributes a piece of Python code mentions, and whose code it is."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple, TypeAlias

# Any other installed package is looked into, since it may be the user's own.
_LIBRARIES = sys.stdlib_module_names.union(
    ["jax", "jaxlib", "ml_dtypes", "numpy", "scipy", "optax", "chex", "einops", "torch"],
    ["sklearn", "pandas", "matplotlib", "PIL", "tqdm", "pytest", "_pytest"],
)
_OURS = __name__.partition(".")[0]
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_REFLECTION = ("getattr", "hasattr", "vars", "__dict__", "attrgetter", "__getattribute__")

Names: TypeAlias = frozenset[str]
"""Names of attributes. One that is only called, as in `x.mean()`, ends in `CALLED`."""

CALLED = "()"
COMPUTED, COMPUTED_OF_SELF = "*", "self.*"
"""These stand for a name that is not spelt out, as in `getattr(x, key)` and `vars(self)`."""


class Read(NamedTuple):
    """Code reads the attribute `name` of `variable`, or of something that it leads to."""

    variable: str | None
    name: str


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
    steps = (step for inner in _nested(code) for step in _steps(inner))
    return tuple({step.argval: None for step in steps if step.opname == "LOAD_GLOBAL"})


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType) -> frozenset[Read]:
    """The attributes that `code`, or a function inside it, reads."""
    return frozenset(read for inner in _nested(code) for read in _reads(inner))


def names_in(f: FunctionType) -> Names:
    """The attributes that `f` reads, except those of a library's modules, as in `jnp.mean`."""

    def is_library_module(variable: str | None) -> bool:
        value = None if variable in shadowed else f.__globals__.get(variable or "")
        return isinstance(value, ModuleType) and not is_users(value.__name__)

    shadowed = {n for code in _nested(f.__code__) for n in (*code.co_varnames, *code.co_freevars)}
    return frozenset(name for owner, name in reads(f.__code__) if not is_library_module(owner))


@functools.lru_cache(maxsize=4096)
def with_methods(cls: type, names: Names, implicit: Names) -> Names:
    """`names`, and all that is read by the methods of `cls` that they or `implicit` lead to."""
    classes = users_classes(cls)
    found: set[str] = set()
    pending = [*names, "__call__", *(n for base in classes for n in implicit if n in vars(base))]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            members = (vars(base).get(name.removesuffix(CALLED)) for base in classes)
            for method in filter(None, map(function_in, members)):
                pending += names_in(method)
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


def _reads(code: CodeType) -> Iterator[Read]:
    steps, variable = _steps(code), None
    for place, step in enumerate(steps):
        if step.opname in _ATTRIBUTE_LOADS:
            # From Python 3.12 on, the description of a method's load mentions `self`.
            is_call = step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr
            yield Read(variable, step.argval + CALLED * is_call)
        else:
            variable = _variable(step)
        if step.opcode in dis.hasname and step.argval in _REFLECTION:
            yield from (Read(None, text) for text in code.co_consts if isinstance(text, str))
            is_attribute = step.argval.startswith("__")
            yield _reflected(step.argval, [steps[place - 1]] * is_attribute + steps[place + 1 :])


def _reflected(function: str, arguments: list[dis.Instruction]) -> Read:
    """What a use of `getattr` or its like reads, from the steps that load its arguments."""
    subject, *rest = arguments
    name = next((step for step in rest if step.opname != "LOAD_ATTR"), subject)
    if function in ("getattr", "hasattr") and name.opname == "LOAD_CONST":
        return Read(_variable(subject), str(name.argval))
    of_self = subject.argrepr.partition(",")[0] == "self" and rest[0].opname != "LOAD_ATTR"
    return Read(_variable(subject), COMPUTED_OF_SELF if of_self else COMPUTED)


def _variable(step: dis.Instruction) -> str | None:
    return step.argval if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

"""Checks of arguments that several packages share."""

import operator
from numbers import Integral
from typing import Any

import jax

from fluxlet._jax_internals import Tracer


def checked_count(value: Any, name: str, *, least: int) -> int:
    """`value` as an int, which must be at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")
    return int(value)


def checked_size(layer: object, name: str, size: Any, *, inferable: bool = False) -> Any:
    """`size` as a positive int or, if `fl.autosize` can infer it, as `...`."""
    if inferable and size is ...:
        return size
    kind = type(layer).__name__
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{kind} expects {name} to be an int; got {size!r}.")
    if size < 1:
        raise ValueError(f"{kind} expects {name} to be positive; got {size}.")
    return operator.index(size)


def checked_callable(layer: object, name: str, value: Any) -> Any:
    """`value`, if it is a function or a layer."""
    expected = f"{type(layer).__name__} expects {name} to be a function or a layer; got"
    if isinstance(value, type):
        raise TypeError(f"{expected} the class {value.__name__}. Call it: {value.__name__}(...).")
    if not callable(value):
        repair = " Unpack it with *." if isinstance(value, list | tuple) else ""
        raise TypeError(f"{expected} a {type(value).__name__}.{repair}")
    return value


def check_not_traced(op: str, name: str, value: Any) -> None:
    """Raises if an option that decides what is compiled is not known until the program runs."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        raise TypeError(
            f"{op} must know its {name} to compile, but a float that is passed to a compiled "
            "function is traced. Close over the number, or keep it in an attribute of the model."
        )

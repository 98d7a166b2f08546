"""Telling the user where their code takes a free size, which is a symbol, for an int."""

import dis
import numbers
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import jax

from fluxlet._jax_internals import watching_unequal_sizes

_LIBRARIES = {"fluxlet", "jax", "numpy", "opt_einsum", *sys.stdlib_module_names}
_FIXING = "fix the size by giving a jax.ShapeDtypeStruct as the example"


@contextmanager
def explaining_free_sizes() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        names_a_symbol = "_DimExpr" in str(error) or "Symbolic dimension" in str(error)
        if names_a_symbol or isinstance(error, jax.errors.InconclusiveDimensionOperation):
            error.add_note(
                "In an export a free size, such as the batch's, is a symbol and not an int. Write "
                "x.shape[0] for len(x), jnp for np or math, and fl.vmap or fl.scan for a Python "
                f"loop; or {_FIXING}."
            )
        raise


@contextmanager
def doubtful_comparisons() -> Iterator[list[str]]:
    """Describes each `==` in the user's code that JAX calls false, though some input fits it."""
    found: list[str] = []

    def note(size: object, other: object, frame: FrameType) -> None:
        if _is_users_comparison(frame) and _may_be_equal(size, other):
            found.append(f"{size} with {other} at {frame.f_code.co_filename}:{frame.f_lineno}")

    with watching_unequal_sizes(note):
        yield found


def warn_of(comparisons: Sequence[str]) -> None:
    if comparisons:
        warnings.warn(
            f"The model compares the free size {comparisons[0]}. The export treats the two as "
            "unequal, even for an input where they are equal. If that changes the result, "
            f"{_FIXING}.",
            stacklevel=3,
        )


def _is_users_comparison(frame: FrameType) -> bool:
    """JAX's caches compare sizes too, in compiled code that the user's frame only calls."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return package not in _LIBRARIES and instruction in ("COMPARE_OP", "CONTAINS_OP")


def _may_be_equal(size: Any, other: Any) -> bool:
    if not isinstance(other, numbers.Integral) and getattr(other, "scope", None) is not size.scope:
        return False
    return not is_surely_less(size, other) and not is_surely_less(other, size)


def is_surely_less(a: Any, b: Any) -> bool:
    """Whether `a < b` for every input."""
    try:
        return bool(a < b)
    except jax.errors.InconclusiveDimensionOperation:
        return False

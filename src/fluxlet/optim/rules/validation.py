"""The values that a hyperparameter may take, written as annotations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import jax
import numpy as np

from fluxlet._jax_internals import Tracer


def is_number(value: object) -> bool:
    """Whether `value` is one real number: a Python or NumPy scalar, or a 0-d array. No bool is."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.ndim == 0 and (
            jax.dtypes.issubdtype(value.dtype, np.floating) or value.dtype.kind in "iu"
        )
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_numbers(value: object) -> bool:
    """Whether `value` is a tuple or list of one or more real numbers."""
    return isinstance(value, tuple | list) and len(value) > 0 and all(map(is_number, value))


@dataclass(frozen=True)
class Range:
    """A set of valid values, with the words that describe it in an error."""

    description: str
    contains: Callable[..., bool]
    length: int | None = None
    """How many numbers the value holds, or `None` for a bare number."""

    def check(self, value: Any, name: str) -> None:
        """Raise unless `value`, known to the user as `name`, is in the range."""
        message = f"{name} must be {self.description}, got {value!r}"
        if not (is_number(value) if self.length is None else is_numbers(value)):
            raise TypeError(message)
        numbers = [value] if self.length is None else value
        if any(isinstance(number, Tracer) for number in numbers):
            return  # A rule built from another's live values, inside the compiled step.
        if len(numbers) != (self.length or 1) or not self.contains(*map(float, numbers)):
            raise ValueError(message)


def check_fields(owner: Any) -> None:
    """Check each field of the dataclass `owner` against the `Range` in its annotation, if any."""
    for field in fields(owner):
        for note in getattr(field.type, "__metadata__", ()):
            if isinstance(note, Range):
                note.check(getattr(owner, field.name), f"{type(owner).__name__}'s {field.name}")


NUMBER = Range("a number", lambda x: not math.isnan(x))
NON_NEGATIVE = Range("a finite number, zero or more", lambda x: 0 <= x < math.inf)
POSITIVE = Range("a number above zero", lambda x: x > 0)
FRACTION = Range("at least 0 and below 1", lambda x: 0 <= x < 1)
COUNT = Range("a whole number, 1 or more", lambda n: 1 <= n < 2**31 and n == int(n))

NonNegative = Annotated[float, NON_NEGATIVE]
Positive = Annotated[float, POSITIVE]
Fraction = Annotated[float, FRACTION]
Count = Annotated[int, COUNT]
Betas = Annotated[
    tuple[float, float],
    Range("two numbers, each at least 0 and below 1", lambda a, b: 0 <= a < 1 and 0 <= b < 1, 2),
]
Etas = Annotated[
    tuple[float, float],
    Range("two factors, one in (0, 1) and one above 1", lambda a, b: 0 < a < 1 < b < math.inf, 2),
]
Bounds = Annotated[
    tuple[float, float],
    Range("a lower and an upper bound, zero or more", lambda a, b: 0 <= a <= b, 2),
]

"""Checks of the arguments that the data functions share."""

from numbers import Integral
from typing import Any


def checked_count(value: Any, name: str, *, least: int) -> int:
    """`value` as an int, which must be at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")
    return int(value)

"""Giving a context variable a value for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")


@contextmanager
def set_to(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """A block in which `variable` has `value`."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

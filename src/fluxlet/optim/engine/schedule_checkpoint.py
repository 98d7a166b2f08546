"""Schedules as JSON, for checkpoints. A plain function cannot be stored, only referred to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from fluxlet.optim import schedules

Record: TypeAlias = Any
"""A schedule, or one of its arguments, as JSON."""

_BUILT_IN = {getattr(schedules, name): name for name in schedules.__all__}


@dataclass(frozen=True)
class Missing:
    """Stands for a schedule with a function in it that this optimiser has not been given yet."""

    record: Record

    def __call__(self, count: object) -> NoReturn:
        raise ValueError(
            "the checkpoint's learning rate follows a function of your own, which a file cannot "
            "hold; give it to optimizer.adjust(lr=...) before loading, or set another rate"
        )


def functions_in(value: Any) -> Iterator[Callable]:
    """The plain functions in a schedule, or in a tuple of them."""
    if type(value) in _BUILT_IN:
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for part in value:
            yield from functions_in(part)
    elif callable(value) and not isinstance(value, Missing):
        yield value


def to_record(value: Any, functions: Sequence[Callable]) -> Record:
    """`value` as JSON, with each plain function as its position in `functions`."""
    if type(value) in _BUILT_IN:
        fields = {name: to_record(part, functions) for name, part in vars(value).items()}
        return {"schedule": _BUILT_IN[type(value)], "arguments": fields}
    if isinstance(value, Missing):
        return value.record
    if isinstance(value, tuple):
        return [to_record(part, functions) for part in value]
    if callable(value):
        return {"function": functions.index(value)}
    return value.item() if hasattr(value, "item") else value


def as_text(record: Record) -> str:
    """What `to_record` wrote, as the code that built it."""
    if isinstance(record, list):
        return f"[{', '.join(map(as_text, record))}]"
    if not isinstance(record, dict):
        return f"{record:.12g}" if isinstance(record, int | float) else str(record)
    if "function" in record:
        return "a function"
    arguments = (f"{name}={as_text(value)}" for name, value in record["arguments"].items())
    return f"{record['schedule']}({', '.join(arguments)})"


def from_record(record: Record, functions: Sequence[Callable]) -> Callable:
    """The schedule that `to_record` wrote."""

    def decoded(part: Record) -> Any:
        if isinstance(part, list):
            return tuple(map(decoded, part))
        if not isinstance(part, dict):
            return part
        if "function" in part:
            return functions[part["function"]]
        if part["schedule"] not in schedules.__all__:
            raise ValueError(f"the checkpoint uses an unknown schedule, {part['schedule']!r}")
        arguments = {name: decoded(value) for name, value in part["arguments"].items()}
        return getattr(schedules, part["schedule"])(**arguments)

    try:
        return decoded(record)
    except IndexError:
        return Missing(record)

"""A rule's numeric hyperparameters as one table on the device, with a row for each Param.

A compiled step reads the table, so any entry can change without compiling again; and however many
Params and hyperparameters there are, it costs the step one argument.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, as_array, check_loads, depends_on
from fluxlet.optim.engine.schedule_checkpoint import (
    Missing,
    Record,
    as_text,
    from_record,
    functions_in,
    to_record,
)
from fluxlet.optim.rules.base import Rule, numeric_fields, whole_number_fields
from fluxlet.optim.rules.validation import is_number, is_numbers
from fluxlet.optim.schedules import constant, rate_at


class Hyperparameters:
    """The live hyperparameters of `rule` for `rows` Params.

    A rule with an `lr` has one more column: 0 where the rate is the number in the table, or `k`
    where that number multiplies `schedules[k - 1]`.
    """

    was_scaled = False
    """Whether `scale_rate` has been called since the last load of a checkpoint."""

    def __init__(self, rule: Rule, rows: int, dtype: np.dtype) -> None:
        self.rule, self.dtype = rule, dtype
        self.schedules: tuple[Callable, ...] = ()
        self.functions: list[Callable] = []  # Every plain function ever given as a schedule.
        self.columns: dict[str, int | slice] = {}
        width = 0
        for name, value in numeric_fields(rule).items():
            count = len(value) if is_numbers(value) else 1
            self.columns[name] = slice(width, width + count) if is_numbers(value) else width
            width += count
        self.has_rate = "lr" in self.columns
        self.table = Buffer(as_array(np.zeros((rows, width + self.has_rate), dtype), dtype))
        # Whole numbers, since float32 stops counting at 16 million.
        self.counts = Buffer(np.zeros(rows, np.int32))
        self.prepare(numeric_fields(rule), range(rows))()

    def prepare(self, values: Mapping[str, Any], rows: Sequence[int]) -> Callable[[], None]:
        """Check `values`, and return the function that sets them in `rows`."""
        for name, value in values.items():
            self._check_form(name, value)
        self._rule_with(values)
        table, counts, schedules = self._host(self.table), None, self.schedules
        for name, value in values.items():
            if name == "lr" and callable(value):
                schedules += () if value in schedules else (_checked_schedule(value),)
                table[rows, -1], value = schedules.index(value) + 1, 1
                counts = self._host(self.counts)
                counts[rows] = 0
            elif name == "lr":
                table[rows, -1] = 0
            table[rows, self.columns[name]] = np.asarray(value, np.float64)
        self._rule_in(table[rows[0]])  # Rounding can make a value invalid: a beta just under 1.

        if any(isinstance(schedule, Missing) for schedule in schedules):
            schedules = tuple(
                constant(0) if isinstance(schedule, Missing) and k not in table[:, -1] else schedule
                for k, schedule in enumerate(schedules, 1)
            )

        def commit() -> None:
            self._use(schedules)
            self.table.set_value(table)
            if counts is not None:
                self.counts.set_value(counts)

        return commit

    def scale_rate(self, factor: float, minimum: float, rows: Sequence[int]) -> None:
        """Multiply the rate in `rows`, taking no constant one below `minimum`."""
        table = self._host(self.table)
        rates = _decimal(table[rows, self.columns["lr"]])
        floor = np.where(table[rows, -1] == 0, np.minimum(rates, minimum), 0)
        table[rows, self.columns["lr"]] = np.maximum(rates * factor, floor)
        self.table.set_value(table)
        self.was_scaled = True

    def current_rules(self) -> list[Rule]:
        """For each row, the rule with the values that its next update will use."""
        table = self._host(self.table)
        if self.schedules:
            local = as_array(table, self.dtype)
            table = np.asarray(self._scheduled(local, as_array(self._host(self.counts))))
        distinct, positions = np.unique(table, axis=0, return_inverse=True)
        rules = [self._rule_in(row) for row in distinct]
        return [rules[position] for position in positions.ravel()]

    def now(self) -> Array:
        """The table, with each schedule's rate for the next update worked in."""
        depends_on(self, "schedules")
        table = as_array(self.table)
        if not self.has_rate:
            return table
        return self._scheduled(table, as_array(self.counts) if self.schedules else None)

    def record(self) -> list[Record]:
        """The schedules, for a checkpoint."""
        return [to_record(schedule, self.functions) for schedule in self.schedules]

    def prepare_record(self, record: Sequence[Record]) -> Callable[[], None]:
        """Check what `record` gave, and return the function that takes up its schedules."""
        schedules = tuple(from_record(entry, self.functions) for entry in record)

        def commit() -> None:
            self._use(schedules)
            self.was_scaled = False

        return commit

    def tick(self, updated: Array) -> None:
        """Count an update in the rows where `updated` is true."""
        if self.schedules:
            self.counts.set_value(as_array(self.counts) + updated.astype(np.int32))

    def bound(self, entries: Sequence[Array]) -> Any:
        """The rule with `entries`, one for each column, in place of its numbers."""
        rule, whole = copy.copy(self.rule), whole_number_fields(self.rule)
        for name, column in self.columns.items():
            value: Any = entries[column]
            if isinstance(column, slice):
                value = tuple(value)
            elif name in whole:
                value = value.astype(np.int32)
            object.__setattr__(rule, name, value)
        return rule

    def texts(self) -> dict[str, list[str]]:
        """Each hyperparameter as it might be written, with every value that it has in some row."""
        table, texts = _decimal(self._host(self.table)), {}
        for name, column in self.columns.items():
            values = [str(value) for value in table[:, column].tolist()]
            if name == "lr":
                values = list(map(self._rate_text, values, table[:, -1].astype(int)))
            texts[name] = list(dict.fromkeys(values))
        return texts

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._check_loads()

    def _rate_text(self, factor: str, number: int) -> str:
        if not number:
            return factor
        return f"{factor} * " * (factor != "1.0") + as_text(self.record()[number - 1])

    def _check_loads(self) -> None:
        if self.has_rate:
            check_loads(self.table, partial(_lacking_schedule, len(self.schedules)))

    def _use(self, schedules: tuple[Callable, ...]) -> None:
        for function in functions_in(schedules):
            if function not in self.functions:
                self.functions.append(function)
        if schedules != self.schedules:
            self.schedules = schedules
        self._check_loads()

    def _scheduled(self, table: Array, counts: Any) -> Array:
        # NaN where loaded state refers to a schedule that this optimiser was never given.
        factors = jnp.where(table[:, -1] == 0, 1, np.nan).astype(table.dtype)
        for number, schedule in enumerate(self.schedules, 1):
            rates = jax.vmap(partial(rate_at, schedule))(counts.astype(table.dtype))
            factors = jnp.where(table[:, -1] == number, rates, factors)
        is_rate = np.arange(table.shape[1])[None] == self.columns["lr"]
        return jnp.where(is_rate, table * factors[:, None], table)

    def _rule_in(self, row: np.ndarray) -> Rule:
        numbers, whole, values = _decimal(row).tolist(), whole_number_fields(self.rule), {}
        for name, column in self.columns.items():
            kind = tuple if isinstance(column, slice) else int if name in whole else float
            values[name] = kind(numbers[column])
        return self._rule_with(values)

    def _rule_with(self, values: Mapping[str, Any]) -> Rule:
        """The rule with `values` in its fields, which it checks."""
        rule: Any = self.rule
        return dataclasses.replace(rule, **values) if values else rule

    def _check_form(self, name: str, value: Any) -> None:
        column = self.columns[name]
        title = f"{type(self.rule).__name__}'s {name}"
        if isinstance(column, slice):
            count = column.stop - column.start
            if not is_numbers(value) or len(value) != count:
                error = ValueError if is_numbers(value) else TypeError
                raise error(f"{title} must be {count} numbers, got {value!r}")
        elif not (is_number(value) or (name == "lr" and callable(value))):
            raise TypeError(f"{title} must be a number, got {value!r}")
        elif name in whole_number_fields(self.rule) and not float(value).is_integer():
            raise ValueError(f"{title} must be a whole number, got {value!r}")

    @staticmethod
    def _host(buffer: Buffer) -> np.ndarray:
        return np.array(buffer.value)


def _lacking_schedule(schedules: int, table: np.ndarray) -> str | None:
    if (needed := int(table[:, -1].max())) <= schedules:
        return None
    return (
        f"follows learning-rate schedule number {needed}, but this optimiser has {schedules}. "
        "Give it the saved run's schedules, in its rule or by adjust(lr=...), and load again."
    )


def _decimal(numbers: np.ndarray) -> np.ndarray:
    """The float64 numbers that were most likely written: 0.001 rather than 0.0010000000474."""
    return numbers.astype(str).astype(np.float64)


def _checked_schedule(schedule: Callable) -> Callable:
    count = jax.ShapeDtypeStruct((), np.float32)
    try:
        rate = jax.eval_shape(lambda count: rate_at(schedule, count), count)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            "a schedule runs on the device, so write it with jax.numpy (jnp.where rather than if, "
            "jnp.cos rather than math.cos), or build it from optim.schedules"
        ) from error
    if rate.shape != ():
        raise ValueError(f"a schedule must give one number, got the shape {rate.shape}")
    return schedule

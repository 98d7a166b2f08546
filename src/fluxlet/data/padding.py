"""Batching sequences of unequal lengths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fluxlet._checks import checked_count
from fluxlet.data.collate import (
    Batch,
    Collate,
    FieldPath,
    Observation,
    as_arrays,
    field_name,
    fields,
    is_numeric_field,
    stack_field,
    stack_observations,
    with_default_floats,
)
from fluxlet.data.randomness import with_fixed_rng
from fluxlet.data.sources import Source

Fill: TypeAlias = "float | Mapping[Any, Fill] | Sequence[Fill]"

_SHORTEST = 8
SAMPLE_SIZE = 32


def pad(value: Fill = 0, *, multiple: int | None = None) -> Collate:
    """A `collate` that pads each ragged field at the end, to one of a few lengths.

    An axis of a field is ragged if its length differs within the batch, or within a fixed sample
    of the `DataLoader`'s data. All else is stacked as usual.

    Args:
        value: What to pad with: a number, or a dict or tuple by field. Fields left out get 0.
        multiple: Pad to a multiple of this. By default, to a power of two, from 8.

    ```pycon
    >>> examples = [{"ids": [5, 2], "next": [2, 9]}, {"ids": [7, 1, 3], "next": [1, 3, 9]}]
    >>> batch = data.pad({"next": -100}, multiple=4)(examples)
    >>> batch["ids"].tolist(), batch["next"].tolist()
    ([[5, 2, 0, 0], [7, 1, 3, 0]], [[2, 9, -100, -100], [1, 3, 9, -100]])

    ```
    """
    _check_numbers(value)
    checked = None if multiple is None else checked_count(multiple, "multiple", least=1)
    return Padding(value, checked)


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Padding:
    """What `pad` returns. `sample` has the forms that each field is known to take."""

    value: Fill
    multiple: int | None
    sample: Mapping[FieldPath, list[_Form]] = field(default_factory=dict, repr=False)

    def __call__(self, observations: list[Observation]) -> Batch:
        fills = _fills(self.value, observations[0], ())
        return stack_observations(observations, partial(self._stack, fills))

    def fitted_to(self, source: Source) -> "Padding":
        """A twin that pads what is ragged in `source` even in a batch whose lengths all agree.

        It looks at a sample, not at earlier batches, so that a resumed run pads alike.
        """
        sample: dict[FieldPath, list[_Form]] = {}

        def note(values: Sequence[Any], path: FieldPath) -> None:
            sample[path] = [_Form(a.shape, a.dtype) for a in _arrays(values, [])]

        size = min(SAMPLE_SIZE, len(source))
        indices = np.sort(np.random.default_rng(0).choice(len(source), size, replace=False))
        stack_observations(with_fixed_rng(source.observations, indices), note)
        return replace(self, sample=sample)

    def _stack(
        self, fills: Mapping[FieldPath, float], values: Sequence[Any], path: FieldPath
    ) -> np.ndarray:
        known = self.sample.get(path, [])
        arrays = _arrays(values, known)
        ragged = _ragged_axes({a.shape for a in arrays} | {form.shape for form in known}, path)
        if not any(ragged) or any(array.dtype.kind in "OSU" for array in arrays):
            return stack_field(values, path)
        longest = map(max, zip(*(array.shape for array in arrays), strict=True))
        shape = [self._rounded(n) if r else n for n, r in zip(longest, ragged, strict=True)]
        dtype = np.result_type(*{array.dtype for array in arrays})
        batch = np.full((len(arrays), *shape), _fill(fills, path, dtype), dtype)
        for row, array in zip(batch, arrays, strict=True):
            row[tuple(map(slice, array.shape))] = array
        return with_default_floats(batch, values[0])

    def _rounded(self, length: int) -> int:
        if self.multiple is None:
            return max(_SHORTEST, 1 << (length - 1).bit_length())
        return max(-(-length // self.multiple), 1) * self.multiple


def _arrays(values: Sequence[Any], known: list[_Form]) -> list[np.ndarray]:
    """`values` as arrays. An empty list has no dtype or rank, so it takes those of the others."""
    arrays = as_arrays(values)
    empty = [isinstance(value, list) and not value for value in values]
    full = [_Form(a.shape, a.dtype) for a, e in zip(arrays, empty, strict=True) if not e] or known
    if not full:
        return arrays
    nothing = np.empty((0, *full[0].shape[1:]), full[0].dtype)
    return [nothing if e else array for array, e in zip(arrays, empty, strict=True)]


def _ragged_axes(shapes: set[tuple[int, ...]], path: FieldPath) -> list[bool]:
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(
            f"Cannot pad: one {field_name(path)} has shape {min(shapes, key=len)}, another "
            f"{max(shapes, key=len)}. They need the same number of axes."
        )
    return [len(set(lengths)) > 1 for lengths in zip(*shapes, strict=True)]


def _fills(value: Any, observation: Observation, path: FieldPath) -> dict[FieldPath, float]:
    """The numbers in `value`, by the path of the field that each is for."""
    if (parts := fields(value)) is None:
        return {path: value}
    own = {} if is_numeric_field(observation) else fields(observation) or {}
    positions = {name: i for i, name in enumerate(getattr(observation, "_fields", ()))}
    fills: dict[FieldPath, float] = {}
    for name, part in parts.items():
        if (key := positions.get(name, name)) not in own:
            raise ValueError(
                f"pad has a value for {field_name((*path, name))}, but the fields there are "
                f"{list(positions or own)}."
            )
        fills |= _fills(part, own[key], (*path, key))
    return fills


def _fill(fills: Mapping[FieldPath, float], path: FieldPath, dtype: np.dtype) -> float:
    value = next((value for start, value in fills.items() if path[: len(start)] == start), 0)
    with np.errstate(invalid="ignore"):
        if dtype.kind in "biu" and np.array(value).astype(dtype).item() != value:
            raise ValueError(
                f"Cannot pad {field_name(path)} with {value}, which its dtype {dtype} does not "
                "hold. Give pad a dict or tuple with a value for each field."
            )
    return value


def _check_numbers(value: object) -> None:
    if isinstance(value, Mapping | tuple | list):
        for part in (fields(value) or {}).values():
            _check_numbers(part)
    elif not isinstance(value, Real | np.bool_):
        raise TypeError(
            "pad takes a number, or a dict or tuple of them, as in collate=data.pad(0); "
            f"got a {type(value).__name__}."
        )

"""Turning observations into a batch, and a batch into something JAX takes unchanged."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.arrays import check_fits

Observation: TypeAlias = Any
"""One example: an array, a number or text, or a tuple, dict or dataclass of them."""

Batch: TypeAlias = Any
"""Observations joined field by field, or whatever a user's `collate` makes of them."""

Collate: TypeAlias = Callable[[list[Observation]], Batch]

FieldPath = tuple[Hashable, ...]
"""The keys that lead to a field of an observation or a batch."""

_NARROW = {"i": np.dtype(np.int32), "u": np.dtype(np.uint32)}
_REPAIR = "Renumber the values, convert them to floats, or set JAX_ENABLE_X64=1."


def fields(record: Any) -> dict[Any, Any] | None:
    """The fields of a tuple, list, mapping or dataclass by key; `None` for anything else."""
    if isinstance(record, tuple | list):
        return dict(enumerate(record))
    if isinstance(record, Mapping):
        return dict(record)
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return None


def with_fields(record: Any, values: dict[Any, Any]) -> Any:
    """A record of the same kind as `record` that holds `values`."""
    if isinstance(record, Mapping):
        return values
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return type(record)(*values.values())
    if isinstance(record, tuple | list):
        return tuple(values.values()) if isinstance(record, tuple) else list(values.values())
    # Not through __init__, whose checks were written for one observation.
    rebuilt = object.__new__(type(record))
    for name, value in values.items():
        object.__setattr__(rebuilt, name, value)
    return rebuilt


def map_fields(f: Callable[[Any], Any], record: Any) -> Any:
    """A record like `record`, with `f` applied to each of its fields."""
    return with_fields(record, {key: f(value) for key, value in (fields(record) or {}).items()})


def is_torch_tensor(value: object) -> bool:
    """Whether `value` is a PyTorch tensor, found out without importing PyTorch."""
    return hasattr(value, "detach") and hasattr(value, "numpy")


def from_torch(tensor: Any) -> np.ndarray:
    """A tensor's numbers, sharing its memory if it is on the CPU."""
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":  # PyTorch hands NumPy only the dtypes that NumPy has.
        import torch

        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def ready_for_jax(batch: Batch) -> Batch:
    """`batch` with tensors as NumPy arrays, and integers narrowed but never wrapped."""
    if isinstance(batch, np.ndarray):
        return _in_jax_dtype(batch)
    if type(batch) is tuple:  # The usual case, which runs at every step.
        return tuple(map(ready_for_jax, batch))
    if is_torch_tensor(batch):
        return _in_jax_dtype(from_torch(batch))
    return batch if fields(batch) is None else map_fields(ready_for_jax, batch)


def _in_jax_dtype(array: np.ndarray) -> np.ndarray:
    dtype = array.dtype
    if not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    if dtype.itemsize < 8 or dtype.kind not in "iu" or jax.enable_x64.value:
        return array
    narrow = _NARROW[dtype.kind]
    check_fits(array, narrow, _REPAIR)
    return array.astype(narrow)


def take_rows(batch: Batch, rows: slice | np.ndarray) -> Batch:
    """Some of the observations in a batch from `stack_observations`."""
    if isinstance(batch, np.ndarray):
        return batch[rows]
    if isinstance(batch, list):
        return [batch[index] for index in np.arange(len(batch))[rows]]
    return map_fields(lambda column: take_rows(column, rows), batch)


def stack_observations(
    observations: Sequence[Observation],
    stack: Callable[[Sequence[Any], FieldPath], Any] | None = None,
    path: FieldPath = (),
) -> Batch:
    """The default `collate`: numbers and arrays go to `stack`, and other values are listed."""
    first = observations[0]
    if is_text(list(observations)):
        return list(observations)
    if is_numeric_field(first):
        return (stack or stack_field)(observations, path)
    keys = fields(first)
    if keys is None:
        return list(observations)
    records = [fields(observation) or {} for observation in observations]
    for record in records:
        if record.keys() != keys.keys():
            raise ValueError(
                f"Cannot batch: one {field_name(path)} has the fields {list(keys)}, "
                f"another {list(record)}."
            )
    columns = {
        key: stack_observations([record[key] for record in records], stack, (*path, key))
        for key in keys
    }
    # A batch is a tuple of fields even when an observation is a list, so that it can be told
    # from a list of strings.
    return with_fields(() if isinstance(first, list) else first, columns)


def field_name(path: FieldPath) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def is_numeric_field(value: object) -> bool:
    """Whether `value` becomes one array, rather than being a record or a string."""
    return _is_array_like(value) or _is_numbers(value)


def is_text(values: list[Any]) -> bool:
    """Whether `values` are strings, or lists of them. Some may be missing, as None or NaN."""
    present = (x for x in _items(values) if x is not None and not (isinstance(x, float) and x != x))
    first = next(present, None)
    return isinstance(first, str | bytes) and all(isinstance(x, str | bytes) for x in present)


def _items(values: list[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list):
            yield from _items(value)
        else:
            yield value


def _is_array_like(value: object) -> bool:
    has_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return has_array and not isinstance(value, str | bytes)


def _is_numbers(value: object) -> bool:
    """A number, or a list of them nested evenly; `[image, label]` is a record instead."""
    if not isinstance(value, list):
        return isinstance(value, Number | np.bool_)
    if all(isinstance(item, Number | np.bool_) for item in value):
        return True
    return all(isinstance(item, list) for item in value) and _is_numbers(value[0])


def stack_field(values: Sequence[Any], path: FieldPath) -> np.ndarray:
    """One field of each observation, as one array."""
    arrays, where = as_arrays(values), field_name(path)
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) > 1:
        raise ValueError(
            f"Cannot batch: one {where} has shape {shapes[0]}, another {shapes[-1]}. "
            "Give DataLoader collate=data.pad(), which pads them to one shape."
        )
    # NumPy would quietly turn every number into text or an object to match one that is.
    odd = [value for value, a in zip(values, arrays, strict=True) if a.dtype.kind in "OSU"]
    if odd and not all(a.dtype.kind in "SU" for a in arrays):
        raise ValueError(
            f"Cannot batch: an {where} is {odd[0]!r}, which no numeric dtype holds. "
            "Convert it, or give DataLoader a `collate` function. For a data frame with text, "
            "pass dict(frame)."
        )
    return with_default_floats(np.stack(arrays), values[0])


def as_arrays(values: Sequence[Any]) -> list[np.ndarray]:
    arrays = (from_torch(x) if is_torch_tensor(x) else np.asarray(x) for x in values)
    # NumPy would round uint64 beside signed integers to floats.
    return [_in_jax_dtype(array) if array.dtype == np.uint64 else array for array in arrays]


def with_default_floats(stacked: np.ndarray, first: object) -> np.ndarray:
    """Python floats have no width of their own, so they take the default one."""
    if _is_array_like(first) or stacked.dtype != np.float64 or jax.enable_x64.value:
        return stacked
    return stacked.astype(np.float32)

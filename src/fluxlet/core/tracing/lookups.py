"""Finding that a gradient is zero but for the rows of a table that were looked up.

JAX's gradient of a lookup adds rows into a table of zeros. While a function is being traced, each
array knows the operation that made it, so the rows can be taken from there. If nothing else needs
the table, it is never made.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.errors import JAXIndexError, JAXTypeError
from jax.extend.core import primitives

from fluxlet._jax_internals import EAGER, current_trace, without_dead_code
from fluxlet.core.handles.param import Param
from fluxlet.core.model.grads import Lookups
from fluxlet.core.tracing.origins import Origin, Source, is_zero, source_of, traced
from fluxlet.core.tracing.staging import stage
from fluxlet.core.types import Function

_sparse = weakref.WeakValueDictionary[int, Param]()


def keep_lookups(param: Param) -> None:
    """From now on, give `param` its gradient as `Lookups` even when nothing is being compiled."""
    _sparse[id(param)] = param


def keeps_lookups(param: object) -> bool:
    return id(param) in _sparse and current_trace() is EAGER


def lookups_behind(gradient: Array, *, most: float = math.inf) -> Lookups | None:
    """The lookups, if at `most` so many, whose sum is the traced `gradient`.

    With no limit the search also takes fixed slices, and enters `remat`, whose backward pass may
    then run twice.
    """
    parts = _Search(thorough=most == math.inf).parts(traced(gradient))
    if parts is None or gradient.ndim == 0 or sum(part.rows for part in parts) > most:
        return None
    dtype = jnp.promote_types(gradient.dtype, np.float32)
    found = [part.make() for part in parts if part.rows]
    found = found or [Lookups(jnp.zeros(0, np.int32), jnp.zeros((0, *gradient.shape[1:]), dtype))]
    return Lookups(
        lax.concatenate([each.indices for each in found], 0),
        lax.concatenate([each.values.astype(dtype) for each in found], 0),
    )


def pulled_back_as_lookups(
    pull_back: Function, cotangent: Array, wanted: Sequence[bool]
) -> list[Array | Lookups] | None:
    """The gradients, with the `wanted` ones as `Lookups` if they can be; None if it won't trace."""

    def run(_: object) -> list[Array | Lookups]:
        pairs = zip(pull_back(cotangent)[0], wanted, strict=True)
        return [_padded(x) if want and (x := lookups_behind(g)) else g for g, want in pairs]

    try:
        staged = stage(run, [])
    except (JAXIndexError, JAXTypeError):  # A custom backward pass looked at its numbers.
        return None
    staged.pure.jaxpr = without_dead_code(staged.pure.jaxpr)
    return staged.run(staged.pure, [])


def _padded(lookups: Lookups) -> Lookups:
    """To a power of two, so that an optimiser is not compiled again for each length of batch."""
    count, (indices, values) = len(lookups.indices), lookups
    more = count and (1 << (count - 1).bit_length()) - count
    rows = [(0, more, 0), *[(0, 0, 0)] * (values.ndim - 1)]
    return Lookups(
        lax.pad(indices, np.int32(-1), rows[:1]), lax.pad(values, values.dtype.type(0), rows)
    )


class _Part(NamedTuple):
    """One lookup's share of a gradient. Nothing is traced until all the parts have been found."""

    rows: int
    make: Callable[[], Lookups]


class _Search(NamedTuple):
    thorough: bool

    def parts(self, table: Origin, depth: int = 0) -> list[_Part] | None:
        """What `table` is the sum of, or None if it may have other entries."""
        if not jnp.issubdtype(table.type.dtype, jnp.floating) or depth > _DEEPEST:
            return None
        if is_zero(table):
            return []
        source = source_of(table, enters_remat=self.thorough)
        if source is None or not table.type.shape:
            return None
        kind, (first, *others) = source.primitive, source.operands or [table]
        if kind in _SUMS and first.type.shape == others[0].type.shape:
            left = self.parts(first, depth + 1)
            right = None if left is None else self.parts(others[0], depth + 1)
            return None if left is None or right is None else left + right
        if kind in _SAME and table.type.dtype.itemsize > 1:
            return self.parts(first, depth + 1)
        if kind is lax.mul_p and not first.type.shape:
            first, others = others[0], [first]
        if kind in (lax.mul_p, lax.div_p, lax.neg_p) and not any(x.type.shape for x in others):
            parts = self.parts(first, depth + 1)
            return parts and [_scaled(part, _SCALINGS[kind], others) for part in parts]
        if kind is lax.scatter_add_p and (new := _scattered(source)):
            parts = self.parts(first, depth + 1)
            return None if parts is None else [*parts, new]
        if kind is lax.dynamic_update_slice_p and is_zero(first) and (new := _sliced(source)):
            return [new]
        if kind is lax.pad_p and self.thorough and (new := _fixed_slice(source)):
            return [new]
        return None


# Within Python's limit on recursion. Each use of a table adds one.
_DEEPEST = 200
_SUMS = (primitives.add_jaxvals_p, lax.add_p)
# A cast is passed over, as XLA may do too; but not one to 8 bits, whose rounding is intended.
_SAME = (lax.convert_element_type_p, lax.copy_p, lax.sharding_constraint_p)
_SCALINGS: dict[Any, Function] = {
    lax.mul_p: jnp.multiply,
    lax.div_p: jnp.divide,
    lax.neg_p: jnp.negative,
}


def _scaled(part: _Part, scale: Function, numbers: Sequence[Origin]) -> _Part:
    def make() -> Lookups:
        indices, values = part.make()
        values = values.astype(jnp.promote_types(values.dtype, np.float32))
        return Lookups(indices, scale(values, *(x.array().astype(values.dtype) for x in numbers)))

    return part._replace(make=make)


def _scattered(source: Source) -> _Part | None:
    """What a scatter adds, if each of its windows is one whole row."""
    (table, indices, updates), numbers = source.operands, source.params["dimension_numbers"]
    shape, windows = table.type.shape, numbers.update_window_dims
    sizes = (updates.type.shape[axis] for axis in windows)
    if numbers.operand_batching_dims or numbers.scatter_dims_to_operand_dims[:1] != (0,):
        return None
    window = [1 if i in numbers.inserted_window_dims else next(sizes) for i in range(len(shape))]
    if window != [1, *shape[1:]]:
        return None
    count = math.prod(indices.type.shape[:-1])

    def make() -> Lookups:
        starts = indices.array().reshape(count, -1)
        rows = _as_rows(starts[:, 0], shape[0], source.params["mode"] == lax.GatherScatterMode.CLIP)
        if starts.shape[1] > 1 and source.params["mode"] != lax.GatherScatterMode.CLIP:
            rows = jnp.where(starts[:, 1:].any(1), -1, rows)
        values = jnp.moveaxis(updates.array(), windows, range(-len(windows), 0))
        return Lookups(rows, values.reshape(count, *shape[1:]))

    return _Part(count, make)


def _sliced(source: Source) -> _Part | None:
    """The gradient of `table[i]` for one traced `i`, or of a dynamic slice of whole rows."""
    table, update, start, *_ = source.operands
    (length, *row), (count, *given) = table.type.shape, update.type.shape

    def make() -> Lookups:
        first = _as_rows(start.array(), length - count + 1, clip=True)
        return Lookups(first + np.arange(count, dtype=np.int32), update.array())

    return _Part(count, make) if row == given else None


def _fixed_slice(source: Source) -> _Part | None:
    """The gradient of `table[3]` or `table[2:8:2]`."""
    rows, filler = source.operands
    (before, after, gap), *others = source.params["padding_config"]
    if not is_zero(filler) or min(before, after) < 0 or any(map(any, others)):
        return None
    indices = before + (1 + gap) * np.arange(rows.type.shape[0])
    return _Part(len(indices), lambda: Lookups(jnp.asarray(indices, np.int32), rows.array()))


def _as_rows(indices: Array, length: int, clip: bool) -> Array:
    """`indices` as int32. Unless they are clipped, those outside the table stay outside."""
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    low, high = (0, length - 1) if clip else (max(jnp.iinfo(indices.dtype).min, -1), length)
    return lax.clamp(indices.dtype.type(low), indices, indices.dtype.type(high)).astype(np.int32)

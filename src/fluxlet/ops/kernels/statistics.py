"""Arithmetic on running statistics, without a loop for XLA to compile.

XLA takes about 20 ms to compile each distinct loop, however short, and would make several for each
width of BatchNorm. Each function here is a formula for `elementwise_update`, and starts by naming
the registers that it uses.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.ops.kernels.elementwise import Instruction, elementwise_update
from fluxlet.ops.kernels.gpu.arranged import stored
from fluxlet.ops.kernels.in_place import Packed

# A longer array is worth a loop of its own, which XLA may fuse with its neighbours.
_LONGEST = 2**14


def are_statistics(old: Any, new: Any) -> bool:
    """Whether the functions here take this pair."""
    if not all(isinstance(x, Array) and isinstance(x.size, int) for x in (old, new)):
        return False
    plain = all(x.dtype == np.float32 and not jax.typeof(x).weak_type for x in (old, new))
    return plain and old.shape == new.shape and old.ndim > 0 and 0 < old.size <= _LONGEST


def blended(
    old: Sequence[Array], new: Sequence[Array], kept: float, shares: Sequence[float]
) -> list[Array]:
    """`kept * old + share * new` for each pair."""
    keep, share, given, result = 1, 2, 3, 4
    formula = ("mul", result, result, keep, 0), ("add_product", result, result, share, given)
    return _run(
        formula, np.array([(1, kept, each) for each in shares], np.float32), new, old, False
    )


def chosen(
    where: Array, new: Sequence[Array], old: Sequence[Array], *, replicated: bool
) -> list[Array]:
    """`new` if the scalar `where` is true, and otherwise `old`."""
    given, result = 1, 2
    # A GPU joins the kernels that read one table, but not those that read one number.
    table = stored(jnp.full((len(old), 1), where, np.float32))
    return _run([("copy", result, given, 0, 0)], table, new, old, replicated)


def scaled_where_finite(
    old: Sequence[Array], new: Sequence[Array], scale: float, *, replicated: bool
) -> list[Array]:
    """`scale * new` where `old` is finite, and elsewhere 0."""
    zero, factor, given, result, finite = 1, 2, 3, 4, 5
    formula = (
        ("sub", finite, given, given, 0),
        ("eq", finite, finite, zero, 0),
        ("mul", result, result, factor, 0),
        ("select_n", result, finite, zero, result),
    )
    return _run(formula, np.full((len(old), 3), (1, 0, scale), np.float32), old, new, replicated)


def _run(
    formula: Sequence[Instruction],
    table: Any,
    given: Sequence[Array],
    results: Sequence[Array],
    replicated: bool,
) -> list[Array]:
    old = Packed([(x,) for x in results])
    new = elementwise_update(table, given, old, tuple(formula), replicated=replicated)
    return [x for (x,) in new.arrays]  # type: ignore[misc]

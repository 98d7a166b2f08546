"""A loop inside a compiled program, which ends when its state says so."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from fluxlet.core.arrays import is_half, type_of
from fluxlet.core.handles import frames
from fluxlet.core.tracing.staging import stage

State = TypeVar("State")


def while_loop(
    goes_on: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop` for a `body` that may read and change handles."""
    arrays, structure = jax.tree.flatten(state)
    kinds = list(map(type_of, arrays))
    staged = stage(lambda xs: jax.tree.leaves(body(jax.tree.unflatten(structure, xs))), kinds)
    values = {cell: frames.read(cell) for cell in (*staged.reads, *staged.writes)}
    tables = [cell for cell in staged.reads if is_half(values[cell]) and values[cell].ndim == 2]

    def step(carry: tuple[State, list[Any]]) -> tuple[State, list[Any]]:
        # Or XLA would widen all of a half-precision table before the loop, to look up a few rows.
        tied, carry = jax.lax.optimization_barrier(([values[cell] for cell in tables], carry))
        now = values | dict(zip([*tables, *staged.writes], [*tied, *carry[1]], strict=True))
        results, written = staged.pure(jax.tree.leaves(carry[0]), [now[c] for c in staged.reads])
        return jax.tree.unflatten(structure, staged.packing.unpack(results)), written

    start = state, [values[cell] for cell in staged.writes]
    state, written = jax.lax.while_loop(lambda carry: goes_on(carry[0]), step, start)
    frames.write(dict(zip(staged.writes, written, strict=True)))
    return state

"""The end of an update: all the elementwise work that waits, and the subtraction, in one kernel."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import as_array
from fluxlet.core.handles.frames import RawTransformError
from fluxlet.core.rewriting.operation import keeping_operations
from fluxlet.ops.kernels.distinct_rows import whole
from fluxlet.ops.kernels.elementwise import elementwise_update
from fluxlet.optim.engine.flow import Flow, Work
from fluxlet.optim.engine.formula import Formula, translated
from fluxlet.optim.engine.pack import InPlace
from fluxlet.optim.engine.tables import columns_of, entry, pick, side_by_side

_NUMBER = jax.ShapeDtypeStruct((), np.float32)


def finish(flow: Flow) -> None:
    """Turn each of the flow's updates into a result."""
    formulas: dict[Any, Formula | None] = {}
    groups: dict[Any, list[int]] = collections.defaultdict(list)
    chosen: set[int] = set()
    # A rule that is not elementwise runs in JAX, and those that follow it get another chance.
    for work in flow.waiting:
        for i in [i for i in work.rows if i not in chosen]:
            chain, x, scaled = flow.work_for(i), flow.weights[i], i in flow.scaled
            steps = (*map(id, chain), scaled)
            if (key := (steps, x.shape, x.dtype)) not in formulas:
                formulas[key] = _formula(chain, i, x, scaled)
            if formula := formulas[key]:
                groups[steps, formula].append(i)
                chosen.add(i)
            else:
                flow.advance(work, i)
    for (_, formula), positions in groups.items():
        _run(flow, formula, sorted(positions))
    for i, x in flow.weights.items():
        if i in flow.updates:
            flow.apply_factor(i)
            flow.results[i] = _subtract(x, whole(flow.updates.pop(i), x), entry(flow.live, i))


@jax.jit
def _subtract(x: Array, update: Array, live: Array) -> Array:
    return jax.lax.select(live, x - update, x)


def _state(chain: Sequence[Work], position: int) -> tuple[list[Any], list[Any]]:
    """The Buffers of a Param's state: those that are like its weight, and the others."""
    slots = [work.slots[work.rows[position]] for work in chain]
    buffers = [buffer for slot in slots for buffer in slot.buffers]
    alike = [b for b in buffers if (b.shape, b.dtype) == (slots[0].param.shape, np.float32)]
    return alike, [buffer for buffer in buffers if not any(buffer is other for other in alike)]


def _formula(chain: Sequence[Work], position: int, x: Array, scaled: bool) -> Formula | None:
    """`chain` and the subtraction as one formula, if they are elementwise in float32."""
    arrays, numbers = _state(chain, position)
    if x.dtype != np.float32 or not x.size or any(buffer.shape for buffer in numbers):
        return None

    def run(factor: Any, rows: Any, counts: Any, g: Array, x: Array, moments: Any) -> list[Array]:
        state = dict(zip(map(id, (*arrays, *numbers)), (*moments, *counts), strict=True))
        g = g * factor if scaled else g
        for work, values in zip(chain, rows, strict=True):
            slot = work.slots[work.rows[position]]
            old = slot.structure.unflatten([state[id(buffer)] for buffer in slot.buffers])
            new, g = work.formula(values, old, x, g)
            state.update(zip(map(id, slot.buffers), new, strict=True))
        return [x - g, *state.values()]

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    rows = [[[_NUMBER] * table.shape[1] for table in work.tables] for work in chain]
    given = _NUMBER, rows, [jax.ShapeDtypeStruct((), buffer.dtype) for buffer in numbers]
    try:
        with keeping_operations(False):
            jaxpr = jax.make_jaxpr(run)(*given, like, like, [like] * len(arrays))
    except RawTransformError:  # The rule uses a handle, as for a random key.
        return None
    return translated(jaxpr, len(jax.tree.leaves(given)), 1 + len(arrays))


def _run(flow: Flow, formula: Formula, positions: Sequence[int]) -> None:
    chain, live = flow.work_for(positions[0]), pick(flow.live, positions)
    arrays, numbers = zip(*(_state(chain, i) for i in positions), strict=True)
    factors = flow.take_factors(positions)
    given = [live if factors is None else factors]
    for work in chain:
        rows = [work.rows[i] for i in positions]
        given += (column for table in work.tables for column in columns_of(pick(table, rows)))
    counts = [jnp.stack(list(map(as_array, buffers))) for buffers in zip(*numbers, strict=True)]
    given = [column.astype(np.float32) for column in given]
    columns, kept = jax.vmap(formula.numbers)(*given, *counts)
    state = InPlace([flow.weights[i] for i in positions], arrays)
    new = elementwise_update(
        side_by_side([live, *columns], len(positions), np.float32),
        [flow.updates.pop(i) for i in positions],
        state.old,
        formula.instructions,
        replicated=flow.replicated,
    )
    flow.results.update(zip(positions, state.write(new), strict=True))
    for buffers, after, before in zip(zip(*numbers, strict=True), kept, counts, strict=True):
        for buffer, value in zip(buffers, jnp.unstack(jnp.where(live, after, before)), strict=True):
            buffer.set_value(value)

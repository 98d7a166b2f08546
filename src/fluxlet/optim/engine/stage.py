"""One rule at work on its Params: a stage of the optimiser's pipeline.

Nothing here branches on a value. A stage that must not run, because the step was not finite or an
accumulation is still filling, selects its old state instead. That choice is part of the update,
where a conditional would make it copy the weights and moments.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, Param, as_array
from fluxlet.ops.kernels.distinct_rows import Rows, values_of, whole
from fluxlet.optim.engine.flow import Flow, Work
from fluxlet.optim.engine.hyperparameters import Hyperparameters
from fluxlet.optim.engine.state import Slot, place_beside, working_dtype
from fluxlet.optim.engine.tables import columns_of, entry, pick
from fluxlet.optim.rules.base import Rule, State, Step
from fluxlet.optim.rules.clip_decay_accumulate import ClipGrad, ClipNorm, SignDecay, WeightDecay

# These have no state, so they can work on the rows that were looked up. A clip leaves the other
# rows at zero; a decay may skip them only on the way to SparseAdam.
_CLIPS, _DECAYS = (ClipGrad, ClipNorm), (SignDecay, WeightDecay)


class Stage:
    """`rule`, with its hyperparameters and state for `params`, at the positions `members`."""

    def __init__(self, rule: Rule, members: Sequence[int], params: Sequence[Param]) -> None:
        self.rule, self.members = rule, tuple(members)
        self.dtype = np.result_type(*(jnp.finfo(working_dtype(p)).dtype for p in params))
        self.hyperparameters = Hyperparameters(rule, len(members), self.dtype)
        scheduled = callable(getattr(rule, "lr", None))
        self._first_rule = self.hyperparameters.current_rules()[0] if scheduled else rule
        # Bound to a copy, or the stage and its slots would be a cycle, freed only much later.
        init = copy.copy(self)._init
        self.slots = [Slot(param, init, by_shape=self.is_built_in) for param in params]

    @property
    def is_built_in(self) -> bool:
        """Whether the rule is ours, and not a user's subclass."""
        return type(self.rule).__module__.startswith("fluxlet.")

    def prepare(self) -> None:
        """Outside any transform: make the state ready for the Params as they are now."""
        for slot in self.slots:
            slot.prepare()
        for table in self.tables().values():
            place_beside(table, self.slots[0].param, whole=True)

    def run(self, flow: Flow) -> None:
        """Replace the members' entries in `flow.updates`, and advance the state."""
        self._run(flow, self.hyperparameters.now())
        self.hyperparameters.tick(self._rows(flow.ticking))

    def tables(self) -> dict[str, Buffer]:
        """The state that has a row for each member."""
        own = self.hyperparameters
        return {"hyperparameters": own.table, "counts": own.counts}

    def options(self) -> dict[str, bool | str]:
        """The settings that choose a formula, which a load cannot change."""
        return {k: value for k, value in vars(self.rule).items() if isinstance(value, bool | str)}

    def _run(self, flow: Flow, table: Array, *other_tables: Array) -> None:
        self._leave_work(flow, (table, *other_tables), list(self._present(flow)))

    def _leave_work(
        self, flow: Flow, tables: Sequence[Array], present: Sequence[tuple[int, int]]
    ) -> None:
        if isinstance(self.rule, ClipNorm):
            flow.settle(self.members)
            flow.clipped |= {i: values_of(flow.updates[i]) for _, i in present}
        # Under jax.jit a rule is traced once for each shape, but cannot draw keys, as a user's may.
        step = jax.jit(self._step) if self.is_built_in else self._step
        rows = {i: row for row, i in present}
        run = functools.partial(
            self._run_one, functools.partial(step, tables, self._rows(flow.live))
        )
        flow.waiting.append(Work(rows, tables, self.slots, self._formula, run))

    def _run_one(self, step: Callable[..., Step], flow: Flow, row: int, i: int) -> None:
        slot, x, g, kind = self.slots[row], flow.weights[i], flow.updates[i], type(self.rule)
        if isinstance(g, Rows) and (kind in _CLIPS or (kind in _DECAYS and i in flow.sparse)):
            flow.updates[i] = Rows(g.indices, step(np.int32(row), None, g.of(x), g.values)[1])
            return
        state, update = step(np.int32(row), slot.read(), x, whole(g, x))
        slot.write(state)
        flow.pass_on(i, update)

    def _step(
        self, tables: Sequence[Array], live: Array, row: Any, state: State, x: Array, g: Array
    ) -> Step:
        real = jnp.finfo(x.dtype).dtype
        values = [columns_of(entry(table, row).astype(real)) for table in tables]
        new, update = self._formula(values, state, x, g)
        pairs = zip(new, jax.tree.leaves(state), strict=True)
        return [jax.lax.select(entry(live, row), *pair) for pair in pairs], update

    def _formula(self, values: Sequence[Sequence[Array]], state: State, x: Array, g: Array) -> Step:
        result = self._apply(self.hyperparameters.bound(values[0]), state, x, g, *values[1:])
        return _checked(type(self.rule).__name__, result, state, x)

    def _init(self, x: Array) -> State:
        return self._first_rule.init(x)

    def _apply(self, rule: Any, state: State, x: Array, g: Array, *others: Any) -> Step:
        return rule.apply(state, x, g)

    def _present(self, flow: Flow) -> Iterator[tuple[int, int]]:
        return ((row, i) for row, i in enumerate(self.members) if i in flow.updates)

    def _rows(self, vector: Array) -> Array:
        """The members' entries of a vector over all owned Params."""
        return pick(vector, self.members)

    def _with_rows(self, vector: Array, rows: Array) -> Array:
        return rows if len(vector) == len(rows) else vector.at[np.array(self.members)].set(rows)

    def _table(self, numbers: Any) -> Buffer:
        """A Buffer with a row of `numbers` for each member."""
        return Buffer(as_array(np.array([numbers] * len(self.members), self.dtype), self.dtype))


def _checked(name: str, result: Any, state: State, x: Array) -> tuple[list[Array], Array]:
    """The leaves of the state, and the update, that the rule called `name` returned."""
    if not isinstance(result, tuple) or len(result) != 2 or not hasattr(result[1], "shape"):
        raise TypeError(f"{name}.apply must return (state, update), got {type(result).__name__}")
    new, update = result
    if update.shape != x.shape:
        raise ValueError(f"{name}.apply gave an update of shape {update.shape} for {x.shape}")
    before, after = jax.tree.leaves(state), [jnp.asarray(leaf) for leaf in jax.tree.leaves(new)]
    if len(after) != len(before):
        raise ValueError(
            f"{name}.apply must return a state shaped as init's, {jax.tree.structure(state)}, "
            f"got {jax.tree.structure(new)}"
        )
    for old, leaf in zip(before, after, strict=True):
        if leaf.shape != old.shape or not np.can_cast(leaf.dtype, old.dtype, "same_kind"):
            raise ValueError(
                f"{name}.apply changed a state of {old.dtype}{list(old.shape)} to "
                f"{leaf.dtype}{list(leaf.shape)}; have init return the latter"
            )
    leaves = [leaf.astype(old.dtype) for old, leaf in zip(before, after, strict=True)]
    return leaves, jnp.asarray(update, x.dtype)

"""Keeping a table's gradient as rows, and the stages of `SparseAdam`."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Param
from fluxlet.core.model.grads import Lookups
from fluxlet.core.tracing.lookups import keep_lookups, lookups_behind
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.distinct_rows import Gradient, Rows, distinct_rows
from fluxlet.optim.engine.flow import Flow
from fluxlet.optim.engine.fused_stages import CorrectedStage, FusedAdamStage
from fluxlet.optim.engine.state import is_on_cpu, working_dtype
from fluxlet.optim.rules.adam import Correction


def rows_if_faster(gradient: Gradient | Lookups, param: Param, replicated: bool) -> Gradient:
    """`gradient` for a rule that updates every row. The CPU's kernels need no table of zeros."""
    if isinstance(gradient, Rows):
        return gradient
    if isinstance(gradient, Lookups):
        return gradient.dense(param.shape, working_dtype(param))
    if not (is_on_cpu(param) and replicated and param.size and working_dtype(param) == np.float32):
        return gradient
    lookups = param.shape and lookups_behind(gradient, most=len(param) - 1)
    if not (lookups and len(lookups.indices) and library.status().isa):
        return gradient
    return _distinct(lookups, param, replicated)


def rows_looked_up(
    gradient: Gradient | Lookups, path: str, param: Param, replicated: bool
) -> Rows | None:
    """`gradient` for `SparseAdam`, or None if it has no rows."""
    if isinstance(gradient, Rows):
        return gradient
    lookups = gradient if isinstance(gradient, Lookups) else lookups_behind(gradient)
    if lookups is None:
        warnings.warn(
            f"The gradient of {path or 'the Param'} is a whole array, so SparseAdam reads all of "
            "it, and counts a row as looked up only if it is not all zero. Give Params that are "
            "not tables to Adam, with optim.Groups. A table keeps its rows if it is only indexed, "
            "outside fl.scan and fl.cond, and its gradient goes straight to the optimiser.",
            stacklevel=2,
        )
        dense: Any = gradient
        lookups = Lookups.where((dense != 0).any(range(1, dense.ndim)), dense)
    return _distinct(lookups, param, replicated) if len(lookups.indices) else None


def _distinct(lookups: Lookups, param: Param, replicated: bool) -> Rows:
    lookups = lookups._replace(values=lookups.values.astype(working_dtype(param)))
    return distinct_rows(lookups, len(param), replicated=replicated)


class SparseStage(CorrectedStage):
    """`SparseAdam` in plain JAX, for when other rules follow it."""

    def __init__(self, rule: Any, members: Sequence[int], params: Sequence[Param]) -> None:
        for param in params:
            if not (param.shape and param.size) or param.dtype.kind == "c":
                raise ValueError(
                    f"SparseAdam needs a table with rows of real numbers, got {param!r}; "
                    "give that to Adam, with optim.Groups"
                )
        super().__init__(rule, members, params)
        for param in params:
            keep_lookups(param)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for slot in state.get("slots", ()):  # Stage.__init__ copies a stage that has none yet.
            keep_lookups(slot.param)

    def _update(self, flow: Flow, table: Array, corrections: Array) -> None:
        flow.settle(self.members)
        for row, i in self._present(flow):
            g, slot = flow.updates[i], self.slots[row]
            assert isinstance(g, Rows)
            old, x, live = slot.read(), g.of(flow.weights[i]), self._rows(flow.live)
            state = jax.tree.map(g.of, old)
            new, update = self._step((table, corrections), live, row, state, x, g.values)
            slot.write([Rows(g.indices, a).into(b) for a, b in zip(new, old, strict=True)])
            flow.updates[i] = Rows(g.indices, update)
        flow.sparse.difference_update(self.members)


class FusedSparseStage(FusedAdamStage, SparseStage):
    """`SparseAdam` as the last rule: one kernel updates the rows of all the tables."""

    sparse = True

    def _update(self, flow: Flow, table: Array, corrections: Array) -> None:
        flow.settle([i for i in self.members if flow.work_for(i)])
        for _, i in self._present(flow):
            flow.moved[i] = flow.updates[i].indices  # type: ignore[union-attr]
        super()._update(flow, table, corrections)

    def _step_sizes(self, lr: Array, correction: Correction) -> tuple[Any, Any]:
        return lr * jnp.sqrt(correction.second) / correction.first, 1

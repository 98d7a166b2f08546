"""A rule at work on a model: what `Optimizer`, the Trainer's step and checkpoints all drive."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet._jax_internals import EAGER, current_trace
from fluxlet.core import Buffer, Handle, Param, as_array, assign, atomic, eagerly, held_writes
from fluxlet.core.arrays import private_copy
from fluxlet.core.model.grads import Lookups
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.distinct_rows import Gradient, Rows, values_of, with_values
from fluxlet.optim.engine.choice import stages_for
from fluxlet.optim.engine.flow import Flow
from fluxlet.optim.engine.fused_stages import AccumulationStage
from fluxlet.optim.engine.one_pass import finish
from fluxlet.optim.engine.pack import packed
from fluxlet.optim.engine.sparse import SparseStage, rows_if_faster, rows_looked_up
from fluxlet.optim.engine.stage import Stage
from fluxlet.optim.engine.state import Master, Slot, is_on_cpu, working_dtype
from fluxlet.optim.rules.adam import SparseAdam
from fluxlet.optim.rules.base import Rule
from fluxlet.optim.rules.clip_decay_accumulate import AccumGrad
from fluxlet.optim.rules.muon import Muon

Gradients = Mapping[int, Gradient | Lookups]
"""Gradients, each under the position of its Param in `Pipeline.owned`."""


class Progress(NamedTuple):
    """The state of a pipeline's accumulation."""

    held: Array
    """The gradients that wait for an update; 0 if any trainable Param has none waiting."""
    updates: Array
    """The windows that have been passed on."""


# By the id of a Param, which the pipeline keeps alive.
_LATEST = weakref.WeakValueDictionary[int, "Pipeline"]()


def latest_pipeline(param: Handle) -> "Pipeline | None":
    """The pipeline whose update of `param` was compiled last, or else the first to be set up."""
    return _LATEST.get(id(param))


class Pipeline:
    """The stages of `rule` in running order, with their state for the Params in `owned`."""

    after_update: Callable[[Array], None] | None = None
    """Called inside each compiled update, with whether any Param has moved."""

    def __init__(self, rule: Rule, owned: Sequence[tuple[str, Param]]) -> None:
        self.owned = owned
        self.params = [param for _, param in owned]
        if eager := current_trace() is EAGER:
            _take_over(self.params)
        self.stages = stages_for(rule, owned)
        self.masters = {
            i: Master(param)
            for i, param in enumerate(self.params)
            if working_dtype(param) != param.dtype
        }
        self.prepare()
        if eager:
            _pack_state(self.stages)

    @property
    def replicated(self) -> bool:
        """Whether every device holds every Param whole."""
        return all(param.sharding.is_fully_replicated for param in self.params)

    def prepare(self) -> None:
        """Catch up with Params that were thawed or moved, which is when a step is traced anew."""
        for param in self.params:
            _LATEST.setdefault(id(param), self)
        with eagerly():
            for master in self.masters.values():
                master.prepare()
            for stage in self.stages:
                stage.prepare()

    @property
    def accumulations(self) -> list[AccumulationStage]:
        """The stages of `AccumGrad`."""
        return [stage for stage in self.stages if isinstance(stage, AccumulationStage)]

    def progress(self) -> Progress:
        """How far `accumulations` have got. It works inside a compiled call too."""
        stages = self.accumulations
        return _progress(
            [(as_array(stage.window), as_array(stage.hyperparameters.counts)) for stage in stages],
            tuple(stage.members for stage in stages),
            tuple(param.trainable for param in self.params),
        )

    def with_rows(self, gradients: Gradients) -> dict[int, Gradient]:
        """Inside a compiled call: `gradients`, with those of tables as `Rows`, and none frozen."""
        sparse, replicated = self._sparse_positions(), self.replicated
        found = {
            i: rows_looked_up(g, *self.owned[i], replicated)
            if i in sparse
            else rows_if_faster(g, self.params[i], replicated)
            for i, g in gradients.items()
            if self.params[i].trainable
        }
        return {i: g for i, g in found.items() if g is not None}

    def update(
        self,
        gradients: Gradients,
        where: Array | bool = True,
        examples: Array | int = 1,
        empty: Array | bool = False,
    ) -> None:
        """Inside a compiled call: update by `gradients`, the mean over `examples`, if `where`.

        An `empty` batch has no gradients, but takes its place in schedules and accumulations.
        """
        self._write(self._run(gradients, where, examples, empty))

    def flush(self) -> None:
        """Inside a compiled call: update by what `AccumGrad` has gathered so far."""
        self._write(self._run({}, where=False, flush=True))

    def clipped_are_finite(self, gradients: Gradients) -> dict[int, Array]:
        """Inside a compiled call: whether each gradient is finite on reaching a clip by norm."""
        with held_writes():  # And never committed.
            clipped = self._run(gradients).clipped
        return {i: jnp.isfinite(g).all() for i, g in clipped.items() if i in gradients}

    def state(self) -> dict[str, Buffer]:
        """Every array that the stages keep, under its name in a checkpoint."""
        self.prepare()
        tables = {
            f"{number}/{name}": table
            for number, stage in enumerate(self.stages)
            for name, table in stage.tables().items()
        }
        return tables | {
            f"{name}/{k}": buffer
            for name, slot in self.slots().items()
            for k, buffer in enumerate(slot.buffers)
        }

    def slots(self) -> dict[str, Slot]:
        """The part of `state` that is kept for one Param each."""
        masters: dict[str, Slot] = {
            f"master/{self.owned[i][0]}": slot for i, slot in self.masters.items()
        }
        return masters | {
            f"{number}/state/{self.owned[i][0]}": slot
            for number, stage in enumerate(self.stages)
            for i, slot in zip(stage.members, stage.slots, strict=True)
        }

    def _sparse_positions(self) -> set[int]:
        return {i for stage in self.stages if isinstance(stage, SparseStage) for i in stage.members}

    def _run(
        self,
        gradients: Gradients,
        where: Array | bool = True,
        examples: Array | int = 1,
        empty: Array | bool = False,
        flush: bool = False,
    ) -> Flow:
        self.prepare()
        _LATEST.update(dict.fromkeys(map(id, self.params), self))
        weights = {
            i: self.masters[i].read() if i in self.masters else param.detach()
            for i, param in enumerate(self.params)
            if param.trainable
        }
        updates = {
            i: with_values(g, values_of(g).astype(weights[i].dtype))
            for i, g in self.with_rows(gradients).items()
        }
        ticking = jnp.full(len(self.params), where)
        live = ticking & np.array([i in updates for i in range(len(ticking))])
        live = live if empty is False else live & ~jnp.asarray(empty)
        sizes = jnp.full(len(ticking), examples, np.float32)
        sparse = self._sparse_positions()
        flow = Flow(weights, updates, live, ticking, sizes, self.replicated, sparse, flush)
        for stage in self.stages:
            stage.run(flow)
        return flow

    def _write(self, flow: Flow) -> None:
        finish(flow)
        for i, weight in flow.results.items():
            new, param = weight, self.params[i]
            if i in self.masters and i in flow.moved:  # Only those rows need rounding again.
                rows = Rows(flow.moved[i], weight)
                new = rows._replace(values=rows.of(weight).astype(param.dtype)).into(param.detach())
            param.set_value(new)
            if i in self.masters:
                self.masters[i].write(weight)  # Second, since a write to the Param resets it.
        if self.after_update:
            self.after_update(flow.live.any())


@functools.partial(jax.jit, static_argnums=(1, 2))
def _progress(
    tables: Sequence[tuple[Array, Array]], members: Sequence[tuple], trainable: Sequence[bool]
) -> Progress:
    held, updates = jnp.zeros((2, len(trainable)), np.int32)
    for (window, counts), rows in zip(tables, map(np.array, members), strict=True):
        held = held.at[rows].add(window[:, 0].astype(np.int32))
        updates = updates.at[rows].set(counts)
    return Progress(held.min(where=np.array(trainable), initial=held.max()), updates.max())


def _take_over(params: Sequence[Param]) -> None:
    """Make the copy of each large Param that its first update would, before moments take room."""
    for param in params:
        if param.trainable and param.dtype == np.float32 and param.nbytes >= 1 << 25:
            with atomic():
                assign({param: private_copy(param.value)}, owned=True)


def _pack_state(stages: Sequence[Stage]) -> None:
    """Pack what the CPU's kernels will update. XLA would need a slice for each part."""
    places = [
        (slot.buffers, k)
        for stage in stages
        if stage.is_built_in and not isinstance(stage.rule, AccumGrad | Muon | SparseAdam)
        for slot in stage.slots
        if is_on_cpu(slot.param) and len(slot.param.sharding.device_set) == 1
        for k, buffer in enumerate(slot.buffers)
        if buffer.dtype == np.float32
    ]
    old = [buffers[k] for buffers, k in places]
    if len({buffer.sharding for buffer in old}) == 1 and library.status().isa:
        for (buffers, k), new in zip(places, packed(old), strict=True):
            buffers[k] = new

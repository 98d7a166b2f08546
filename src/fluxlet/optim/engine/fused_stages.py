"""The stages that work on all their Params together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, Param, as_array
from fluxlet.ops.kernels.adam import AdamCoefficients, adam_update
from fluxlet.ops.kernels.norms import norms
from fluxlet.optim.engine.stage import Flow, Stage, entry, pick
from fluxlet.optim.rules.adam import AdamW, BiasCorrected, Correction, has_adams_formula
from fluxlet.optim.rules.base import Rule, State, Step, filled
from fluxlet.optim.rules.clip_decay_accumulate import AccumGrad, ClipGlobalNorm, p_norm, shrinkage


def new_stage(rule: Rule, members: Sequence[int], params: Sequence[Param], last: bool) -> Stage:
    """The stage that runs `rule`. `last` says that no other rule follows it for these Params."""
    kind = type(rule)
    if isinstance(rule, AccumGrad):
        return AccumulationStage(rule, members, params)
    if isinstance(rule, ClipGlobalNorm):
        return GlobalClipStage(rule, members, params)
    if has_adams_formula(rule) and last and all(p.dtype.kind != "c" for p in params):
        return FusedAdamStage(rule, members, params)
    if kind.init is BiasCorrected.init and kind.apply is BiasCorrected.apply:
        return CorrectedStage(rule, members, params)
    return Stage(rule, members, params)


class CorrectedStage(Stage):
    """A stage of Adam's family, whose bias corrections advance together, in one table."""

    def __init__(self, rule: Any, members: Sequence[int], params: Sequence[Param]) -> None:
        super().__init__(rule, members, params)
        # From the betas as rounded, since those are what the moments decay by.
        b1, b2 = np.array(rule.betas, self.dtype)
        self.corrections = self._table([1 - b1, 1 - b2, 1])

    def tables(self) -> dict[str, Buffer]:
        return super().tables() | {"corrections": self.corrections}

    def _run(self, flow: Flow, table: Array, *other_tables: Array) -> None:
        old = as_array(self.corrections)
        self._update(flow, table, old)
        betas = self.hyperparameters.bound(jnp.unstack(table, axis=1)).betas
        new = _side_by_side(Correction(*jnp.unstack(old, axis=1)).advanced(betas), old)
        self.corrections.set_value(jnp.where(self._rows(flow.live)[:, None], new, old))

    def _update(self, flow: Flow, table: Array, corrections: Array) -> None:
        super()._run(flow, table, corrections)

    def _init(self, x: Array) -> State:
        return self._first_rule._moments(x)  # type: ignore[attr-defined]

    def _apply(self, rule: Any, state: State, x: Array, g: Array, *others: Any) -> Step:
        return rule._update(state, x, g, Correction(*others[0]))


class FusedAdamStage(CorrectedStage):
    """`Adam` or `AdamW` as the last rule: one kernel updates all the moments and weights."""

    def _update(self, flow: Flow, table: Array, corrections: Array) -> None:
        present = dict(self._present(flow))
        if not present:
            return
        rule = self.hyperparameters.bound(jnp.unstack(table, axis=1))
        correction = Correction(*jnp.unstack(corrections, axis=1))
        coefficients = AdamCoefficients(
            live=self._rows(flow.live),
            gradient_scale=1 if flow.factors is None else self._rows(flow.factors),
            beta1=rule.betas[0],
            beta2=rule.betas[1],
            step=rule.lr / correction.first,
            second_scale=1 / correction.second,
            eps=rule.eps,
            decay=rule._decay_rate() if isinstance(rule, AdamW) else 0,
        )
        new = adam_update(
            pick(_side_by_side(coefficients, table), list(present)),
            [flow.updates.pop(i) for i in present.values()],
            [(flow.weights[i], *self.slots[row].read()) for row, i in present.items()],
            replicated=flow.replicated,
        )
        for (row, i), (weight, *moments) in zip(present.items(), new, strict=True):
            flow.results[i] = weight
            self.slots[row].write(moments)


class GlobalClipStage(Stage):
    """`ClipGlobalNorm`."""

    def _run(self, flow: Flow, table: Array, *other_tables: Array) -> None:
        flow.settle()
        gradients = {i: flow.updates[i] for _, i in self._present(flow)}
        if not gradients:
            return
        flow.clipped |= gradients
        each = norms(list(gradients.values()), replicated=flow.replicated)
        norm = p_norm(jnp.where(pick(flow.live, list(gradients)), each, 0), 2)
        factors = shrinkage(norm.astype(self.dtype), table[:, 0])
        flow.factors = self._with_rows(jnp.ones(len(flow.live), self.dtype), factors)


class AccumulationStage(Stage):
    """`AccumGrad`. Each member has a running mean, which stays right when `n` changes."""

    def __init__(self, rule: Rule, members: Sequence[int], params: Sequence[Param]) -> None:
        super().__init__(rule, members, params)
        # For each member: the steps in its window so far, and the examples in its mean, which are
        # negated until it has had a gradient.
        self.window = self._table([0, 0])

    def tables(self) -> dict[str, Buffer]:
        return super().tables() | {"window": self.window}

    def _init(self, x: Array) -> State:
        return filled(x)

    def _run(self, flow: Flow, table: Array, *other_tables: Array) -> None:
        flow.settle()
        steps, before = jnp.unstack(as_array(self.window), axis=1)
        ticking = self._rows(flow.ticking)
        trainable = np.array([i in flow.weights for i in self.members])
        added = jnp.where(ticking & trainable, self._rows(flow.examples), 0).astype(self.dtype)
        steps, examples = steps + ticking, jnp.abs(before) + added
        reached = (before > 0) | (self._rows(flow.live) & (added > 0))
        full = steps > 0 if flow.flush else ticking & (steps >= table[:, 0])
        self._average(flow, jnp.where(added > 0, added / examples, 0))
        flow.live = self._with_rows(flow.live, full & reached & trainable)
        flow.ticking = self._with_rows(flow.ticking, full)
        flow.examples = self._with_rows(flow.examples, examples.astype(flow.examples.dtype))
        window = jnp.stack([steps, jnp.where(reached, examples, -examples)], axis=1)
        self.window.set_value(jnp.where(full[:, None], 0, window))
        updates = self.hyperparameters.counts  # No schedule needs them, but an EMA does.
        updates.set_value(as_array(updates) + full.astype(np.int32))

    def _average(self, flow: Flow, shares: Array) -> None:
        for row, (i, slot) in enumerate(zip(self.members, self.slots, strict=True)):
            if i in flow.weights:
                mean = slot.read()
                g, live = flow.updates.get(i, mean), entry(flow.live, i)
                flow.updates[i] = _running_mean(mean, g, live, entry(shares, row))
                slot.write(flow.updates[i])


@jax.jit
def _running_mean(mean: Array, g: Array, live: Array, share: Array) -> Array:
    g = jnp.where(live, g, 0)  # As in one large batch, of which only a part reaches the Param.
    share = share.astype(jnp.finfo(g.dtype).dtype)
    # A window's first gradient replaces the last mean, which need not even be finite.
    new = jax.lax.select(share == 1, g, mean + share * (g - mean))
    return jax.lax.select(share > 0, new, mean)


def _side_by_side(columns: Sequence[Any], like: Array) -> Array:
    """A table with the rows and dtype of `like`. Unlike `jnp.stack`, it compiles to one loop."""
    table = jnp.zeros((len(like), len(columns)), like.dtype)
    numbers = jax.lax.broadcasted_iota(np.int32, table.shape, 1)
    for number, column in enumerate(columns):
        table = jnp.where(numbers == number, jnp.asarray(column, like.dtype).reshape(-1, 1), table)
    return table

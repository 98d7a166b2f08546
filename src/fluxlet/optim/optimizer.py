"""The Optimizer: a rule, the Params that it trains, and its state for them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet._jax_internals import Tracer
from fluxlet.core import (
    Buffer,
    Jit,
    Param,
    atomic,
    eagerly,
    held_writes,
    params,
    untrained,
)
from fluxlet.core.handles.frames import current_frame
from fluxlet.optim.engine.fused_stages import new_stage
from fluxlet.optim.engine.gradients import by_position
from fluxlet.optim.engine.stage import Flow, Stage, entry
from fluxlet.optim.engine.state import Master, Slot, working_dtype
from fluxlet.optim.rules.base import Rule, checked_rule
from fluxlet.optim.rules.clip_decay_accumulate import ClipGlobalNorm, ClipNorm
from fluxlet.optim.rules.composition import Chain, Select, selected, simple_rules
from fluxlet.optim.rules.validation import NON_NEGATIVE


def setup(rule: Rule, tree: Any) -> "Optimizer":
    """An `Optimizer` that trains the Params of `tree` by `rule`.

    ```pycon
    >>> w = fl.Param(np.float32([1, 2]))
    >>> opt = optim.setup(optim.Descent(0.25), w)
    >>> opt.update(fl.gradient(lambda w: (w * w).sum(), w))
    >>> w.value.tolist()
    [0.5, 1.0]

    ```
    """
    return Optimizer(rule, tree)


class Optimizer:
    """Updates Params in place. Make one with `optim.setup`.

    Its hyperparameters are values on the device: `adjust` and `scale_lr` change them without
    compiling anything again. `update`, `step` and `flush` work under `fl.jit` too.
    """

    def __init__(self, rule: Rule, tree: Any) -> None:
        checked_rule(rule, "the rule")
        self._owned = _floating_params(tree)
        self._params = [param for _, param in self._owned]
        self._stages = list(_stages(rule, self._owned))
        self._masters = {
            i: Master(param)
            for i, param in enumerate(self._params)
            if working_dtype(param) != param.dtype
        }
        self._prepare()

    def update(self, grads: Mapping[Any, Any]) -> None:
        """Take a step along `grads`: a `Grads`, or any mapping from Params or paths to arrays.

        A Param that is frozen, or has no gradient, is left as it is, and so is its state.
        """
        gradients = by_position(grads, self._owned)
        if any(isinstance(stage.rule, ClipNorm | ClipGlobalNorm) for stage in self._stages):
            self._check_norms(gradients)
        self._compiled["update"](gradients)

    def step(self) -> None:
        """`update` by the Params' `.grad` slots, as `fl.backward` left them, and clear those."""
        grads = {param: grad for param in self._params if (grad := param.grad) is not None}
        if grads:
            self.update(grads)
        for param in grads:
            param.zero_grad()

    def flush(self) -> None:
        """Apply what `AccumGrad` has gathered so far, and begin a new window."""
        self._compiled["flush"]()

    def adjust(self, *, within: Select = None, **values: Any) -> None:
        """Set each named hyperparameter in every rule that has it, keeping all state.

        `within`, a part of the model or a predicate `(path, param) -> bool`, limits the change.
        A number for `lr` replaces a schedule. A schedule starts from its beginning, and the first
        use of each compiles the step once.
        """
        chosen = list(self._select(within))
        known = {name for stage, _ in chosen for name in stage.hyperparameters.columns}
        if unknown := sorted(values.keys() - known):
            raise ValueError(
                f"no rule here has a numeric hyperparameter named {', '.join(unknown)}; "
                f"they have {', '.join(sorted(known)) or 'none'}"
            )
        commits = [
            stage.hyperparameters.prepare(own, rows)
            for stage, rows in chosen
            if (own := {n: v for n, v in values.items() if n in stage.hyperparameters.columns})
        ]
        with atomic():
            for commit in commits:
                commit()

    def scale_lr(self, factor: float, *, within: Select = None, minimum: float = 0.0) -> None:
        """Multiply every rate, scheduled or not, by `factor`; no constant one below `minimum`."""
        NON_NEGATIVE.check(factor, "factor")
        NON_NEGATIVE.check(minimum, "minimum")
        chosen = [(s, rows) for s, rows in self._select(within) if s.hyperparameters.has_rate]
        if not chosen:
            raise ValueError("no rule here has an lr; chain optim.Descent(1.0) last to add one")
        with atomic():
            for stage, rows in chosen:
                stage.hyperparameters.scale_rate(factor, minimum, rows)

    @property
    def lr(self) -> float:
        """The rate of the next update. If the rates differ, print the optimiser."""
        tables = [stage.hyperparameters for stage in self._stages]
        rates = {vars(rule)["lr"] for t in tables if t.has_rate for rule in t.current_rules()}
        if len(rates) != 1:
            raise AttributeError(f"the optimiser has {len(rates)} rates; print it to see them")
        return rates.pop()

    @property
    def state(self) -> dict[str, Buffer]:
        """Moments, counts, hyperparameters and master weights: a tree to save beside the model."""
        self._prepare()
        tables = {
            f"{number}/{name}": table
            for number, stage in enumerate(self._stages)
            for name, table in stage.tables().items()
        }
        return tables | {
            f"{name}/{k}": buffer
            for name, slot in self._slots().items()
            for k, buffer in enumerate(slot.buffers)
        }

    def __repr__(self) -> str:
        paths: dict[str, list[str]] = {}
        for (path, _), rule in zip(self._owned, self._current_rules(), strict=True):
            paths.setdefault(repr(rule), []).append(path)
        if len(paths) == 1:
            return f"Optimizer({next(iter(paths))})"
        lines = [f"  {rule} for {_some(names)}" for rule, names in paths.items()]
        return "\n".join(["Optimizer(", *lines, ")"])

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(
                f"setting an optimiser's {name} would do nothing; call adjust({name}=...)"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    @cached_property
    def _compiled(self) -> dict[str, Jit]:
        return {
            "update": Jit(self._apply, name="Optimizer.update"),
            "flush": Jit(lambda: self._apply({}, False, flush=True), name="Optimizer.flush"),
            "check": Jit(self._clipped_are_finite, warn_after=None),
        }

    @property
    def _replicated(self) -> bool:
        return all(param.sharding.is_fully_replicated for param in self._params)

    def _apply(
        self, gradients: dict[int, Array], go: Any = True, examples: int = 1, flush: bool = False
    ) -> None:
        """Inside a compiled call: update by `gradients`, the mean over `examples`, if `go`."""
        flow = self._run_stages(gradients, go, examples, flush)
        flow.settle()
        for i, update in flow.updates.items():
            flow.results[i] = _subtract(flow.weights[i], update, entry(flow.live, i))
        for i, weight in flow.results.items():
            self._params[i].set_value(weight)
            if i in self._masters:
                self._masters[i].write(weight)  # Second, since a write to the Param resets it.

    def _run_stages(self, gradients: dict[int, Array], go: Any, examples: int, flush: bool) -> Flow:
        self._prepare()
        weights = {
            i: self._masters[i].read() if i in self._masters else param.detach()
            for i, param in enumerate(self._params)
            if param.trainable
        }
        updates = {i: g.astype(weights[i].dtype) for i, g in gradients.items() if i in weights}
        ticking = jnp.full(len(self._params), go)
        live = ticking & np.array([i in updates for i in range(len(ticking))])
        sizes = jnp.full(len(ticking), examples, np.float32)
        flow = Flow(weights, updates, live, ticking, sizes, self._replicated, flush)
        for stage in self._stages:
            stage.run(flow)
        return flow

    def _check_norms(self, gradients: dict[int, Array]) -> None:
        if any(isinstance(g, Tracer) for g in gradients.values()):
            return
        for i, finite in self._compiled["check"](gradients).items():
            if not isinstance(finite, Tracer) and not finite:
                raise ValueError(
                    f"cannot clip the gradient of {self._owned[i][0] or 'the Param'}, because its "
                    "norm is not finite; nothing was updated"
                )

    def _clipped_are_finite(self, gradients: dict[int, Array]) -> dict[int, Array]:
        with held_writes():  # And never committed.
            clipped = self._run_stages(gradients, True, 1, False).clipped
        return {i: jnp.isfinite(g).all() for i, g in clipped.items() if i in gradients}

    def _prepare(self) -> None:
        """Catch up with Params that were thawed or moved, which is when a step is traced anew."""
        with eagerly():
            for master in self._masters.values():
                master.prepare()
            for stage in self._stages:
                stage.prepare()

    def _slots(self) -> dict[str, Slot]:
        masters: dict[str, Slot] = {
            f"master/{self._owned[i][0]}": slot for i, slot in self._masters.items()
        }
        return masters | {
            f"{number}/state/{self._owned[i][0]}": slot
            for number, stage in enumerate(self._stages)
            for i, slot in zip(stage.members, stage.slots, strict=True)
        }

    def _select(self, within: Select) -> Iterator[tuple[Stage, list[int]]]:
        """Each stage that serves Params in `within`, with their rows in its tables."""
        if current_frame():
            raise TypeError(
                "adjust and scale_lr cannot run inside a transform. Call them between steps, which "
                "compiles nothing, or make lr a schedule."
            )
        chosen = range(len(self._owned)) if within is None else selected(within, self._owned)
        if not chosen:
            raise ValueError("within= selects none of the optimiser's Params")
        for stage in self._stages:
            if rows := [row for row, i in enumerate(stage.members) if i in chosen]:
                yield stage, rows

    def _current_rules(self) -> list[Rule]:
        chains: list[list[Rule]] = [[] for _ in self._owned]
        for stage in self._stages:
            for i, rule in zip(stage.members, stage.hyperparameters.current_rules(), strict=True):
                chains[i].append(rule)
        return [rules[0] if len(rules) == 1 else Chain(*rules) for rules in chains]


@jax.jit
def _subtract(x: Array, update: Array, live: Array) -> Array:
    return jax.lax.select(live, x - update, x)


def _floating_params(tree: Any) -> list[tuple[str, Param]]:
    owned = [(path, p) for path, p in params(tree).items() if jnp.issubdtype(p.dtype, jnp.inexact)]
    if hidden := untrained(tree):
        reasons = "; ".join(f"{path} ({why})" for path, why in hidden.items())
        warnings.warn(f"These will not be trained: {reasons}", stacklevel=4)
    if not owned:
        raise ValueError(
            f"the {type(tree).__name__} has no floating-point Param to train; "
            "wrap its weights in fl.Param"
        )
    return owned


def _stages(rule: Rule, owned: Sequence[tuple[str, Param]]) -> Iterator[Stage]:
    rules = list(simple_rules(rule, owned, list(range(len(owned)))))
    last_for = {i: number for number, (_, members) in enumerate(rules) for i in members}
    for number, (simple, members) in enumerate(rules):
        last = all(last_for[i] == number for i in members)
        yield new_stage(simple, members, [owned[i][1] for i in members], last)


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths) if len(paths) <= 3 else f"{paths[0]} and {len(paths) - 1} more"

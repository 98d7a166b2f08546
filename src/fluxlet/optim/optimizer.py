"""The Optimizer: a rule, the Params that it trains, and its state for them."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._jax_internals import Tracer
from fluxlet.core import Buffer, Jit, Param, atomic, params, signals, untrained
from fluxlet.core.handles.frames import current_frame
from fluxlet.core.model.selection import Select, nothing_selected
from fluxlet.optim.engine.gradients import by_position
from fluxlet.optim.engine.pipeline import Gradients, Pipeline
from fluxlet.optim.engine.stage import Stage
from fluxlet.optim.rules.base import Rule, checked_rule
from fluxlet.optim.rules.clip_decay_accumulate import ClipGlobalNorm, ClipNorm
from fluxlet.optim.rules.composition import Chain, selected
from fluxlet.optim.rules.optax import FromOptax
from fluxlet.optim.rules.validation import NON_NEGATIVE
from fluxlet.tree import Tree

_OPTAX_ADVICE = (
    "With optax.inject_hyperparams, Optax's own numbers are Buffers in the optimiser's state."
)


def setup(rule: Rule, tree: Tree) -> "Optimizer":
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

    def __init__(self, rule: Rule, tree: Tree) -> None:
        checked_rule(rule, "the rule")
        self._pipeline = Pipeline(rule, _floating_params(tree))

    def update(self, grads: Mapping[Any, Any]) -> None:
        """Take a step along `grads`: a `Grads`, or any mapping from Params or paths to arrays.

        A Param that is frozen, or has no gradient, is left as it is, and so is its state.
        """
        gradients = by_position(grads, self._pipeline.owned)
        if any(isinstance(s.rule, ClipNorm | ClipGlobalNorm) for s in self._pipeline.stages):
            self._check_norms(gradients)
        self._compiled["update"](gradients)

    def step(self) -> None:
        """`update` by the Params' `.grad` slots, as `fl.backward` left them, and clear those."""
        grads = {param: grad for param in self._pipeline.params if (grad := param.grad) is not None}
        with signals.held:
            if grads:
                self.update(grads)
            for param in grads:
                param.zero_grad()

    def flush(self) -> None:
        """Apply what `AccumGrad` has gathered so far, and begin a new window."""
        self._compiled["flush"]()

    def adjust(self, *, within: Select = None, **values: Any) -> None:
        """Set each named hyperparameter in every rule that has it, keeping all state.

        `within` limits the change to the Params that it selects, as in `Groups`.
        A number for `lr` replaces a schedule. A schedule starts from its beginning, and the first
        use of each compiles the step once.
        """
        chosen = list(self._select(within))
        if "lr" in values:
            _refuse_rates_inside_optax(chosen)
        known = {name for stage, _ in chosen for name in stage.hyperparameters.columns}
        if unknown := sorted(values.keys() - known):
            has_optax = any(isinstance(stage.rule, FromOptax) for stage, _ in chosen)
            advice = f". {_OPTAX_ADVICE}" if has_optax else ""
            raise ValueError(
                f"no rule here has a numeric hyperparameter named {', '.join(unknown)}; "
                f"they have {', '.join(sorted(known)) or 'none'}{advice}"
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
        _refuse_rates_inside_optax(chosen := list(self._select(within)))
        chosen = [(stage, rows) for stage, rows in chosen if stage.hyperparameters.has_rate]
        if not chosen:
            raise ValueError("no rule here has an lr; chain optim.Descent(1.0) last to add one")
        with atomic():
            for stage, rows in chosen:
                stage.hyperparameters.scale_rate(factor, minimum, rows)

    @property
    def lr(self) -> float:
        """The rate of the next update. If the rates differ, print the optimiser."""
        tables = [stage.hyperparameters for stage in self._pipeline.stages]
        rates = {vars(rule)["lr"] for t in tables if t.has_rate for rule in t.current_rules()}
        if len(rates) != 1:
            raise AttributeError(f"the optimiser has {len(rates)} rates; print it to see them")
        return rates.pop()

    @property
    def state(self) -> dict[str, Buffer]:
        """Moments, counts, hyperparameters and master weights: a tree to save beside the model."""
        return self._pipeline.state()

    def __repr__(self) -> str:
        paths: dict[str, list[str]] = {}
        for (path, _), rule in zip(self._pipeline.owned, self._current_rules(), strict=True):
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_pipeline" not in state:  # The first release held the pipeline's fields itself.
            self._pipeline = Pipeline.__new__(Pipeline)
            for name in ("owned", "params", "stages", "masters"):
                setattr(self._pipeline, name, vars(self).pop(f"_{name}"))

    @cached_property
    def _compiled(self) -> dict[str, Jit]:
        return {
            "update": Jit(self._pipeline.update, name="Optimizer.update"),
            "flush": Jit(self._pipeline.flush, name="Optimizer.flush"),
            "check": Jit(self._pipeline.clipped_are_finite, warn_after=None),
        }

    def _check_norms(self, gradients: Gradients) -> None:
        if any(isinstance(g, Tracer) for g in jax.tree.leaves(gradients)):
            return
        for i, finite in self._compiled["check"](gradients).items():
            if not isinstance(finite, Tracer) and not finite:
                path, _ = self._pipeline.owned[i]
                raise ValueError(
                    f"cannot clip the gradient of {path or 'the Param'}, because its norm is not "
                    "finite; nothing was updated"
                )

    def _select(self, within: Select) -> Iterator[tuple[Stage, list[int]]]:
        """Each stage that serves Params in `within`, with their rows in its tables."""
        if current_frame():
            raise TypeError(
                "adjust and scale_lr cannot run inside a transform. Call them between steps, which "
                "compiles nothing, or make lr a schedule."
            )
        owned = self._pipeline.owned
        chosen = range(len(owned)) if within is None else selected(within, owned)
        if not chosen:
            raise nothing_selected("within=", owned, "Param of the optimiser")
        for stage in self._pipeline.stages:
            if rows := [row for row, i in enumerate(stage.members) if i in chosen]:
                yield stage, rows

    def _current_rules(self) -> list[Rule]:
        chains: list[list[Rule]] = [[] for _ in self._pipeline.owned]
        for stage in self._pipeline.stages:
            for i, rule in zip(stage.members, stage.hyperparameters.current_rules(), strict=True):
                chains[i].append(rule)
        return [rules[0] if len(rules) == 1 else Chain(*rules) for rules in chains]


def pipeline_of(optimizer: Optimizer) -> Pipeline:
    """What runs `optimizer`, for a step that is compiled elsewhere and for checkpoints."""
    return optimizer._pipeline


def _refuse_rates_inside_optax(chosen: Sequence[tuple[Stage, list[int]]]) -> None:
    """Raise if some Param's only rate is Optax's, and so would stay as it is."""
    served = [(stage, {stage.members[row] for row in rows}) for stage, rows in chosen]
    rated = {i for stage, members in served if stage.hyperparameters.has_rate for i in members}
    if any(isinstance(stage.rule, FromOptax) and members - rated for stage, members in served):
        raise ValueError(
            "the rate of an Optax optimiser cannot be changed from outside. For a factor that can, "
            f"write optim.Chain(optim.from_optax(...), optim.Descent(1.0)). {_OPTAX_ADVICE}"
        )


def _floating_params(tree: Tree) -> list[tuple[str, Param]]:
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


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths) if len(paths) <= 3 else f"{paths[0]} and {len(paths) - 1} more"

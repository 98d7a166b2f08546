"""The learning rate and the gradient's norm, as metrics of a step."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.metrics.base import Metric, Sums
from fluxlet.ops.kernels.norms import norms
from fluxlet.optim.engine.pipeline import Pipeline
from fluxlet.optim.rules.optax import FromOptax

_NAMES = ("lr", "grad_norm")


class Latest(Metric):
    """The value at the last step, in its shortest decimal form: 0.001, not 0.0010000000474."""

    def merge(self, ours: Sums, theirs: Sums) -> Sums:
        return theirs

    def finish(self, value: np.ndarray) -> float:
        return float(str(np.float32(value)))


def checked_names(track: object) -> tuple[str, ...]:
    """What a Trainer's `track` asks for."""
    names = tuple(track) if isinstance(track, Iterable) and not isinstance(track, str) else (track,)
    if not all(isinstance(name, str) and name in _NAMES for name in names):
        raise ValueError(
            f"track must be 'lr', 'grad_norm' or a list of them, got {track!r}; any other metric "
            "is returned by the loss function"
        )
    return tuple(map(str, names))


def check_rate_is_known(pipeline: Pipeline) -> None:
    """Raise unless `lr` can be tracked."""
    if any(isinstance(stage.rule, FromOptax) for stage in pipeline.stages):
        raise ValueError("track cannot show 'lr', because an Optax optimiser does not tell its own")
    if not any(stage.hyperparameters.has_rate for stage in pipeline.stages):
        raise ValueError("track cannot show 'lr', because no rule here has one")


def tracked(
    names: Sequence[str], taken: Iterable[str], pipeline: Pipeline, gradients: Sequence[Array]
) -> dict[str, Array | Metric]:
    """Inside the step, before the update: the metrics called `names`."""
    if clash := sorted(set(names).intersection(taken)):
        raise ValueError(f"the metric name {clash[0]!r} is taken by track=; choose another")
    return {
        name: Latest(value=_rate(pipeline)) if name == "lr" else _norm(gradients, pipeline)
        for name in names
    }


def _rate(pipeline: Pipeline) -> Array:
    """The highest among the Params that train. Those of the rules in a chain multiply."""
    rates = jnp.ones(len(pipeline.params), np.float32)
    has_rate = np.zeros(len(pipeline.params), bool)
    for stage in pipeline.stages:
        if (own := stage.hyperparameters).has_rate:
            column = own.now()[:, own.columns["lr"]].astype(np.float32)
            rates = rates.at[np.array(stage.members)].multiply(column)
            has_rate[list(stage.members)] = True
    return rates.max(where=has_rate & [param.trainable for param in pipeline.params], initial=0)


def _norm(gradients: Sequence[Array], pipeline: Pipeline) -> Array:
    if not gradients:
        return jnp.zeros((), np.float32)
    # The check for non-finite values takes the same norms, and XLA computes them once.
    each = norms(gradients, replicated=pipeline.replicated)
    return norms([each], replicated=True)[0]

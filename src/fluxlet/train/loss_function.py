"""Calling a user's loss function, and checking what it does and returns."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import as_array, modules, naming_layers
from fluxlet.metrics import Mean, Metric
from fluxlet.train.batch_arguments import Arguments
from fluxlet.train.unread_text import standing_in
from fluxlet.tree import Tree


class Reported(NamedTuple):
    """What a loss function returned, checked."""

    values: dict[str, Array]
    """The loss, and each metric that is a scalar."""
    stated: dict[str, Array]
    """The counts of those that were given as a `Mean`."""
    metrics: dict[str, Metric | None]
    """Every metric in order, with None for one that is among `values`."""


def call_loss(loss: Callable[..., Tree], model: Tree, batch: Arguments) -> Tree:
    """`loss(model, *batch)`, while it is being traced."""
    before = _numbers(model)
    try:
        with naming_layers([model]), standing_in(batch) as arguments:
            result = loss(model, *arguments)
    except TypeError as error:
        if not _accepts(loss, 1 + len(batch)):
            error.add_note(
                f"A Trainer calls loss(model, *batch), here with {len(batch)} after the model. "
                "Write, for example, lambda model, x, y: losses.mse(model(x), y), and step(x, y)."
            )
        raise
    if changed := [name for name, n in _numbers(model).items() if before.get(name, n) != n]:
        warnings.warn(
            f"The loss changed the model's {', '.join(changed)}. That happens when the step is "
            "compiled, not at every step: hold a number that changes in an fl.Buffer.",
            RuntimeWarning,
            stacklevel=1,
        )
    return result


def as_reported(result: Tree) -> Reported:
    """The loss and metrics in what a loss function returned."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise TypeError(
            "the loss function must return a scalar or (scalar, metrics), with the metrics in "
            f"a dict by name; the second item is a {type(metrics).__name__}"
        )
    if "loss" in metrics:
        raise ValueError("the metric name 'loss' is taken by the loss itself; choose another")
    if isinstance(loss, Metric) and type(loss) is not Mean:
        raise TypeError(f"the loss must be a scalar or a Mean, got {type(loss).__name__}")
    named, rest = {"loss": loss, **metrics}, {k: _unless_plain(v) for k, v in metrics.items()}
    values = {k: _scalar(v, k) for k, v in named.items() if rest.get(k) is None}
    if type(loss) is not Mean and not jnp.issubdtype(dtype := as_array(loss).dtype, jnp.floating):
        raise TypeError(f"the loss must be a real floating-point number, got {dtype}")
    stated = {k: v.sums["count"].sum() for k, v in named.items() if k in values and type(v) is Mean}
    return Reported(values, stated, rest)


def _unless_plain(value: object) -> Metric | None:
    return value if isinstance(value, Metric) and type(value) is not Mean else None


def _scalar(value: Any, key: str) -> Array:
    name = "the loss" if key == "loss" else f"the metric {key!r}"
    if type(value) is Mean:
        value = value.value
    if value is None or isinstance(value, tuple | list | Mapping | str):
        raise TypeError(f"{name} must be a scalar, got {type(value).__name__}")
    array = as_array(value)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got the shape {array.shape}; take its mean")
    return array.astype(jnp.promote_types(array.dtype, np.float32))


def _accepts(f: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(f).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _numbers(model: Tree) -> dict[str, str]:
    """The Python numbers in the model's attributes, as text so that NaN equals itself."""
    return {
        f"{path}.{name}".lstrip("."): repr(value)
        for path, module in modules(model).items()
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }

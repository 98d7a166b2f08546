"""What is compiled: one training step, and the evaluation of one batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import (
    Buffer,
    Jit,
    RandomStream,
    as_array,
    depends_on,
    eagerly,
    held_writes,
    mode,
    using_stream,
    value_and_gradient,
)
from fluxlet.optim import Optimizer
from fluxlet.optim.gradients import by_position
from fluxlet.optim.slots import place_beside, working_dtype
from fluxlet.train.batches import Arguments, batch_size
from fluxlet.train.guard import Guard, LossScale
from fluxlet.train.layout import Layout

Outcome = tuple[Array, dict[str, Array]]
"""A batch's loss and metrics."""

_PRECISIONS = {None: None, "bf16": jnp.bfloat16, "f16": jnp.float16}


def compute_dtype(precision: Any) -> Any:
    """The dtype that Params are read in, or `None` for their own."""
    if not isinstance(precision, str | None) or precision not in _PRECISIONS:
        raise ValueError(f"precision must be None, 'bf16' or 'f16', got {precision!r}")
    return _PRECISIONS[precision]


class Step:
    """`train` and `evaluate`, each a compiled function from a batch to its `Outcome`."""

    def __init__(
        self, model: Any, loss: Callable, optimizer: Optimizer, dtype: Any, layout: Layout
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.dtype, self.layout = dtype, layout
        self.stream = RandomStream()
        self.scale = LossScale() if dtype is jnp.float16 else None
        self.guard = Guard(optimizer._owned, self.scale is not None)
        layout.replicate(list(self.state().values()))
        self.__setstate__({})

    def state(self) -> dict[str, Buffer]:
        """What a step keeps, apart from the model and the optimiser."""
        scale = {"loss_scale": self.scale.state} if self.scale else {}
        return {"random": self.stream, "counters": self.guard.counters} | scale

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Jit)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.train = Jit(self._train, name="Trainer.step")
        self.evaluate = Jit(self._evaluate, name="Trainer.evaluate")

    def _train(self, *batch: Any) -> Outcome:
        self._prepare()
        size, factor = batch_size(batch), self.scale.factor if self.scale else None
        if size == 0:
            raise ValueError("the batch is empty, so there is nothing to train on")

        def objective(*_: Any) -> tuple[Array, Outcome]:
            loss, metrics = self._outcome(batch)
            return loss if factor is None else loss * factor, (loss, metrics)

        with held_writes() as writes:
            (_, (loss, metrics)), grads = value_and_gradient(objective, self.model, has_aux=True)
        gradients, owned = {}, self.optimizer._owned
        for i, gradient in by_position(grads, owned).items():
            param = owned[i][1]
            gradient = self.layout.scatter(gradient, param).astype(working_dtype(param))
            gradients[i] = gradient if factor is None else gradient / factor
        finite = self.guard.judge(loss, gradients, self.optimizer._replicated)
        writes.commit(where=finite)
        self.optimizer._apply(gradients, finite, size)
        if self.scale:
            self.scale.adapt(loss, finite)
        return self.layout.whole((loss, metrics))

    def _evaluate(self, *batch: Any) -> Outcome:
        self._prepare()
        with mode(False):
            return self.layout.whole(self._outcome(batch))

    def _prepare(self) -> None:
        """Before a trace reads anything: bring all state to where the model is now."""
        self.optimizer._prepare()
        with eagerly():
            for buffer in self.state().values():
                place_beside(buffer, self.optimizer._params[0], whole=True)

    def _outcome(self, batch: Arguments) -> Outcome:
        depends_on(self, "model")
        depends_on(self, "loss")
        with using_stream(self.stream), self.layout.reading_params(self.dtype):
            result = self.loss(self.model, *self.layout.split(batch))
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
            raise TypeError(
                "the loss function must return a scalar or (scalar, metrics), with the metrics in "
                f"a dict by name; the second item is a {type(metrics).__name__}"
            )
        if "loss" in metrics:
            raise ValueError("the metric name 'loss' is taken by the loss itself; choose another")
        named = {name: _scalar(value, f"the metric {name!r}") for name, value in metrics.items()}
        scalar = _scalar(loss, "the loss")
        if not jnp.issubdtype(dtype := as_array(loss).dtype, jnp.floating):
            raise TypeError(f"the loss must be a real floating-point number, got {dtype}")
        return scalar, named


def _scalar(value: Any, name: str) -> Array:
    if value is None or isinstance(value, tuple | list | Mapping | str):
        raise TypeError(f"{name} must be a scalar, got {type(value).__name__}")
    array = as_array(value)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got the shape {array.shape}; take its mean")
    return array.astype(jnp.promote_types(array.dtype, np.float32))

"""What is compiled: one training step, and the evaluation or prediction of one batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fluxlet.core import (
    Buffer,
    Jit,
    Module,
    Param,
    RandomStream,
    atomic,
    call_counting,
    depends_on,
    eagerly,
    held_writes,
    mode,
    peek,
    reached_gradient,
    using_stream,
)
from fluxlet.core.arrays import is_wide
from fluxlet.core.handles.frames import current_frame
from fluxlet.ops.kernels.distinct_rows import Gradient, Rows, values_of, with_values
from fluxlet.optim import EMA, Optimizer
from fluxlet.optim.ema_in_step import EMAInStep
from fluxlet.optim.engine.gradients import by_position
from fluxlet.optim.engine.state import place_beside, working_dtype
from fluxlet.optim.optimizer import pipeline_of
from fluxlet.placement.target import tracing_for
from fluxlet.train.batch_arguments import Arguments, batch_size, map_arrays
from fluxlet.train.frozen_base import FrozenBase
from fluxlet.train.inspection.find_nan import find_nan
from fluxlet.train.loss_function import Reported, as_reported, call_loss
from fluxlet.train.loss_scale import LossScale
from fluxlet.train.means import Outcome
from fluxlet.train.nonfinite import PATIENCE, Counts, Guard, commit_if
from fluxlet.train.parallel.single_device import Strategy
from fluxlet.train.predictions import call_predictor
from fluxlet.train.running_ahead import LAG, LateChecks, is_remote
from fluxlet.train.tracking import tracked
from fluxlet.train.unread_text import BatchJit
from fluxlet.train.weighting import Weighting, single_count
from fluxlet.tree import Tree

Gradients = dict[int, Gradient]

_PRECISIONS = {None: None, "bf16": jnp.bfloat16, "f16": jnp.float16}
_STEPPING = -1


def compute_dtype(precision: object) -> DTypeLike | None:
    """The dtype that Params are read in, or `None` for their own."""
    if not isinstance(precision, str | None) or precision not in _PRECISIONS:
        raise ValueError(f"precision must be None, 'bf16' or 'f16', got {precision!r}")
    return _PRECISIONS[precision]


def checked_model(model: Tree) -> Tree:
    """A user's `model=`, unless it is a likely slip for the average."""
    if isinstance(model, EMA | str | bool):
        raise TypeError(
            f"model must be a model, such as trainer.ema.model, got {type(model).__name__}"
        )
    return model


class Subject(Module):
    """A model and a function as one argument, whose numbers and text are not a batch's."""

    def __init__(self, model: Tree, f: Callable[..., Tree] | None = None) -> None:
        self.model, self.f = model, f


class Step:
    """`train` and `evaluate`, each a compiled function from a batch to its `Outcome`."""

    base: FrozenBase | None = None
    """What checkpoints leave out, if anything."""
    ema: EMAInStep | None = None
    track: tuple[str, ...] = ()
    """The metrics that the step adds to the loss function's."""

    def __init__(
        self,
        model: Tree,
        loss: Callable,
        optimizer: Optimizer,
        dtype: DTypeLike | None,
        strategy: Strategy,
        ema: EMAInStep | None,
        track: tuple[str, ...],
    ) -> None:
        self.model, self.loss, self.optimizer = model, loss, optimizer
        self.dtype, self.strategy = dtype, strategy
        self.pipeline = pipeline_of(optimizer)
        self.ema, self.track = ema, track
        if ema:
            self.pipeline.after_update = ema.follow
        self.stream = RandomStream()
        self.scale = LossScale() if dtype is jnp.float16 else None
        self.guard = Guard(self.pipeline.owned, self.scale is not None)
        self.weighting = Weighting()
        strategy.replicate(list(self.state().values()))
        self._count: int | None = 0  # None when only the device knows.
        self._compile()

    @property
    def count(self) -> int:
        """The training steps so far. It is kept on the host too, so that asking does not wait."""
        if self._count is None:
            self._count = self.guard.counts().steps
        return self.guard.counts().steps if self._count == _STEPPING else self._count

    @property
    def is_remote(self) -> bool:
        """Whether the model is where batches must be copied to, as on a GPU."""
        return is_remote(self.pipeline.params[0])

    def forget_count(self) -> None:
        """To call before the counters on the device are replaced."""
        self._count, self._late = None, LateChecks()

    def note_count(self, count: int) -> None:
        """To call after steps that `run` did not make."""
        self._count = count

    def unchecked_steps(self) -> int:
        """How many more steps pass before the one after which `run` checks anything."""
        count = self.count
        if self._accumulates and (count < PATIENCE or count % PATIENCE == 0):
            return 0
        return PATIENCE - 1 - count % PATIENCE

    def run(self, batch: Arguments) -> tuple[Any, ...]:
        """Train on a batch from `strategy.put`, count the step, and return `Outcome.trimmed`."""
        if current_frame():
            raise TypeError(
                "Trainer.step compiles itself, and cannot run inside a transform; for a step of "
                "your own under fl.jit or fl.scan, use optim.setup and fl.gradient"
            )
        if (count := self._count) is None or count == _STEPPING:
            count = self.count
        # A signal's handler may run just before the step or just after, and raise, step or load.
        self._count = _STEPPING
        outcome = self.strategy.call(self.train, *batch)
        self._count = count + 1 if self._count == _STEPPING else None
        if count % PATIENCE == PATIENCE - 1:
            search = partial(find_nan, self, batch)
            self._check(count, self.guard.counters, partial(self.guard.check, search))
        if self._accumulates and (count < PATIENCE or count % PATIENCE == 0):
            self._check(count, self.weighting.state, self.weighting.check)
        if self._late.waiting:
            self._late.run(count)
        return outcome

    def check(self) -> Counts:
        """Wait for the steps so far, make every check that is owed, and count them."""
        self._late.run(self.count + LAG)
        return self.guard.check()

    def _check(self, count: int, buffer: Buffer, check: Callable[[np.ndarray], object]) -> None:
        """Reading `buffer` waits for the step, so on a GPU it is read some steps later."""
        if self.is_remote:
            self._late.add(count, buffer, check)
        else:
            with atomic():
                numbers = np.array(peek(buffer))
            check(numbers)

    def lower(self, batch: Arguments, device: jax.Device | None) -> jax.stages.Lowered:
        """`train` for a batch from `strategy.put`, where the model is or else on `device`."""
        if device is None:
            lower = partial(self.strategy.call, self.train.lower)
            return self.train.with_needed_text(lower, batch)
        # Another platform's trace must not be found by the real steps.
        apart = BatchJit(self.train.function, name="Trainer.step")
        with tracing_for(device.platform):
            return apart.with_needed_text(partial(apart.lower_for, device), batch)

    def chosen(self, model: Tree) -> Tree:
        """What a user's `model=` stands for. It may be the average, taken some time ago."""
        if self.ema:
            self.ema.refresh()
        return self.model if model is None else checked_model(model)

    def state(self) -> dict[str, Buffer]:
        """What a step keeps, apart from the model and the optimiser."""
        scale = {"loss_scale": self.scale.state} if self.scale else {}
        weighting = {"weighting": self.weighting.state} if self.pipeline.accumulations else {}
        return {"random": self.stream, "counters": self.guard.counters} | scale | weighting

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(value, Jit | LateChecks)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "layout" in state:  # From the first release.
            self.strategy, self.pipeline = vars(self).pop("layout"), pipeline_of(self.optimizer)
            self.forget_count()
            self.weighting = Weighting()
        self._compile()

    def _compile(self) -> None:
        # Jit keeps all the digits of a NumPy batch only if it sees a float64 Param before tracing.
        wide = tuple(filter(is_wide, self.pipeline.params))
        self._accumulates, self._late = bool(self.pipeline.accumulations), LateChecks()
        # Programs that referred back to us would keep the model until the cycle collector ran.
        parts = Step.__new__(Step)
        vars(parts).update(self.__getstate__())
        self.train = BatchJit(partial(parts._train, wide), name="Trainer.step")
        self.evaluate = BatchJit(partial(parts._evaluate, wide), name="Trainer.evaluate")
        self.predict = BatchJit(partial(parts._predict, wide), name="Trainer.predict")

    def _train(self, _wide: tuple[Param, ...], /, *batch: Tree) -> tuple[Any, ...]:
        self._prepare(training=True)
        size, factor = batch_size(batch), self.scale.factor if self.scale else None
        if size == 0:
            raise ValueError("the batch is empty, so there is nothing to train on")

        with held_writes() as writes:
            outcome, stated, gradients = _counted(lambda: self._gradients(batch, factor), size)
        loss, (weight, empty) = outcome.loss, self._weight(outcome, size)
        # The gradient of a Mean of nothing may well be that of 0 / 0.
        entries = {i: values_of(gradient) for i, gradient in gradients.items()}
        finite = self.guard.judge(
            loss, entries, writes.written, self.pipeline.replicated, stated and empty
        )
        if self.track:
            own = tracked(self.track, outcome.metrics, self.pipeline, list(entries.values()))
            outcome = outcome._replace(metrics=outcome.metrics | own)
        commit_if(finite, writes, self.pipeline.replicated)
        self.pipeline.update(gradients, where=finite, examples=weight, empty=empty)
        if self.scale:
            self.scale.adapt(loss, finite)
        return map_arrays(self.strategy.whole, outcome.trimmed())

    def _weight(self, outcome: Outcome, rows: int) -> tuple[Array | int, Array | bool]:
        """The gradient's weight in an accumulation, and whether there is nothing to learn."""
        if outcome.counts is None:
            return rows, False
        count = outcome.counts[0]
        empty = (count == 0) & (outcome.loss == 0)  # A term that needs no labels still trains.
        return self.weighting.weight(count, rows) if self._accumulates else count, empty

    def _gradients(self, batch: Arguments, factor: Array | None) -> tuple[Reported, Gradients]:
        def objective(*_: Tree) -> tuple[Array, Reported]:
            reported = self._reported(batch)
            loss = reported.values["loss"]
            return loss if factor is None else loss * factor, reported

        (_, reported), grads, reached = reached_gradient(objective, self.model)
        owned = self.pipeline.owned
        # As after fl.backward: no decay or momentum for an unused layer.
        used = {i: g for i, g in by_position(grads, owned).items() if owned[i][1] in reached}
        gradients = self.pipeline.with_rows(used)
        for i, gradient in gradients.items():
            values, param = values_of(gradient), owned[i][1]
            if not isinstance(gradient, Rows):
                values = self.strategy.scatter(values, param).astype(working_dtype(param))
            gradients[i] = with_values(gradient, values if factor is None else values / factor)
        return reported, gradients

    def _evaluate(
        self, _wide: tuple[Param, ...], /, *batch: Tree, subject: Subject | None = None
    ) -> Outcome:
        self._prepare()
        with mode(False):
            outcome, *_ = _counted(lambda: (self._reported(batch, subject), {}), batch_size(batch))
        return map_arrays(self.strategy.whole, outcome)

    def _predict(self, _wide: tuple[Param, ...], /, *batch: Tree, subject: Subject) -> Tree:
        self._prepare()
        with mode(False), using_stream(self.stream), self.strategy.reading_params(self.dtype):
            result = call_predictor(subject.f, subject.model, self.strategy.split(batch))
        return map_arrays(self.strategy.whole, result)

    def _prepare(self, training: bool = False) -> None:
        """Before a trace reads anything: bring all state to where the model is now."""
        self.pipeline.prepare()
        if self.ema:
            self.ema.prepare(training)
        with eagerly():
            for buffer in self.state().values():
                place_beside(buffer, self.pipeline.params[0], whole=True)

    def _reported(self, batch: Arguments, subject: Subject | None = None) -> Reported:
        depends_on(self, "model")
        depends_on(self, "loss")
        model = self.model if subject is None else subject.model
        with using_stream(self.stream), self.strategy.reading_params(self.dtype):
            result = call_loss(self.loss, model, self.strategy.split(batch))
        return as_reported(result)


def _counted(
    f: Callable[[], tuple[Reported, Gradients]], rows: int
) -> tuple[Outcome, bool, Gradients]:
    """What `f` reports, with its counts; whether the loss states its own; and the gradients."""

    def values_first() -> tuple[dict[str, Array], Any]:
        (values, *rest), gradients = f()
        return values, (*rest, gradients)

    (values, (stated, metrics, gradients)), found = call_counting(values_first)
    counts = [stated[k] if k in stated else single_count(found[k], rows) for k in values]
    vector = None
    if any(count is not None for count in counts):
        vector = jnp.stack([jnp.asarray(rows if n is None else n, jnp.float32) for n in counts])
    named = {name: values.get(name, metric) for name, metric in metrics.items()}
    return Outcome(values["loss"], vector, named), "loss" in stated, gradients

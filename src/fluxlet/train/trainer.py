"""The Trainer."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import jax
import numpy as np

from fluxlet.data.collate import ready_for_jax
from fluxlet.optim import EMA, Optimizer, Rule
from fluxlet.optim.ema_in_step import EMAInStep
from fluxlet.optim.rules.base import checked_rule
from fluxlet.train.batch_arguments import JAX_TYPES, check_loader, is_jax_array
from fluxlet.train.callbacks import Callback
from fluxlet.train.feeds import copied_ahead
from fluxlet.train.fit import Fit
from fluxlet.train.fit_arguments import FitArguments
from fluxlet.train.frozen_base import FrozenBase, checked_save
from fluxlet.train.history import History
from fluxlet.train.inspection.find_nan import find_nan
from fluxlet.train.inspection.profile import profile
from fluxlet.train.inspection.table import Profile
from fluxlet.train.means import Means
from fluxlet.train.parallel.mesh import new_strategy
from fluxlet.train.parallel.single_device import Strategy
from fluxlet.train.predictions import Predictions
from fluxlet.train.quiet_steps import QuietSteps
from fluxlet.train.resume import Resumer
from fluxlet.train.step import Step, Subject, compute_dtype
from fluxlet.train.tracking import check_rate_is_known, checked_names


class Trainer:
    """Trains `model` in place, with one compiled program for forward, backward and update.

    Args:
        model: Any tree that holds Params.
        loss: `loss(model, *batch)` returns a scalar or an `fl.metrics.Mean`, alone or with a
            dict of scalars and `fl.metrics`.
        rule: How to update, such as `optim.Adam(1e-3)`.
        precision: `"bf16"` or `"f16"` computes in half precision, on float32 weights and moments.
        devices: A list of JAX devices, or `"all"`, to split each batch over.
        shard: `"params"` also splits the weights and the optimiser's state over `devices`.
        save: `"trainable"` leaves frozen Params out of checkpoints, unless they have changed.
        ema: A decay, such as 0.999, to keep an average of the weights in `trainer.ema.model`.
        track: `"lr"`, `"grad_norm"` or both in a list, to have them among the training metrics.

    ```pycon
    >>> x = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    >>> loader = data.DataLoader((x, 3 * x + 1), batch_size=16, shuffle=True)
    >>> loss = lambda model, x, y: losses.mse(model(x), y)
    >>> trainer = fl.Trainer(nn.Dense(1, 1), loss, optim.Descent(0.5))
    >>> history = trainer.fit(loader, epochs=5, progress=False)
    >>> trainer.steps, trainer.evaluate(loader)["loss"] < 1e-4
    (20, True)

    ```
    """

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any],
        rule: Rule,
        *,
        precision: str | None = None,
        devices: Sequence[jax.Device] | str | None = None,
        shard: str = "data",
        save: str = "all",
        ema: float | None = None,
        track: str | Iterable[str] = (),
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function of (model, *batch), got {loss!r}")
        checked_rule(rule, "the Trainer's third argument")
        dtype, strategy = compute_dtype(precision), new_strategy(devices, shard)
        names = checked_names(track)
        base = FrozenBase(model) if checked_save(save) else None
        strategy.place(model)
        optimizer = Optimizer(rule, model)
        average = None if ema is None else EMAInStep(model, ema)
        self._step = Step(model, loss, optimizer, dtype, strategy, average, names)
        if "lr" in names:
            check_rate_is_known(self._step.pipeline)
        self._step.base = base
        self._resumer = Resumer(self._step)
        self._quiet = QuietSteps()
        self._fit: Fit | None = None

    @property
    def model(self) -> Any:
        """The model being trained: the very object that was given."""
        return self._step.model

    @property
    def optimizer(self) -> Optimizer:
        """The optimiser, whose `adjust` and `scale_lr` change the next step."""
        return self._step.optimizer

    @property
    def ema(self) -> EMA | None:
        """With `ema=`, the average: its `.model` moves with each update, by its `.decay`."""
        return self._step.ema

    @property
    def steps(self) -> int:
        """The steps so far, skipped ones included."""
        return self._step.count

    @property
    def skipped(self) -> int:
        """The steps that changed nothing, because a loss, gradient or Buffer was not finite."""
        return self._step.guard.counts().skipped

    @property
    def compilations(self) -> int:
        """How often the training step has been compiled."""
        return self._step.train.compilations

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by for the backward pass: 1 unless the precision is f16."""
        scale = self._step.scale
        return 1.0 if scale is None else float(np.asarray(scale.state.value)[0])

    @property
    def history(self) -> History:
        """The metrics of every epoch or validation so far, over all calls to `fit`."""
        return self._resumer.history()

    @property
    def is_main(self) -> bool:
        """Whether this is the process that shows progress and writes files."""
        return self._step.strategy.is_main

    def step(self, *batch: Any) -> jax.Array:
        """Train on one batch, and return its loss. On a GPU it does not wait for the result.

        A step whose loss or gradient is not finite, or that would make a Buffer so, changes no
        weight, moment or statistic, and is counted in `skipped`. A run of 50 to 100 of them raises
        `FloatingPointError`. Across several processes, each passes its own part of the batch.
        """
        for argument in batch:
            if type(argument) not in JAX_TYPES and not is_jax_array(argument):
                batch = ready_for_jax(batch)
                break
        step = self._step
        if type(step.strategy) is not Strategy:
            _, batch = step.strategy.put(batch)
        return step.run(batch)[0]

    def fit(
        self,
        loader: Iterable[Any],
        epochs: int = 1,
        *,
        steps: int | None = None,
        validation: Iterable[Any] | None = None,
        validate_every: int | None = None,
        callbacks: Iterable[Callback] = (),
        checkpoint: str | os.PathLike | None = None,
        checkpoint_every: int | None = None,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` more passes over `loader`, or `steps` more, and return the history.

        Args:
            loader: A `DataLoader`, or any iterable of batches that can be read again. A tuple or
                list is unpacked into the loss's arguments, and anything else is one argument.
            epochs: The number of passes.
            steps: In place of `epochs`: this many steps, over as many passes as they take. The
                loader may be endless. A second call on the same loader goes on where this stops.
            validation: Batches to `evaluate` after each epoch and at the end, as `val_loss` and
                so on.
            validate_every: Validate after this many steps instead of after each epoch. The
                history, the callbacks' `on_epoch` and the checkpoint follow the validations.
            callbacks: Objects of `fl.callbacks.Callback`.
            checkpoint: A file to save to after each epoch, and on SIGTERM. A new Trainer that finds
                it loads it and skips the work that it records, so running a script again finishes
                it.
            checkpoint_every: Also save whenever `steps` is a multiple of this.
            progress: Show a bar with the mean metrics and the samples trained each second.
        """
        if self._fit is not None:
            raise RuntimeError("fit is already running; a callback cannot call it again")
        options = (validation, callbacks, checkpoint, checkpoint_every, progress)
        call = FitArguments(loader, epochs, *options, steps, validate_every).checked(self.is_main)
        self._fit = Fit(self, self._step, self._resumer, self._quiet, call)
        try:
            self._fit.run()
        finally:
            self._fit = None
        return self.history

    def stop(self) -> None:
        """Make the running `fit` return after its current step or epoch, checkpoint saved."""
        if self._fit is not None:
            self._fit.stopped = True

    def evaluate(self, loader: Iterable[Any], *, model: Any = None) -> dict[str, Any]:
        """The `"loss"` and metrics over all of `loader`, each batch weighted by its count.

        Layers run in test mode, unless `fl.trainmode` has pinned them. `model`, such as
        `trainer.ema.model`, is given to the loss in place of the Trainer's.
        """
        check_loader(loader, "the loader", 1)
        strategy, means = self._step.strategy, Means(finite_only=False)
        other = {} if model is None else {"subject": Subject(self._step.chosen(model))}
        evaluate = partial(self._step.evaluate, **other)
        strategy.align(loader)
        with closing(strategy.batches(loader)) as batches:
            for size, batch in copied_ahead(batches, loader, self._step.pipeline.params):
                means.add(strategy.call(evaluate, *batch), size)
        self._step.weighting.warn(means.by_rows())
        if not (result := means.result()):
            raise ValueError("the loader gave no batches to evaluate")
        return result

    def predict(
        self, loader: Iterable[Any], f: Callable[..., Any] | None = None, *, model: Any = None
    ) -> Any:
        """`f(model, *batch)` for each batch, in test mode, joined by rows into NumPy arrays.

        By default it is the model on the batch's first item. The result may be a tuple or dict of
        arrays. Rows are in the order of the data, even if a `DataLoader` shuffles or buckets them.
        `model` is as for `evaluate`.
        """
        check_loader(loader, "the loader", 1)
        if f is not None and not callable(f):
            raise TypeError(f"f must be a function of (model, *batch), got {type(f).__name__}")
        strategy, subject = self._step.strategy, Subject(self._step.chosen(model), f)
        strategy.align(loader)
        predict, predictions = partial(self._step.predict, subject=subject), Predictions(loader)
        with closing(strategy.batches(loader)) as batches:
            for _, batch in copied_ahead(batches, loader, self._step.pipeline.params):
                predictions.add(strategy.call(predict, *(batch[:1] if f is None else batch)))
        return predictions.joined()

    def lower(self, *batch: Any, device: jax.Device | None = None) -> jax.stages.Lowered:
        """The training step for `batch`, lowered but not run. `.compile()` on it gives XLA's
        optimised program and its memory.

        With `device`, it is the step that this model would get there. Nothing is moved, so that
        may be a device that only compiles, from `jax.experimental.topologies`.
        """
        strategy = self._step.strategy
        if device is not None and not hasattr(device, "platform"):
            raise TypeError(
                f"device must be a JAX device, such as jax.devices()[0], got {device!r}"
            )
        if device is not None and type(strategy) is not Strategy:
            raise ValueError(
                "This Trainer splits its step over its own devices, so it cannot be lowered for "
                "one other; leave out device=, or make the Trainer without devices="
            )
        return self._step.lower(strategy.put(ready_for_jax(batch))[1], device)

    def profile(self, *batch: Any) -> Profile:
        """Where the compiled step's time goes, by layer. It trains nothing.

        The result prints as a table. Its `.seconds` has the time of each path, without that of the
        layers in it; `.forward`, `.backward` and `.kernels` have the table's other columns.
        """
        return profile(self._step, batch)

    def find_nan(self, *batch: Any) -> str | None:
        """The path of the layer where the step's loss, or else its gradient, stops being finite.

        It is None if the step would not be skipped, `"(loss)"` for the loss function, and
        `"(model)"` for the root's own code. A path's `.reason` says more. It trains nothing.
        """
        return find_nan(self._step, self._step.strategy.put(ready_for_jax(batch))[1])

    def save(self, path: str | os.PathLike) -> None:
        """Write the model and all that continuing exactly needs to one safetensors file.

        The write is atomic. `fl.load` reads just the model out of it. Across several processes,
        all must call it.
        """
        self._resumer.save(path)

    def load(self, path: str | os.PathLike) -> None:
        """Become the Trainer that was saved at `path`, or raise and change nothing.

        The next `fit` takes up its loader's position and its callbacks' state. If the file stops
        mid-epoch, the rest of that epoch is the first of its `epochs`.
        """
        self._resumer.load(path)

    def __repr__(self) -> str:
        return f"Trainer({type(self.model).__name__}, {self.optimizer!r}, steps={self.steps})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _quiet=QuietSteps())
        if "_resumer" not in state:  # From the first release.
            del vars(self)["_layout"], vars(self)["_steps"]
            self._resumer = Resumer.from_flags(vars(self))

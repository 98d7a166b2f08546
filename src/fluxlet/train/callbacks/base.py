"""The base class of callbacks."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fluxlet.train.trainer import Trainer


class Callback:
    """The base of all callbacks: override the methods that you need.

    `metrics` maps `"loss"` and the loss function's metrics to Python floats. Any method may call
    `trainer.stop()` or adjust `trainer.optimizer`. With several processes, callbacks run in each,
    on the same metrics; write files only where `trainer.is_main`.

    ```pycon
    >>> class StopWhenGood(fl.callbacks.Callback):
    ...     def on_epoch(self, trainer, metrics):
    ...         if metrics["loss"] < 0.01:
    ...             trainer.stop()

    ```
    """

    def on_step(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after each step, with that batch's metrics."""

    def on_epoch(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Called after each epoch, with its means and, under `val_` names, the validation's.

        With `fit(validate_every=)` it is called after each validation instead.
        A number that it sets in `metrics` goes to the later callbacks and into the history.
        """

    def on_resume(self, trainer: "Trainer") -> None:
        """Called when `fit` takes up a run from its checkpoint, after `load_state_dict`."""

    def on_end(self, trainer: "Trainer") -> None:
        """Called when `fit` returns or raises."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, strings and arrays, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up what `state_dict` gave. By default, each entry becomes an attribute."""
        vars(self).update(state)

    def _steps_apart(self) -> int:
        """`on_step` does nothing unless the count of steps is a multiple of this."""
        return 1

    def _check(self, checkpoint: str | None, writes_files: bool) -> None:
        """Raise before `fit` begins for what would fail, or do harm, only after an epoch."""

    def _on_last_epoch(self, trainer: "Trainer") -> None:
        """Called when all of a call's epochs are done and saved, in this run or an earlier one."""

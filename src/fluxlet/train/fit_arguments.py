"""The arguments of one call of `Trainer.fit`, and their checks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from fluxlet._checks import checked_count
from fluxlet.io.atomic_write import FilePath, check_writable
from fluxlet.train.batch_arguments import check_loader
from fluxlet.train.callbacks import Callback, EarlyStopping, SaveBest
from fluxlet.train.checkpoint import full_path


@dataclass(frozen=True)
class FitArguments:
    """What `Trainer.fit` was given, which documents them."""

    loader: Iterable[Any]
    epochs: int
    validation: Iterable[Any] | None
    callbacks: Iterable[Callback]
    checkpoint: FilePath | None
    checkpoint_every: int | None
    progress: bool
    steps: int | None = None
    validate_every: int | None = None

    def checked(self, writes_files: bool) -> "FitArguments":
        """These, if they are valid, with the callbacks in a list and the checkpoint's full path."""
        check_loader(self.loader, "the loader", 1)  # First, for Keras's fit(x, y).
        epochs = checked_count(self.epochs, "epochs", least=0)
        check_loader(self.loader, "the loader", epochs)
        steps, every = self._checked_steps(epochs), self.validate_every
        every = None if every is None else checked_count(every, "validate_every", least=1)
        if self.validation is not None:
            check_loader(self.validation, "validation", 2 if steps or every else epochs)
        callbacks = _checked_callbacks(self.callbacks)
        checkpoint = self._checked_checkpoint(writes_files)
        for callback in callbacks:
            callback._check(checkpoint, writes_files)
        counts = {"epochs": epochs, "steps": steps, "validate_every": every}
        return replace(self, callbacks=callbacks, checkpoint=checkpoint, **counts)  # type: ignore[arg-type]

    def _checked_steps(self, epochs: int) -> int | None:
        if self.steps is None:
            return None
        if epochs != 1:
            raise ValueError(
                f"fit takes epochs or steps, got epochs={epochs} and steps={self.steps!r}; steps "
                "go over as many epochs as they need"
            )
        return checked_count(self.steps, "steps", least=0)

    def _checked_checkpoint(self, writes_files: bool) -> str | None:
        if self.checkpoint_every is not None:
            checked_count(self.checkpoint_every, "checkpoint_every", least=1)
            if self.checkpoint is None:
                raise ValueError("checkpoint_every needs a checkpoint= path to write to")
        if self.checkpoint is None:
            return None
        path = full_path(self.checkpoint)
        if writes_files:
            check_writable(path)
        return path


def _checked_callbacks(callbacks: Iterable[Callback] | Callback) -> list[Callback]:
    given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in given:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks must be fl.callbacks.Callback objects, got {callback!r}")
    if any(isinstance(callback, SaveBest) for callback in given):
        # Older weights that were put back must not be saved as those of this epoch.
        given.sort(key=lambda c: isinstance(c, EarlyStopping) and c.restore_best)
    return given

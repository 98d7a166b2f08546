"""Trainers that were pickled part-way through a run, and how each run goes on.

Pickles name the functions and classes of this file, so those must stay.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np

import fluxlet as fl
from fluxlet import data, losses, optim
from tests.oracle import normal


def loss(model, x):
    return losses.mse(model["w"] * x, x**2)


def shuffled(seed):
    return data.DataLoader(normal(8, 2, seed=1), 2, shuffle=True, seed=seed)


def new_trainer(kind=fl.Trainer):
    return kind({"w": fl.Param(np.float32([1, 2]))}, loss, optim.Momentum(0.1))


class StopAtSix(fl.callbacks.Callback):
    """Stops in the middle of the second epoch, with a pickle of the Trainer from inside `fit`."""

    def on_step(self, trainer, metrics):
        if trainer.steps == 6:
            self.pickled = pickle.dumps(trainer)
            trainer.stop()


class Carrying(fl.Trainer):
    """Carries its checkpoint's bytes, since the file will be gone when the pickle is read."""

    def load(self, path):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "run").write_bytes(self.checkpoint_bytes)
            super().load(Path(folder, "run"))


def paused_trainers():
    found = {name: new_trainer() for name in ("stopped mid-epoch", "just loaded", "replayed")}
    stopped, loaded, replayed = found.values()
    replaying = found["still replaying"] = new_trainer(Carrying)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run")
        options = {"checkpoint": path, "progress": False}
        stopped.fit(shuffled(0), 1, **options)
        replayed.fit(shuffled(0), 1, **options)
        stopped.fit(shuffled(0), 3, callbacks=[StopAtSix()], **options)
        loaded.load(path)
        replaying.checkpoint_bytes = path.read_bytes()
        replaying.fit(shuffled(0), 1, **options)
        replaying.optimizer.scale_lr(0.5)  # The next call must undo this, by loading again.
    return found


def running_trainers():
    stop = StopAtSix()
    new_trainer().fit(shuffled(0), 3, callbacks=[stop], progress=False)
    return {"inside a callback": pickle.loads(stop.pickled)}


def continued(trainer):
    """The loader has another seed, so the weights show whether its position was restored."""
    before = len(trainer.history)
    history = trainer.fit(shuffled(9), 2, progress=False)
    return [before, trainer.steps, history["loss"], trainer.model["w"].value]


def continued_from_file(trainer):
    other = new_trainer()
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(Path(folder, "run"))
        other.load(Path(folder, "run"))
    return [len(trainer.history), *continued(other)]

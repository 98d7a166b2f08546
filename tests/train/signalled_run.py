"""The child of `signal_stress.py`: a run that goes on until it is told to finish.

The model and a callback each hash all that they have seen, so that no slip is ever forgotten.
"""

import contextlib
import io
import json
import os
import signal
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

import fluxlet as fl
from fluxlet import data, optim
from tests.train.toys import snapshot

X = np.linspace(-1, 1, 96, dtype=np.float32)
FINISH = signal.SIGWINCH


def loss(model, x):
    value = ((model["w"] * x - x**2) ** 2).mean()
    bits = jax.lax.bitcast_convert_type(value, jnp.uint32) ^ jax.random.key_data(fl.next_key())[0]
    model["hash"].set_value(model["hash"] * 31 + bits)
    return value


def new_trainer():
    fl.seed(0)
    model = {"w": fl.Param(np.float32([1, 2])), "hash": fl.Buffer(np.uint32(0))}
    return fl.Trainer(model, loss, optim.Momentum(0.1))


class Hash(fl.callbacks.Callback):
    hash = 0

    def on_step(self, trainer, metrics):
        self.hash = zlib.crc32(repr(metrics).encode(), self.hash)

    on_epoch = on_step

    def state_dict(self):
        return {"hash": self.hash}


def fit(trainer, epochs, *callbacks, checkpoint=None):
    loader = data.DataLoader(X, 2, shuffle=True, seed=1)
    validation = data.DataLoader(X[:32], 2, shuffle=True, seed=2)
    options = {"validation": validation, "checkpoint": checkpoint, "progress": False}
    history = trainer.fit(loader, epochs, callbacks=[seen := Hash(), *callbacks], **options)
    return snapshot(trainer), history, seen.hash


def step(trainer):
    trainer.step(X[trainer.steps % 95 :][:2])


def steps_in(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["fluxlet.trainer"])["steps"]


class Failure(Exception):
    pass


class Run(fl.callbacks.Callback):
    """Tells the parent when it is ready for a signal, and resumes from its file after each."""

    def __init__(self, mode, path, pipe):
        self.trainer, self.mode, self.path, self.pipe = new_trainer(), mode, path, pipe
        self.stopping = self.finishing = False
        self.steps_until_ready, self.rng = 1, np.random.default_rng(0)

    def say(self, *words):
        os.write(self.pipe, " ".join(map(str, words)).encode() + b"\n")

    def install(self):
        def save(*_):
            self.trainer.save(self.path)
            self.say("ready")

        def stop(*_):
            self.stopping = True
            self.trainer.stop()

        def fail(*_):
            raise Failure

        def save_and_exit(*_):
            self.trainer.save(self.path)
            sys.exit(3)

        def dropped(unraisable):  # Python drops what a handler raises inside a destructor.
            self.say("ready" if unraisable.exc_type in (Failure, KeyboardInterrupt) else "exited")

        sys.unraisablehook = dropped
        signal.signal(signal.SIGUSR1, save)
        signal.signal(signal.SIGUSR2, stop)
        signal.signal(signal.SIGALRM, fail)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, save_and_exit)
        signal.signal(FINISH, lambda *_: setattr(self, "finishing", True))

    def main(self):
        """Train until told to finish, and return whether the result is an unbroken run's."""
        self.install()
        if self.mode == "step" and os.path.exists(self.path):
            self.trainer.load(self.path)
        while True:
            try:
                with contextlib.redirect_stderr(io.StringIO()):
                    result = self.train()
                if self.finishing:
                    return result == self.unbroken()
            except KeyboardInterrupt:
                self.trainer.save(self.path)
            except Failure:
                snapshot(self.trainer)  # The arrays are alive, but all since the last save is lost.
            self.trainer.load(self.path)
            # Most signals come anywhere in an epoch, and some while `fit` is setting out.
            self.stopping, self.steps_until_ready = False, max(self.rng.integers(-12, 48), 0)

    def train(self):
        if not self.steps_until_ready:
            self.say("ready")
        if self.mode == "fit":
            return fit(self.trainer, 10**6, self, checkpoint=self.path)
        while not (self.stopping or self.finishing):
            step(self.trainer)
            self.on_step(self.trainer, {})
        self.trainer.save(self.path)
        return snapshot(self.trainer)

    def unbroken(self):
        trainer = new_trainer()
        self.say("steps", self.trainer.steps)
        if self.mode == "fit":
            return fit(trainer, len(self.trainer.history))
        for _ in range(self.trainer.steps):
            step(trainer)
        return snapshot(trainer)

    def on_step(self, trainer, metrics):
        if self.steps_until_ready and not os.path.exists(self.path):
            trainer.save(self.path)
        elif self.steps_until_ready:
            self.steps_until_ready -= 1
            if not self.steps_until_ready:
                self.say("ready", "inside", self.mode)
        if self.stopping:  # The signal may have come before `fit` began.
            trainer.stop()

    def on_epoch(self, trainer, metrics):
        if self.finishing:
            trainer.stop()

    def on_end(self, trainer):
        self.say("ended", trainer.steps)

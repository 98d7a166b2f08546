"""Trains until interrupted, again and again, and checks after each time that no step was torn."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import fluxlet as fl
from fluxlet import optim

model = {"weights": [fl.Param(np.zeros(256)) for _ in range(12)], "steps": fl.Buffer(0)}
opt = optim.setup(optim.Momentum(1.0, rho=0.5), model)


def loss(model):
    model["steps"].set_value(model["steps"] + 1)
    return -sum(p.sum() for p in model["weights"])


def check():
    steps = int(model["steps"])
    # Velocities of 1, 1.5, 1.75, ... add up to this.
    expected = 2 * steps - 2 + 2 * 0.5**steps
    for p in model["weights"]:
        np.testing.assert_allclose(p.value, expected, rtol=0, atol=0.25)
    assert all(np.isfinite(array).all() for array in fl.state(opt.state).values())


def interrupt(*_):
    received.append(True)
    raise KeyboardInterrupt


def train_until_interrupted(number):
    """A function, since on Python 3.13 an interrupt at a loop's end escapes a `try` around it."""
    os.write(1, b"ready\n")
    # Not `while True`: Python drops an interrupt that lands in a garbage collector's callback.
    while len(received) == number:
        step()


step = fl.jit(lambda: opt.update(fl.gradient(loss, model)))
step()
count, received, checker = int(sys.argv[1]), [], ThreadPoolExecutor(1)
signal.signal(signal.SIGINT, interrupt)
for number in range(count):
    with suppress(KeyboardInterrupt):
        train_until_interrupted(number)
    # In another thread, which would wait in vain if the interrupt had left a lock held.
    checker.submit(check).result(timeout=120)
assert step.compilations == 1
print(f"whole after {count} interrupts")

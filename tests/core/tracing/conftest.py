import numpy as np
import pytest

import fluxlet as fl
from fluxlet import optim


def under_jit(loss, model):
    step = fl.jit(loss)
    return lambda: float(step(model))


def under_a_trainer(loss, model):
    trainer = fl.Trainer(model, lambda model, _: loss(model), optim.Descent(0.0))
    return lambda: float(trainer.step(np.zeros(1)))


@pytest.fixture(params=[under_jit, under_a_trainer])
def compiled(request):
    """`compiled(loss, model)()` is the value of `loss(model)`, from a program that is kept."""
    return request.param

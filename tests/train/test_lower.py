"""`Trainer.lower`."""

import jax
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, optim
from tests.oracle import normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, Y = normal(4, 3), normal(4, 2)


def trainer(**options):
    def loss(model, x, y, *_):
        return losses.mse(model(x), y)

    return fl.Trainer(nn.Chain(nn.Dense(3, 2), nn.BatchNorm(2)), loss, optim.Adam(), **options)


def test_it_trains_nothing_and_the_step_reuses_its_trace():
    subject = trainer()
    before = {path: np.array(array) for path, array in fl.state(subject.model).items()}
    assert isinstance(subject.lower(X, Y), jax.stages.Lowered)
    np.testing.assert_equal(dict(fl.state(subject.model)), before)
    subject.step(X, Y)
    assert (subject.steps, subject.compilations) == (1, 1)


def test_another_device_gets_the_program_and_the_model_stays():
    subject, (here, there, *_) = trainer(), jax.devices()
    compiled = subject.lower(X, Y, device=there).compile()
    assert {d for s in jax.tree.leaves(compiled.input_shardings) for d in s.device_set} == {there}
    assert compiled.memory_analysis().alias_size_in_bytes > 0  # It updates in place.
    assert subject.step(X, Y).devices() == {here}
    assert subject.compilations == 1


@pytest.mark.parametrize("device", [None, 1])
def test_a_column_of_text_is_left_out(device):
    subject, device = trainer(), device and jax.devices()[device]
    with_text = subject.lower(X, Y, {"name": np.array(list("abcd"))}, device=device)
    assert with_text.in_avals == subject.lower(X, Y, device=device).in_avals


def test_a_bad_device_is_refused():
    with pytest.raises(TypeError, match=r"must be a JAX device.*'gpu'"):
        trainer().lower(X, Y, device="gpu")
    with pytest.raises(ValueError, match="splits its step over its own devices"):
        trainer(devices=jax.devices()[:2]).lower(X, Y, device=jax.devices()[0])

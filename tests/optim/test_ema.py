import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, optim
from fluxlet.core import mode
from tests.oracle import assert_close, normal


def test_params_are_averaged_buffers_copied_and_ties_kept():
    norm, dense = nn.BatchNorm(2), nn.Dense(2, 2, init=normal(2, 2))
    average = optim.EMA(nn.Chain(dense, norm, dense), 0.9)
    expected = normal(2, 2).astype(np.float64)
    for k, decay in enumerate([0.9, 0.9, 0.5], 1):
        dense.weight.set_value(normal(2, 2, seed=k))
        norm.mean.set_value(normal(2, seed=k))
        average.decay = decay
        average.update()
        expected = decay * expected + (1 - decay) * normal(2, 2, seed=k)
    assert_close(average.model[0].weight.value, expected)
    assert average.model[0].weight is average.model[2].weight
    np.testing.assert_array_equal(average.model[1].mean.value, normal(2, seed=3))
    np.testing.assert_array_equal(dense.weight.value, normal(2, 2, seed=3))


def test_a_half_precision_average_does_not_stall():
    w = fl.Param(np.ones(1, jnp.bfloat16))
    average = optim.EMA([w], 0.999)
    w.set_value(np.full(1, 2, jnp.bfloat16))
    for _ in range(500):
        average.update()
    assert_close(average.model[0].value, [2 - 0.999**500], 4e-3)


def test_it_follows_a_model_that_a_trainer_then_shards():
    w = fl.Param(np.zeros(4, np.float32))
    average = optim.EMA([w], 0.5)
    trainer = fl.Trainer(
        w, lambda w: w.value.sum(), optim.Descent(1), devices="all", shard="params"
    )
    trainer.step()
    average.update()
    assert average.model[0].value.tolist() == [-0.5] * 4


def test_the_decay_is_checked():
    with pytest.raises(ValueError, match="decay must be from 0 to 1"):
        optim.EMA(nn.Dense(1, 1), 99.9)


def rising(n):
    """A Trainer whose weight goes 0, 1, 2, with an update after each `n` steps."""
    rule = optim.Chain(optim.AccumGrad(n), optim.Descent(1))
    return fl.Trainer(fl.Param(0.0), lambda w, x: -w * x.mean(), rule)


def test_it_moves_with_updates_and_not_with_accumulated_steps():
    trainer = rising(4)
    average = optim.EMA(trainer.model, 0.5)

    class Average(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            average.update()

    trainer.fit([np.ones(1)] * 9, callbacks=[Average()], progress=False)
    assert average.model.value == 1.25


def test_a_call_in_mid_window_takes_in_an_update_that_it_has_not_seen():
    trainer = rising(4)
    average = optim.EMA(trainer.model, 0.5)
    for step in range(9):
        trainer.step(np.ones(1))
        if step % 4 == 0:
            average.update()
    assert average.model.value == 1.25
    trainer.model.set_value(1.75)  # Nor does an idle optimiser hold it back.
    average.update()
    assert average.model.value == 1.5


def test_it_follows_the_trainer_that_trains_and_not_one_that_only_evaluates():
    trainer, batch = rising(4), np.ones(1)
    average = optim.EMA(trainer.model, 0.5)
    for step in range(8):
        trainer.step(batch)
        average.update()
        if step == 3:
            fl.Trainer(trainer.model, lambda w, x: w * x.mean(), optim.Adam()).evaluate([batch])
    assert average.model.value == 1.25


def test_an_average_from_the_first_release_is_pinned_where_its_user_had_not():
    average = optim.EMA(nn.Chain(nn.Dense(1, 1), nn.Dropout(0.5), nn.Dropout(0.5)))
    fl.testmode(average.model, "auto")
    fl.trainmode(average.model[2])
    del average._seen
    model = pickle.loads(pickle.dumps(average)).model
    with mode(True):
        assert (model[1].training, model[2].training) == (False, True)

import jax
import numpy as np
import optax
import pytest

import fluxlet as fl
from tests.core.models import Linear, Stack, X, noise, values
from tests.oracle import assert_close


def test_functional_trains_with_optax():
    model = Stack(Linear(3, 8), fl.nn.BatchNorm(8), fl.nn.Dropout(0.02), fl.nn.Dense(8, 1))
    model.layers[0].bias.freeze()
    params, state, apply = fl.functional(model)
    before, rule, y = values(model), optax.adamw(0.03), np.sign(X[:, :1])

    @jax.jit
    def step(params, state, moments):
        def loss(params):
            prediction, new_state = apply(params, state, X, training=True)
            return ((prediction - y) ** 2).mean(), new_state

        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = rule.update(grads, moments, params)
        return optax.apply_updates(params, updates), state, moments, value

    moments, losses = rule.init(params), []
    for _ in range(150):
        params, state, moments, value = step(params, state, moments)
        losses.append(float(value))
    assert np.median(losses[-10:]) < losses[0] / 5
    np.testing.assert_equal(values(model), before)
    fl.load_state(model, params | state)
    assert_close(model(X), apply(params, state, X)[0])
    assert_close(model.layers[0].bias, before[1], tolerance=0)
    assert abs(model.layers[1].mean).max() > 0


def test_functional_randomness_follows_the_state():
    params, state, apply = fl.functional(Stack(noise))
    first, following = apply(params, state, X)
    assert_close(apply(params, state, X)[0], first, tolerance=0)
    assert (apply(params, following, X)[0] != first).all()


def test_functional_refuses_what_it_cannot_make_pure():
    hidden = Linear()
    params, state, apply = fl.functional(Stack(Linear(), lambda x: hidden(x)))
    with pytest.raises(ValueError, match="not in its tree"):
        apply(params, state, X)
    with pytest.raises(ValueError, match=r"params differs .* layers\.0\.bias"):
        apply({}, state, X)

import jax
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.core.models import (
    Counter,
    Linear,
    Stack,
    X,
    assert_same_gradients,
    linear,
    stacked,
    total,
)
from tests.oracle import assert_close


def test_per_example_gradients():
    model = Linear()
    grads = fl.vmap(lambda m, x: fl.gradient(total, m, x), in_axes=(None, 0))(model, X)
    expected = jax.vmap(jax.grad(lambda w, x: linear(w, model.bias.value, x).sum()), (None, 0))
    assert_close(grads[model.weight], expected(model.weight.value, X))


def test_a_gradient_through_vmap():
    def make():
        return Stack(Linear(), Counter())

    assert_same_gradients(lambda m: total(fl.vmap(m), X), lambda m: total(m, X), make)


def test_vmap_axes_follow_jax():
    def f(pair, scale):
        return {"sum": pair["a"] * scale + pair["b"], "same": pair["b"], "one": 1.0}

    axes = ({"a": 1, "b": None}, None), {"sum": -1, "same": None, "one": 0}
    args = {"b": X[:, 0], "a": X}, 2
    ours, theirs = fl.vmap(f, *axes)(*args), jax.vmap(f, *axes)(*args)
    for name in theirs:
        assert_close(ours[name], theirs[name])
    assert_close(fl.vmap(lambda x: jax.lax.psum(x, "i"), axis_name="i")(X)[0], X.sum(0))
    with pytest.raises(ValueError, match="in_axes must be"):
        fl.vmap(f, (0, 0, 0))(*args)


def test_vmap_over_an_ensemble_updates_each_member():
    members = [fl.trainmode(Stack(Linear(seed=seed), nn.BatchNorm(3))) for seed in range(2)]
    ensemble = stacked(members)
    ys = fl.vmap(lambda member: member(X))(ensemble)
    assert_close(ys, [member(X) for member in members], tolerance=1e-4)
    assert_close(ensemble.layers[1].mean, [member.layers[1].mean.value for member in members])


def test_vmap_does_not_lose_a_batch_norm_update_quietly():
    norm = fl.trainmode(nn.BatchNorm(3))
    with pytest.raises(ValueError, match=r"fl\.testmode"):
        fl.vmap(norm)(np.stack([X, -X]))
    assert not norm.mean.value.any()

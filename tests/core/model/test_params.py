import jax
import numpy as np
import pytest
import scipy.optimize

import fluxlet as fl
from tests.core.models import Counter, Linear, Stack, X, total, values
from tests.oracle import assert_close


def test_params_lists_what_may_train():
    class Half(Linear):
        def trainable(self):
            return ("bias",)

    a, b = Linear(), Half()
    a.weight.freeze()
    found = fl.params(a, [b, a], 3.0)
    assert list(found) == [a.weight, a.bias, b.bias]
    assert a.weight.T in found
    assert b.weight not in found
    assert fl.params(found) == found
    assert b.weight not in fl.gradient(total, b, X)


@pytest.mark.parametrize("trees", [(X,), ([X, X],), (Linear, X)])
def test_a_bare_array_is_not_a_param(trees):
    with pytest.raises(TypeError, match=r"fl\.Param"):
        fl.params(*trees)


def test_load_params():
    model, other = Linear(), Linear(seed=1)
    before = values(model)
    for bad in ([X[:3]], [X[:3], X]):
        with pytest.raises(ValueError, match=r"2 Params; got 1|bias needs \(3,\), got \(4, 3\)"):
            fl.load_params(model, bad)
    np.testing.assert_equal(values(model), before)
    np.testing.assert_equal(values(fl.load_params(model, fl.params(other))), values(other))


def test_destructure_serves_scipy():
    model = fl.f64(fl.nn.Dense(3, 1))
    model.bias.freeze()
    x, target = fl.f64((X, np.array([[1.0], [-2.0], [0.5]])))
    start, rebuild = fl.destructure(model)
    both = fl.jit(lambda v: fl.value_and_gradient(lambda v: error(rebuild(v)), v))

    def error(model):
        return ((model(x) - x @ target) ** 2).sum()

    best = scipy.optimize.minimize(lambda v: both(fl.f64(v)), start, jac=True)
    assert_close(rebuild(best.x).weight, target)
    with pytest.raises(ValueError, match="length 3"):
        rebuild(np.ones(4))


def test_destructure_is_differentiable_both_ways():
    model = Stack(Linear(), Counter())
    vector, rebuild = fl.destructure(model)
    raw = jax.jit(jax.grad(lambda v: total(fl.trainmode(rebuild(v)), X)))(vector)
    assert_close(raw, fl.destructure(fl.gradient(total, model, X))[0])
    grads = fl.gradient(lambda model: (fl.destructure(model)[0] ** 2).sum(), model)
    assert_close(grads["layers.0.weight"], 2 * model.layers[0].weight)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import fluxlet as fl
from fluxlet.core import RandomStream, untrained
from tests.core.models import Counter, Linear, Stack, X, total, values
from tests.oracle import assert_close


def test_fmap_touches_only_numeric_arrays():
    stream, words = RandomStream(), np.array(["a"])
    tree = {"p": fl.Param(1.0).freeze(), "n": np.arange(2), "x": 1.5, "s": stream, "w": words}
    mapped = fl.fmap(lambda a: a + 1, tree)
    assert (float(mapped["p"]), mapped["n"].tolist(), mapped["x"]) == (2, [1, 2], 1.5)
    assert mapped["w"] is words
    assert mapped["s"].tolist() == stream.tolist()
    assert not mapped["p"].trainable


def test_fmap_over_several_trees():
    a, b = Linear(seed=0), Linear(seed=1)
    assert_close(fl.fmap(jnp.add, a, b).weight, a.weight + b.weight)
    assert fl.fmap(np.subtract, {"x": X, "y": 2 * X}, {"y": X, "x": X})["x"].max() == 0
    with pytest.raises(ValueError, match="at 'layers' one has a list with 1 items"):
        fl.fmap(jnp.add, Stack(a), Stack(a, b))


def test_fmap_takes_gradients_beside_a_model():
    model = Stack(Linear(), Counter())
    model.layers[0].bias.freeze()
    grads = fl.gradient(total, model, X)
    stepped = fl.fmap(lambda p, g: p - g, model, grads).layers[0]
    assert_close(stepped.weight, model.layers[0].weight - grads["layers.0.weight"])
    assert_close(stepped.bias, model.layers[0].bias)


def test_fmap_with_other_leaves():
    model = Stack(Linear(), Counter())
    swapped = fl.fmap(lambda _: abs, model, leaf=lambda x: isinstance(x, Linear))
    assert swapped.layers[0] is abs
    assert fl.fmap(str.upper, ["a", 1], leaf=lambda x: isinstance(x, str)) == ["A", 1]
    assert fl.fmap(lambda a: a.shape, model).layers[0].weight == (3, 3)
    pairs = fl.fmap(max, ((1, 2), (1, 2)), ((0, 5), (7, 0)), leaf=lambda x: isinstance(x, int))
    assert pairs == ((1, 5), (7, 2))


def test_a_view_is_mapped_through_its_param():
    p, seen = fl.Param(np.ones((2, 3))), []
    view, base = fl.fmap_with_path(lambda path, a: seen.append((path, a.shape)) or a, [p.T, p])
    assert seen == [("1", (2, 3))]
    assert view.T is base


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


def test_what_will_not_train_is_listed():
    class Box:
        def __init__(self):
            self.layers = [Linear()]

    model = Linear()
    model.table, model.ids, model.pool, model.box = X, np.arange(3), {Linear()}, Box()
    hidden, teacher = Linear(), fl.freeze(Linear())
    model.calls = [lambda x: hidden(x), lambda x: teacher(x), hidden.__call__, jnp.tanh]
    assert list(untrained(model)) == ["table", "pool", "box", "calls.0", "calls.2"]
    assert list(fl.state(model)) == ["weight", "bias"]


def test_load_params():
    model, other = Linear(), Linear(seed=1)
    before = values(model)
    for bad in ([X[:3]], [X[:3], X]):
        with pytest.raises(ValueError, match=r"2 Params; got 1|bias needs \(3,\), got \(4, 3\)"):
            fl.load_params(model, bad)
    np.testing.assert_equal(values(model), before)
    np.testing.assert_equal(values(fl.load_params(model, fl.params(other))), values(other))


def test_load_state_lists_every_problem_and_changes_nothing():
    model = Stack(Linear(), Linear(), Counter())
    before, state = values(model), fl.state(Stack(Linear(seed=1), Linear(3, 2), abs, Counter()))
    with pytest.raises(ValueError, match="does not fit") as caught:
        fl.load_state(model, state)
    for line in ("missing: layers.2.calls", "extra: layers.3.calls", "mismatched: layers.1.bias"):
        assert line in str(caught.value)
    with pytest.raises(ValueError, match="mismatched"):
        fl.load_state(model, state, strict=False)
    np.testing.assert_equal(values(model), before)
    fl.load_state(model, {"layers.2.calls": 4, "other": 1}, strict=False)
    assert int(model.layers[2].calls) == 4


def test_either_name_fills_a_tie_and_both_must_agree():
    p = fl.Param(np.zeros((4, 3)))
    tree = {"decoder": p.T, "encoder": p}
    assert list(fl.state(tree)) == ["encoder"]
    fl.load_state(tree, {"decoder": X.T})
    assert_close(p, X)
    fl.load_state(tree, {"decoder": 2 * X.T, "encoder": 2 * X})
    with pytest.raises(ValueError, match="decoder and encoder are tied"):
        fl.load_state(tree, {"decoder": X.T, "encoder": 3 * X})
    assert_close(p, 2 * X)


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

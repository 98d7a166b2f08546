import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from tests.core.models import (
    Counter,
    Linear,
    Stack,
    X,
    jax_gradients,
    linear,
    total,
)
from tests.oracle import assert_close


def test_both_styles_agree_with_jax():
    model = Linear()
    fl.backward(total, model, X)
    explicit = fl.gradient(total, model, X)
    implicit = fl.gradient(lambda x: total(model, x), fl.params(model), X)
    for param, expected in zip(fl.params(model), jax_gradients(model), strict=True):
        for actual in (explicit[param], implicit[param], param.grad):
            assert_close(actual, expected)
    assert list(explicit) == ["weight", "bias"]


def test_frozen_params_are_absent_and_cost_no_backward_work():
    model = Stack(Linear(), Linear())
    step = fl.jit(lambda x: fl.gradient(total, model, x))
    assert step.lower(X).as_text().count("dot_general") == 5
    fl.freeze(model.layers[0])
    assert step.lower(X).as_text().count("dot_general") == 3
    grads = step(X)
    assert list(grads) == ["layers.1.weight", "layers.1.bias"]
    with pytest.raises(KeyError, match="frozen"):
        grads[model.layers[0].bias]
    assert len(fl.state(model)) == 4
    assert len(fl.gradient(total, fl.freeze(model), X)) == 0


def test_a_bare_array_that_gets_no_gradient_is_pointed_out():
    model = Linear()
    with pytest.warns(UserWarning, match=r"no gradient:\n  1 is a bare array.*fl\.Param") as caught:
        grads = fl.gradient(lambda pair: total(*pair), (model, X))
    assert (list(grads), caught[0].filename) == (["0.weight", "0.bias"], __file__)
    with pytest.warns(UserWarning, match=r"layers\.0 is a bare array"):
        fl.gradient(lambda model: model.layers[0].sum(), Stack(X))
    with pytest.warns(UserWarning, match="uses Params from outside the tree"):
        fl.gradient(total, Stack(lambda x: model(x)), X)
    model.constant = X
    assert len(fl.gradient(lambda pair: total(pair[0], X), (model, np.arange(2)))) == 2


def test_detach_stops_the_gradient():
    p = fl.Param(3.0)
    assert fl.gradient(lambda p: p * p.detach(), p)[p] == 3


def test_plain_trees_keep_their_structure():
    x = jnp.ones(())
    grads = fl.gradient(lambda t: t["a"][0] * 2 + t["a"][1] + t["b"] ** t["n"], tree(x))
    assert grads == {"a": (3, 3), "b": 6, "n": None, "name": None}
    assert fl.gradient(lambda t: t[0] * 2 + t[1], (1.0, 1.0)) == (2, 1)


def tree(x):
    return {"a": (x, x), "b": 3.0, "n": 2, "name": "x"}


def test_a_complex_gradient_points_uphill():
    z = fl.Param(np.complex64(3 + 4j))
    assert fl.gradient(lambda z: abs(z) ** 2, z)[z] == pytest.approx(6 + 8j)


def test_aux_may_hold_anything():
    model = Linear()
    (value, aux), _ = fl.value_and_gradient(
        lambda m: (total(m, X), {"y": m(X), "note": "text", "model": m}), model, has_aux=True
    )
    assert_close(value, aux["y"].sum())
    assert (aux["note"], aux["model"]) == ("text", model)


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        (lambda m: m(X), {}, ValueError, r"scalar; got the shape \(4, 3\)"),
        (lambda m: (total(m, X), 1), {}, TypeError, "has_aux=True"),
        (lambda m: None, {}, TypeError, "got None"),
        (lambda m: m(X).argmax(), {}, TypeError, "real float"),
        (lambda m: total(m, X), {"has_aux": True}, TypeError, r"\(value, aux\)"),
        (lambda m: total(m, X), {"training": "no"}, TypeError, "True or False"),
    ],
)
def test_a_failed_gradient_says_why_and_changes_nothing(f, options, error, message):
    model = Stack(Counter(), Linear())
    with pytest.raises(error, match=message):
        fl.value_and_gradient(f, model, **options)
    assert int(model.layers[0].calls) == 0


@pytest.mark.parametrize("transform", [fl.gradient, fl.backward])
def test_a_forward_pass_made_beforehand_is_pointed_out(transform):
    model = Linear()
    output = model(X)
    with pytest.raises(TypeError, match="loss function, not its result"):
        transform(output.sum(), model)
    with pytest.warns(UserWarning, match="read none of the model's Params"):
        transform(lambda _: output.sum(), model)


def test_a_loss_that_reads_only_frozen_params_gets_no_warning():
    frozen, spare = fl.freeze(Linear()), fl.Param(1.0)
    assert fl.gradient(lambda m: total(m[0], X), [frozen, spare])[spare] == 0


def test_integers_alone_cannot_be_differentiated():
    with pytest.raises(TypeError, match="nothing to differentiate"):
        fl.gradient(lambda x: x * 1.0, 2)


def test_a_gradient_penalty():
    model = Linear()

    def penalty(model):
        return (fl.gradient(lambda x: total(model, x), X) ** 2).sum()

    def pure(w, b):
        return (jax.grad(lambda x: linear(w, b, x).sum())(X) ** 2).sum()

    grads = fl.jit(lambda: fl.gradient(penalty, model))()
    for actual, expected in zip(grads.values(), jax_gradients(model, pure), strict=True):
        assert_close(actual, expected)


def test_gradients_of_one_param_nest_to_any_order():
    p = fl.Param(2.0)

    def derivative(f):
        return lambda p: fl.gradient(f, p)[p]

    assert derivative(derivative(derivative(lambda p: p**4)))(p) == 48


def test_float64_goes_through_rules_that_would_narrow_it():
    grad = fl.gradient(lambda x: (jnp.pad(x, 1) ** 2).sum(), fl.f64(np.array([0.1])))
    assert grad.tolist() == [0.2]


def test_grads_is_a_tree_here_and_in_jax():
    model = Linear()
    grads = fl.gradient(total, model, X)
    for double in (fl.fmap, jax.tree.map):
        assert_close(double(lambda g: 2 * g, grads)[model.bias], 2 * grads["bias"])
    assert_close(fl.jit(lambda g: g[model.bias])(grads), grads["bias"])
    assert_close(fl.Grads({model.weight.T: X[:3]})[model.weight], X[:3].T)

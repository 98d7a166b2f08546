import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.core.models import Counter, Linear, Stack, X, assert_same_gradients, stacked, total
from tests.oracle import assert_close


def block():
    return Stack(nn.BatchNorm(3), Linear(), Counter())


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_matches_a_python_loop(reverse):
    xs = np.stack([X, -X, 2 * X])

    def scanned(model):
        h, ys = fl.scan(lambda h, x: (model(h + x), h.sum()), X, xs, reverse=reverse)
        return h.sum() + ys.sum()

    def looped(model):
        h, result = X, 0
        for x in xs[::-1] if reverse else xs:
            h, result = model(h + x), result + h.sum()
        return h.sum() + result

    assert_same_gradients(scanned, looped, block)


def test_scan_carries_what_jax_would():
    zeros = jnp.zeros(())

    def step(carry, x):
        return {"b": carry["b"] + 2, "n": carry["n"] + x, "a": carry["a"] + 1, "s": "same"}, None

    final, ys = fl.scan(step, {"a": zeros, "b": zeros, "n": 0, "s": "same"}, jnp.full(3, 0.5))
    assert (final, ys) == ({"a": 3, "b": 6, "n": 1.5, "s": "same"}, None)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda c, x: c, TypeError, r"\(carry, y\)"),
        (lambda c, x: ([c[0]], x), ValueError, "one structure"),
        (lambda c, x: ([c[0], "b", 1], x), TypeError, "at '1' one has 'a' and the other 'b'"),
    ],
)
def test_scan_refuses_a_carry_that_changes(step, error, message):
    with pytest.raises(error, match=message):
        fl.scan(step, [1.0, "a", 1], length=2)


def test_scan_runs_a_stack_of_layers():
    layers = [Stack(Linear(seed=seed), Counter(), nn.Dropout(0.0)) for seed in range(3)]
    stack = stacked(layers)
    grads = fl.gradient(lambda m: fl.scan(lambda x, layer: (layer(x), None), X, m)[0].sum(), stack)
    expected = fl.gradient(total, Stack(*layers), X)
    assert_close(grads["layers.0.bias"], [expected[each.layers[0].bias] for each in layers])
    assert stack.layers[1].calls.tolist() == [1, 1, 1]


def test_backward_in_a_scan_adds_up_or_says_what_it_needs():
    p = fl.Param(1.0)

    def accumulate():
        fl.scan(lambda _, x: (None, fl.backward(lambda p: p * x, p)), None, jnp.arange(4.0))

    with pytest.raises(ValueError, match="set_grad"):
        accumulate()
    p.set_grad(0.0)
    accumulate()
    assert p.grad == 6


@pytest.mark.parametrize("pred", [False, True])
def test_cond_keeps_only_the_chosen_branch(pred):
    def branching(model):
        return fl.cond(jnp.array(pred), *model.layers, X).sum()

    assert_same_gradients(
        branching, lambda model: total(model.layers[not pred], X), lambda: Stack(block(), block())
    )


def test_cond_matches_results_by_key():
    result = fl.cond(False, lambda: {"a": 1.0, "b": 2.0}, lambda: {"b": 3.0, "a": 4.0})
    assert result == {"a": 4, "b": 3}


def test_remat_recomputes_but_updates_state_once():
    assert_same_gradients(lambda m: total(fl.remat(m), X), lambda m: total(m, X), block)
    plain, wrapped = Linear(), fl.remat(Linear())
    step = fl.jit(lambda model, x: fl.value_and_gradient(total, model, x))
    counts = [step.lower(model, X).as_text().count("tanh") for model in (plain, wrapped)]
    assert counts == [1, 2]

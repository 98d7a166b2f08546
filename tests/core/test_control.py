import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.core.models import Counter, Linear, Stack, X, linear, noise, total
from tests.oracle import assert_close


def assert_same_gradients(f, oracle, make):
    """`f` and `oracle` agree on the value, the gradients and the state that they leave."""
    models = make(), make()
    results = [
        fl.jit(lambda g=g, model=model: fl.value_and_gradient(g, model))()
        for g, model in zip((f, oracle), models, strict=True)
    ]
    ours, theirs = (jax.tree.leaves([r, fl.state(m)]) for r, m in zip(results, models, strict=True))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, tolerance=1e-4)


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


def stacked(layers):
    return fl.fmap(lambda *arrays: jnp.stack(arrays), *layers)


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


RAW = {
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "jit of fl.jit": lambda f: jax.jit(fl.jit(f)),
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f: lambda x: jax.lax.cond(True, f, f, x),
    "vmap in jit": lambda f: jax.jit(jax.vmap(f)),
    "fl.gradient in jit": lambda f: jax.jit(lambda x: fl.gradient(lambda x: f(x).sum(), x)),
}
AROUND = {"eager": lambda f: f, "jit": fl.jit, "gradient": lambda f: lambda x: fl.gradient(f, x)}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("raw", RAW.values(), ids=RAW)
@pytest.mark.parametrize("make", [Linear, lambda: noise], ids=["weights", "keys"])
def test_transforms_that_would_keep_old_values_are_refused(make, raw, around):
    model = make()
    with pytest.raises(TypeError, match=r"fl\.jit.*fl\.scan"):
        around(lambda x: (model(x) + raw(model)(x)).sum())(X)


@pytest.mark.parametrize("raw", [jax.jit, jax.grad, jax.vmap, jax.checkpoint])
def test_passing_a_model_to_jax_names_our_transforms(raw):
    with pytest.raises(Exception, match=r"fl\.jit"):
        raw(total)(Linear(), X)


def test_transforms_that_keep_nothing_may_read_but_not_write():
    model = Linear()
    weight, bias = model.weight.value, model.bias.value
    assert_close(jax.hessian(model)(X[0]), jax.hessian(lambda x: linear(weight, bias, x))(X[0]))
    assert_same_gradients(lambda m: total(jax.vmap(m), X), lambda m: total(m, X), Linear)
    for changing in (fl.trainmode(Counter()), noise):
        with pytest.raises(TypeError, match=r"fl\.vmap"):
            jax.vmap(changing)(X)


def test_a_custom_derivative_cannot_hide_a_read():
    p = fl.Param(2.0)
    f = jax.custom_jvp(lambda x: x * p)
    f.defjvps(lambda t, y, x: t)
    with pytest.raises(TypeError, match="lose its gradient"):
        fl.gradient(lambda p: f(1.0), p)

import jax
import pytest

import fluxlet as fl
from tests.core.models import (
    Counter,
    Linear,
    X,
    assert_same_gradients,
    linear,
    noise,
    total,
)
from tests.oracle import assert_close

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

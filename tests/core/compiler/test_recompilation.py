import functools
import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import optim
from tests.core.models import Linear, Stack, X, total
from tests.oracle import assert_close

EDITS = {
    "weight": lambda m: m.layers[0].weight.set_value(X[:3]),
    "attribute": lambda m: setattr(m.layers[0], "scale", 2.0),
    "param": lambda m: setattr(m.layers[0], "bias", fl.Param(X[0])),
    "bare array": lambda m: setattr(m.layers[0], "scale", X.copy()),
    "in place": lambda m: m.layers[0].scale.fill(0.5),
    "layer": lambda m: m.layers.__setitem__(0, Linear(seed=5)),
    "append": lambda m: m.layers.append(jnp.exp),
    "pop": lambda m: m.layers.pop(),
    "reorder": lambda m: m.layers.reverse(),
    "tie": lambda m: setattr(m.layers[1], "weight", m.layers[0].weight.T),
}


class Owner:
    def __init__(self, model):
        self.model, self.steps = model, 0

    def predict(self, x):
        return self.run(x)

    def run(self, x):
        return self.model(x)


def by_reflection(model):
    holder = types.SimpleNamespace(**{"the model": model})
    return lambda x: vars(holder)["the model"](x)


ROUTES = {
    "itself": fl.jit,
    "closure": lambda model: fl.jit(lambda x: model(x)),
    "argument": lambda model: functools.partial(fl.jit(lambda m, x: m[0](x)), [model]),
    "method": lambda model: fl.jit(Owner(model).predict),
    "nested": lambda model: fl.jit(fl.remat(fl.jit(model))),
    "reflection": lambda model: fl.jit(by_reflection(model)),
}


@pytest.mark.filterwarnings("ignore:.*compiled 8 times")
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_next_call_sees_every_edit(route):
    model = Stack(Linear(), Linear(seed=1))
    compiled = route(model)
    for name, edit in EDITS.items():
        before = compiled(X)
        edit(model)
        assert not np.allclose(compiled(X), before), name
        assert_close(compiled(X), model(X))


def test_compiling_again_and_again_warns_once_and_says_why():
    model = Linear()
    compiled = fl.jit(lambda: model.scale)
    with pytest.warns(RuntimeWarning, match=r"8 times.*model\.scale changed from 6 to 7") as caught:
        results = [setattr(model, "scale", scale) or compiled() for scale in range(10)]
    assert (results, len(caught)) == (list(range(10)), 1)


def test_what_does_not_matter_compiles_nothing():
    owner = Owner(Stack(Linear()))
    compiled, layer = fl.jit(owner.predict), owner.model.layers[0]
    compiled(X)
    owner.steps += 1
    layer.weight.set_value(X[:3])
    layer.scale = float("1")
    compiled(jnp.asarray(X)), compiled(X.astype(np.float64)), compiled(fl.cpu(X))
    assert compiled.compilations == 1
    for _ in range(3):
        for change in (fl.freeze, fl.unfreeze, fl.testmode, lambda m: fl.testmode(m, None)):
            change(layer)
            compiled(X)
    assert compiled.compilations == 3


def test_one_program_serves_every_model_of_a_structure_and_keeps_none_alive():
    compiled = fl.jit(total)
    for seed in range(3):
        model = Linear(seed=seed)
        assert_close(compiled(model, X), total(model, X))
    assert compiled.compilations == 1
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_results_refer_to_the_model_that_was_passed():
    compiled = fl.jit(lambda model: (model, fl.gradient(total, model, X)))
    for model in (Linear(), Linear(seed=1)):
        same, grads = compiled(model)
        assert same is model
        assert_close(grads[model.bias], fl.gradient(total, model, X)["bias"])


def test_an_optimiser_never_updates_a_model_that_is_not_its_own():
    model = Linear()
    opt = optim.setup(optim.Adam(), model)
    step = fl.jit(lambda model: opt.update(fl.gradient(total, model, X)))
    step(model)
    with pytest.raises((ValueError, KeyError), match="optimiser"):
        step(Linear())


def test_a_table_keyed_by_params_is_not_applied_to_another_model():
    model = Linear()
    factors = {model.bias: 2.0}
    compiled = fl.jit(lambda model: factors.get(model.bias, 1.0))
    assert (compiled(model), compiled(Linear())) == (2, 1)


def test_floats_are_traced_and_the_rest_is_static():
    compiled = fl.jit(lambda x, n=1, *, name=None: (x * jnp.ones(n), name))
    assert compiled(1.0)[0] + compiled(2.0)[0] == 3
    assert compiled.compilations == 1
    assert compiled(1.0, 2)[0].shape == (2,)
    assert compiled(1.0, name="a")[1] == "a"
    assert compiled(1.0, name=True)[1] is True
    assert compiled(1.0, name=1)[1] is not True
    assert compiled.reason == "argument name changed from True to 1"
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"fl\.cond"):
        fl.jit(lambda x: 1 if x else 0)(1.0)

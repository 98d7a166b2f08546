"""`fl.inference` as a snapshot: what reaches it, what it touches, and what it refuses."""

import copy
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops, optim
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = normal(12, 6)


def network():
    return nn.Chain(nn.Dense(6, 16), nn.BatchNorm(16, ops.relu), nn.Dropout(0.5), nn.Dense(16, 5))


def train(model):
    trainer = fl.Trainer(model, lambda model, x: (model(x) ** 2).mean(), optim.Descent(0.5))
    trainer.step(X), trainer.step(X)


class Holder:
    def __init__(self, model):
        self.model, self.scale = model, 1

    def predict(self, x):
        return self.model(x) * self.scale


def through_a_global(model):
    names = {"model": model, "__name__": "script"}
    exec("def predict(x): return model(x)", names)
    return names["predict"]


SPELLINGS = {
    "model": lambda model: model,
    "method": lambda model: model.__call__,
    "closure": lambda model: lambda x: model(x),
    "global": through_a_global,
    "partial": lambda model: functools.partial(lambda model, x: model(x), model),
    "compiled": fl.jit,
    "inference": fl.inference,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_training_and_edits_do_not_reach_it(spelling):
    model = network()
    expected = np.asarray(model(X))
    predict = fl.inference(SPELLINGS[spelling](fl.trainmode(model)))
    assert_close(predict(X), expected)
    assert all(layer.training for layer in fl.modules(model).values())
    assert not model[1].mean.value.any()
    if spelling == "model":
        train(model)
    model[3].bias.set_value(np.ones(5))
    model[0].activation, model[3].weight = ops.tanh, fl.Param(np.zeros((16, 5)))
    assert_close(predict(X), expected)
    assert_close(predict(X[:3]), expected[:3])
    assert predict.compilations == 2


def test_bare_arrays_may_be_donated_or_edited():
    w, b = jnp.asarray(normal(6, 5)), normal(5)
    weights, expected = {"w": w, "b": b}, X @ np.asarray(w) + b
    predict = fl.inference(lambda x: x @ weights["w"] + weights["b"])
    w.delete()
    b[:] = 0
    assert_close(predict(X), expected)


def test_a_plain_object_keeps_its_weights_and_refuses_other_edits():
    holder = Holder(network())
    expected, predict = np.asarray(holder.predict(X)), fl.inference(holder.predict)
    train(holder.model)
    assert_close(predict(X), expected)
    holder.scale = 2
    assert_close(predict(X), expected)
    with pytest.raises(ValueError, match=r"scale has changed since fl\.inference"):
        predict(X[:3])


def test_keywords_and_results_of_any_structure():
    model = nn.Dense(6, 5)

    def run(x, *, scale=1.0, name="y"):
        return {name: model(x) * scale, "bias": model.bias.value, "rows": len(x)}

    predict = fl.inference(run)
    for scale in (2.0, 3.0):
        result = predict(X, scale=scale, name="z")
        assert_close(result["z"], model(X) * scale)
        assert result["rows"] == 12
        result["bias"].delete()
    assert predict.compilations == 1


def test_programs_share_their_prepared_weights_and_free_them():
    def packed():
        gc.collect()
        return [weakref.ref(a) for a in jax.live_arrays() if a.ndim == 3 and a.shape[1] == 37]

    predict = fl.inference(nn.Chain(nn.Dense(37, 16), nn.BatchNorm(16)))
    predict(normal(12, 37)), predict(normal(2, 9, 37))
    assert len(packed()) == 1
    del predict
    assert not packed()


def test_draws_are_new_in_each_call():
    model = nn.Dense(6, 5)
    predict = fl.inference(lambda x: model(x) + jax.random.normal(fl.next_key(), (5,)))
    assert not np.array_equal(predict(X), predict(X))
    generator = np.random.default_rng(0)
    with pytest.raises(TypeError, match="compiled in as constants"):
        fl.inference(lambda x: x + generator.normal())(X)


def test_state_and_caches_are_refused():
    count, attention = fl.Buffer(np.int32(0)), nn.MultiHeadAttention(6, 2)

    def counting(x):
        count.set_value(count.value + 1)
        return x

    with pytest.raises(ValueError, match=r"this one changes Buffer\(int32"):
        fl.inference(counting)(X)
    assert count.value == 0
    with pytest.raises(TypeError, match="takes arrays, but got a KVCache"):
        fl.inference(attention)(X[None], cache=attention.new_cache(1, 12))
    with pytest.raises(ValueError, match=r"fl\.testmode"):
        fl.inference(Holder(fl.trainmode(network())).predict)(X)
    with pytest.raises(ValueError, match="no snapshot of Buffer"):
        fl.inference(lambda x, f: f(x))(X, lambda x: x + count)


def test_bad_arguments():
    with pytest.raises(TypeError, match="a function or a model; got a dict"):
        fl.inference({})
    with pytest.raises(ValueError, match="precision must be"):
        fl.inference(network(), precision="int8")
    with pytest.raises(ValueError, match="inside a transform"):
        fl.jit(lambda x: fl.inference(ops.relu)(x))(X)
    with pytest.raises(ValueError, match=r"\(12, 4\)"):
        fl.inference(network())(X[:, :4])


def test_a_gradient_reaches_the_inputs():
    model = fl.testmode(network())
    predict = fl.inference(model)
    expected = fl.gradient(lambda x: (model(x) ** 2).sum(), X)
    assert_close(fl.gradient(lambda x: (predict(x) ** 2).sum(), X), expected)


def test_it_teaches_inside_a_mixed_precision_step():
    model, student = network(), nn.Dense(6, 5, init=nn.init.zeros)
    teacher = fl.inference(model)

    def loss(student, x):
        return ((student(x) - teacher(x)) ** 2).mean()

    first = fl.Trainer(student, loss, optim.Descent(0.1), precision="bf16").step(X)
    assert_close(first, (model(X) ** 2).mean())


def test_export_with_any_batch():
    model = network()
    assert_close(fl.export(fl.inference(model), X[:2]).call(X), model(X))


def test_pickling():
    model = network()
    predict = fl.inference(model, precision="bf16")
    expected = predict(X)
    model[0].bias.set_value(np.ones(16))
    assert np.array_equal(pickle.loads(pickle.dumps(predict))(X), expected)
    assert copy.deepcopy(predict) is predict
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(fl.inference(lambda x: model(x)))

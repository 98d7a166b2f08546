"""Small models and oracles for the tests of handles and transforms."""

import jax
import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from tests.oracle import assert_close, normal


class Linear(fl.Module):
    def __init__(self, inputs=3, outputs=3, seed=0):
        self.weight = fl.Param(normal(inputs, outputs, seed=seed))
        self.bias = fl.Param(normal(outputs, seed=seed))
        self.scale = 1.0

    def __call__(self, x):
        return jnp.tanh(x @ self.weight + self.bias) * self.scale


class Stack(fl.Module):
    def __init__(self, *layers):
        self.layers = list(layers)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Counter(fl.Module):
    """Counts its calls in train mode."""

    def __init__(self):
        self.calls = fl.Buffer(0)

    def __call__(self, x):
        if self.training:
            self.calls.set_value(self.calls + 1)
        return x


def noise(x):
    return x * jax.random.uniform(fl.next_key(), x.shape)


def total(model, x):
    return model(x).sum()


def linear(weight, bias, x):
    """What `Linear` computes, for oracles."""
    return jnp.tanh(x @ weight + bias)


def values(tree):
    return [np.asarray(array) for array in fl.state(tree).values()]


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


def stacked(layers):
    return fl.fmap(lambda *arrays: jnp.stack(arrays), *layers)


def jax_gradients(model, f=lambda w, b: linear(w, b, X).sum()):
    return jax.grad(f, (0, 1))(model.weight.value, model.bias.value)


X = normal(4, 3)

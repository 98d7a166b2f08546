"""Small models for the tests of handles and transforms."""

import jax
import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from tests.oracle import normal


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


X = normal(4, 3)

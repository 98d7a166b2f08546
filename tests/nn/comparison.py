"""Compares a layer with PyTorch, in value and in every gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from tests.oracle import assert_close, normal


def _projected(outputs, array):
    return sum((y * array(normal(*y.shape, seed=1))).sum() for y in outputs)


def assert_matches_pytorch(layer, ours, theirs, *inputs):
    """`ours(layer, *inputs)` and `theirs(layer, weights, *inputs)` give equal tuples of arrays.

    Ours runs in training mode, compiled, in float32; theirs in float64 on copies of the weights.
    """
    torch = pytest.importorskip("torch")
    inputs = [fl.Param(x) if x.dtype.kind == "f" else x for x in inputs]
    tree = {"layer": layer, "inputs": [x for x in inputs if isinstance(x, fl.Param)]}

    def loss(tree):
        arrays = (x.value if isinstance(x, fl.Param) else x for x in inputs)
        outputs = jax.tree.leaves(ours(tree["layer"], *arrays))
        return _projected(outputs, jnp.asarray), outputs

    (_, outputs), grads = fl.jit(lambda: fl.value_and_gradient(loss, tree, has_aux=True))()

    copies = {p: torch.tensor(np.float64(p.value), requires_grad=True) for p in fl.params(tree)}
    weights = {path: copies[p] for path, p in fl.params(layer).items()}
    tensors = (copies[x] if isinstance(x, fl.Param) else torch.tensor(x) for x in inputs)
    expected = jax.tree.leaves(theirs(layer, weights, *tensors))
    _projected(expected, torch.tensor).backward()
    for y, their_y in zip(outputs, expected, strict=True):
        assert y.dtype == np.float32
        assert_close(y, their_y.detach())
    # Some gradients are exactly 0, as for a bias before a softmax, so all share one scale.
    gradients = {p: torch.zeros_like(t) if t.grad is None else t.grad for p, t in copies.items()}
    assert_close(
        np.concatenate([np.ravel(grads[p]) for p in gradients]),
        np.concatenate([g.numpy().ravel() for g in gradients.values()]),
    )

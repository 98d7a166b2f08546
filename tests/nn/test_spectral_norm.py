import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.oracle import assert_close, normal


@pytest.mark.parametrize(
    ("kind", "their_kind", "x"),
    [("Dense", "Linear", normal(3, 4)), ("Embedding", "Embedding", np.array([0, 3, 3]))],
)
def test_training_iterates_as_pytorch_does(kind, their_kind, x):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, their_kind)(4, 4)
    torch.nn.utils.parametrizations.spectral_norm(theirs, n_power_iterations=2)
    weight = theirs.parametrizations.weight.original
    weight.data = torch.tensor(normal(4, 4))  # Its vectors are now far from the singular ones.
    ours = nn.SpectralNorm(getattr(nn, kind)(4, 4), n_power_iterations=2)
    fl.load_torch(ours, theirs.state_dict())
    step = fl.jit(lambda: fl.value_and_gradient(lambda m: (m(x) ** 2).sum(), ours))
    for _ in range(2):
        (loss, grads), their_loss = step(), (theirs(torch.tensor(x)) ** 2).sum()
        (gradient,) = torch.autograd.grad(their_loss, weight)
        assert_close(loss, their_loss.detach())
        assert_close(grads["layer.weight"], gradient.T if kind == "Dense" else gradient)
        assert_close(ours.v.value, theirs.parametrizations.weight[0]._v)


def test_the_vectors_hold_in_testing_and_when_frozen():
    layer, x = nn.SpectralNorm(nn.Dense(4, 3)), normal(2, 4)
    layer.layer.weight.set_value(normal(4, 3))
    model, before = nn.Chain(fl.freeze(layer), nn.Scale(3)), layer.u.value.tolist()
    fl.jit(lambda: (model(x), fl.gradient(lambda m: m(x).sum(), model)))()
    assert layer.u.value.tolist() == before


def test_a_new_layer_has_a_norm_of_one():
    layer = nn.SpectralNorm(nn.Dense(6, 5, init=10 * normal(6, 5)))
    assert np.linalg.norm(fl.jit(layer)(np.eye(6)), 2) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.SpectralNorm(nn.Scale(3)), "two or more axes"),
        (lambda: nn.SpectralNorm(nn.Dense(2, 2, init=nn.init.zeros)), "not all zeros"),
        (lambda: nn.SpectralNorm(nn.Dense(2, 2), "kernel"), "SpectralNorm.*named 'kernel'"),
        (lambda: nn.merge_lora(nn.lora([nn.SpectralNorm(nn.Dense(2, 2))])), "at '0' would rescale"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()

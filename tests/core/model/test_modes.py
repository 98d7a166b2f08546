import json

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from fluxlet.core import flags, load_flags
from tests.core.models import Counter, Linear, Stack, X, total


def test_the_automatic_mode_is_training_inside_a_gradient():
    model = Stack(Counter(), Linear())
    compiled = fl.jit(model)
    model(X), compiled(X), fl.gradient(total, model, X, training=False)
    assert int(model.layers[0].calls) == 0
    fl.gradient(total, model, X), fl.gradient(lambda x: compiled(x).sum(), X, training=True)
    assert int(model.layers[0].calls) == 2
    assert not model.training


@pytest.mark.parametrize(
    ("pin", "mode", "inside", "outside"),
    [
        (fl.testmode, True, False, False),
        (fl.testmode, False, True, True),
        (fl.trainmode, True, True, True),
        (fl.trainmode, False, False, False),
        (fl.testmode, "auto", True, False),
        (fl.trainmode, None, True, False),
    ],
)
def test_pins(pin, mode, inside, outside):
    layer = fl.trainmode(Counter())
    tree = {"a": [layer]}
    assert pin(tree, mode) is tree
    assert layer.training is outside
    assert fl.gradient(lambda x: x * layer.training, 1.0, training=True) == inside


@pytest.mark.parametrize("mode", ["train", 1, 0.0, [], np.ones(2)])
def test_other_modes_are_refused(mode):
    with pytest.raises(ValueError, match="auto"):
        fl.testmode(Counter(), mode)


def test_the_mode_is_not_an_attribute_to_set():
    with pytest.raises(AttributeError, match=r"fl\.trainmode"):
        Counter().training = True


def test_a_subtree_in_test_mode_keeps_its_statistics_while_the_rest_trains():
    model = nn.Chain(fl.testmode(nn.BatchNorm(1)), nn.BatchNorm(1, eps=0.0))
    model[0].eps = 0.0
    grads = fl.gradient(total, model, np.array([[4.0], [6.0]]))
    assert (model[0].mean.item(), model[0].var.item()) == (0, 1)
    assert (model[1].mean.item(), model[1].var.item()) == pytest.approx((0.5, 1.1))
    assert len(grads) == 4


@pytest.mark.parametrize("affine", [True, False])
def test_a_frozen_normalisation_layer_keeps_its_statistics_unless_pinned(affine):
    model = Stack(fl.freeze(nn.BatchNorm(3, affine=affine)), Linear())
    step = fl.jit(lambda: fl.gradient(total, model, X))
    step()
    assert not model.layers[0].mean.value.any()
    fl.trainmode(model)
    step()
    assert model.layers[0].mean.value.all()


def test_flags_can_be_saved_and_restored():
    source, target = Stack(Linear(), Counter()), fl.freeze(fl.trainmode(Stack(Linear(), Counter())))
    source.layers[0].bias.freeze()
    fl.testmode(source.layers[1])
    load_flags(target, json.loads(json.dumps(flags(source))))
    assert flags(target) == {"frozen": ["layers.0.bias"], "modes": {"layers.1": False}}
    with pytest.raises(ValueError, match="elsewhere"):
        load_flags(target, {"frozen": ["elsewhere"], "modes": {}})

import pytest

import fluxlet as fl
from fluxlet import nn
from tests.core.models import Linear, Stack, X


def test_an_error_names_its_layer_by_path():
    model = Stack(Linear(), Stack(abs, nn.Dense(5, 2)))
    with pytest.raises(ValueError, match=r"^Dense\(5, 2\) at layers\.1\.layers\.1: ") as caught:
        model(X)
    assert str(caught.value).count("Dense") == 1
    with pytest.raises(ZeroDivisionError) as caught:
        Stack(Stack(Stack(lambda x: 1 / 0)))(X)
    assert caught.value.__notes__ == ["Raised in Stack at layers.0.layers.0."]


def test_habits_from_pytorch_are_pointed_to_their_counterparts():
    class Net(fl.Module):
        def forward(self, x):
            return x

        @property
        def width(self):
            return self.missing

    with pytest.raises(TypeError, match="rename its `forward` to `__call__`"):
        Net()(1.0)
    with pytest.raises(AttributeError, match=r"no attribute 'parameters'\. Use fl\.params"):
        Net().parameters()
    with pytest.raises(AttributeError, match=r"no attribute 'missing'$"):
        _ = Net().width

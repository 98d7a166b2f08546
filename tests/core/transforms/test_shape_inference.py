import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.core.models import Linear, X


def convnet():
    return nn.Chain(nn.Conv((3, 3), ..., 4), nn.BatchNorm(...), nn.flatten, nn.Dense(..., 10))


def test_autosize_fills_in_sizes_and_runs_nothing():
    model = fl.trainmode(convnet())
    for use in (fl.params, fl.state, lambda m: m(X), lambda m: fl.output_shape(m, (1, 8, 8, 1))):
        with pytest.raises(ValueError, match=r"fl\.autosize"):
            use(model)
    assert fl.autosize(model, (2, 8, 8, 1)) is model
    assert model[3].weight.shape == (144, 10)
    assert np.asarray(model[3].weight).std() > 0
    assert fl.output_shape(model, (10**7, 8, 8, 1)) == (10**7, 10)
    assert not model[1].mean.value.any()


def test_a_failed_autosize_can_be_tried_again():
    model = nn.Chain(nn.Dense(..., 2), nn.Dense(3, 1))
    with pytest.raises(ValueError, match=r"layers\.1"):
        fl.autosize(model, (1, 4))
    assert fl.autosize(model[0], (1, 5)).weight.shape == (5, 2)
    spare = Linear()
    spare.unused = nn.Dense(..., 2)
    with pytest.raises(ValueError, match="never called the Dense at 'unused'"):
        fl.autosize(spare, (1, 3))


def test_output_shapes():
    assert fl.output_shape(nn.Embedding(5, 2), (1, 7)) == (1, 7, 2)
    assert fl.output_shape(lambda a, b: {"y": a @ b}, (1, 2), [2, 3]) == {"y": (1, 3)}
    for bad, error in ((3, TypeError), ((None, 3), TypeError), ((-1, 3), ValueError)):
        with pytest.raises(error, match="shape"):
            fl.output_shape(Linear(), bad)


def test_summary():
    model = nn.Chain(nn.Dense(3, 1000), nn.Dense(1000, 2))
    assert fl.summary(model, (8, 3)).splitlines() == [
        "Path      Layer           Output     Parameters",
        "layers.0  Dense(3, 1000)  (8, 1000)       4,000",
        "layers.1  Dense(1000, 2)  (8, 2)          2,002",
        "          Chain           (8, 2)",
        "Total: 4 arrays, 6,002 parameters, 23.45 KiB",
    ]

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from tests.core.models import Counter, Linear, Stack, X


def test_a_model_prints_like_its_code():
    model = nn.Chain(nn.Dense(784, 2048, ops.relu), nn.Dense(2048, 10))
    assert repr(model) == (
        "Chain(\n"
        "  Dense(784, 2048, relu),  # 1,607,680 parameters\n"
        "  Dense(2048, 10),         # 20,490 parameters\n"
        ")                          # Total: 4 arrays, 1,628,170 parameters, 6.21 MiB"
    )
    assert repr(fl.f16(model)).endswith("3.11 MiB")


def test_ties_count_once_and_what_does_not_train_is_shown_apart():
    shared = nn.Dense(2, 2)
    model = nn.Chain(shared, shared, fl.freeze(nn.Dense(2, 1)), fl.testmode(nn.BatchNorm(1)))
    assert [line.partition("# ")[2] for line in repr(model).splitlines()[1:]] == [
        "6 parameters",
        "6 tied",
        "3 frozen",
        "2 parameters, 2 non-trainable, test mode",
        "Total: 4 arrays, 8 parameters; 2 frozen arrays, 3 numbers; "
        "2 non-trainable arrays, 2 numbers; 52 bytes",
    ]


def test_a_users_module_prints_its_attributes():
    model = fl.trainmode(Stack(Counter(), abs))
    model.table, model.sizes = X, {"a": 1}
    lines = [" ".join(line.split()) for line in repr(model).splitlines()]
    assert lines[:-1] == [
        "Stack( # train mode",
        "layers=[",
        "Counter( # train mode",
        "calls=Buffer(int32[]), # 1 non-trainable",
        "),",
        "abs,",
        "],",
        "table=float32[4, 3],",
        "sizes={'a': 1},",
    ]


def test_an_error_names_its_layer_by_path():
    model = Stack(Linear(), Stack(abs, nn.Dense(5, 2)))
    with pytest.raises(ValueError, match=r"^Dense\(5, 2\) at layers\.1\.layers\.1: ") as caught:
        model(X)
    assert str(caught.value).count("Dense") == 1
    with pytest.raises(ZeroDivisionError) as caught:
        Stack(Stack(Stack(lambda x: 1 / 0)))(X)
    assert caught.value.__notes__ == ["Raised in Stack at layers.0.layers.0."]


def convnet():
    return nn.Chain(nn.Conv((3, 3), ..., 4), nn.BatchNorm(...), nn.flatten, nn.Dense(..., 10))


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

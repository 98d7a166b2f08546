import fluxlet as fl
from fluxlet import nn, ops
from tests.core.models import Counter, Stack, X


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

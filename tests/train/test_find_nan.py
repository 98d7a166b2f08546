import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from tests.train.toys import mse

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, Y = np.random.default_rng(0).standard_normal((2, 4, 4)).astype(np.float32)


def trainer_of(*middle, loss=mse, **options):
    model = nn.Chain(nn.Dense(4, 4), *middle, nn.Dense(4, 4))
    return fl.Trainer(model, loss, optim.Descent(0.1), **options)


def spoilt(array, value=np.nan):
    array = np.array(array)
    array.flat[1] = value
    return array


def first_must_be_kept(x):
    return x + jnp.log(x[0, 0] ** 2)


class Calls(fl.Module):
    def __init__(self, how, *layers):
        self.how, self.parts = how, list(layers)

    def __call__(self, x):
        return self.how(x, *self.parts)


def log_of_negative(x):
    return jnp.log(-(x * x) - 1)


def square_root(x):
    return jnp.sqrt(x)


def root_of_zero(x):
    return jnp.sqrt(x - jax.lax.stop_gradient(x))


def test_the_batch_and_the_weights():
    trainer = trainer_of(ops.tanh, nn.Dense(4, 4), loss=lambda m, x, y: mse(m, x / 2, y))
    assert trainer.find_nan(X, Y) is None
    found = trainer.find_nan(spoilt(X), Y)
    assert found == "layers.0"
    assert "item 0 of the batch holds NaN" in found.reason
    assert trainer.find_nan(spoilt(X), spoilt(X)) == "layers.0"
    found = trainer.find_nan(X, spoilt(Y, np.inf))
    assert found == "(loss)"
    assert "item 1 of the batch holds an infinity" in repr(found)
    trainer.model[2].bias.set_value(spoilt(np.zeros(4)))
    found = trainer.find_nan(X, Y)
    assert found == "layers.2"
    assert "the Param layers.2.bias holds NaN" in found.reason


@pytest.mark.parametrize(
    ("fault", "what"), [(log_of_negative, "output"), (root_of_zero, "gradient")]
)
@pytest.mark.parametrize(
    ("layer", "path"),
    [
        (lambda f: f, "layers.1"),
        (lambda f: Calls(lambda x, a, b: b(f(a(x))), nn.Dense(4, 4), nn.Dense(4, 4)), "layers.1"),
        (lambda f: fl.remat(nn.Chain(nn.Dense(4, 4), f)), "layers.1.function.layers.1"),
        (
            lambda f: Calls(lambda x, g: fl.cond(x.sum() < 99, g, ops.tanh, x), nn.Chain(f)),
            "layers.1.parts.0.layers.0",
        ),
    ],
    ids=["function", "between layers", "remat", "cond"],
)
def test_the_layer_that_makes_it(layer, path, fault, what):
    found = trainer_of(layer(fault)).find_nan(X, Y)
    assert found == path
    line = fault.__code__.co_firstlineno + 1
    assert f"in its {what} at {__file__}:{line}" in found.reason


def test_a_later_turn_of_a_loop_does_not_blame_an_earlier_layer():
    def thrice(x, first, second):
        turn = lambda x, n: (second(first(x) * 0 + n), None)  # noqa: E731
        return fl.scan(turn, x, jnp.array([1.0, -1.0, 1.0]))[0]

    trainer = trainer_of(Calls(thrice, nn.Dense(4, 4), nn.Chain(jnp.sqrt)))
    assert trainer.find_nan(X, Y) == "layers.1.parts.1.layers.0"


def test_a_mask_is_no_fault_until_it_hides_a_whole_row():
    def trainer(mask, *rest):
        return trainer_of(lambda x: jnp.where(mask, x, -jnp.inf), jax.nn.softmax, *rest)

    causal = np.tri(4, dtype=bool)
    assert trainer(causal).find_nan(X, Y) is None
    assert trainer(causal, log_of_negative).find_nan(X, Y) == "layers.3"
    assert trainer(np.tri(4, k=-1, dtype=bool)).find_nan(X, Y) == "layers.2"


def test_the_loss_the_root_and_a_teacher():
    assert trainer_of(loss=lambda m, x: root_of_zero(m(x)).sum()).find_nan(X) == "(loss)"
    labelled = trainer_of(loss=lambda m, x, y: losses.cross_entropy(m(x), y))
    assert labelled.find_nan(X, np.array([0, 1, 2, 7])) == "(loss)"
    root = Calls(lambda x, layer: layer(log_of_negative(x)), nn.Dense(4, 4))
    assert fl.Trainer(root, mse, optim.Descent(0.1)).find_nan(X, Y) == "(model)"
    teacher = nn.Chain(nn.Dense(4, 4, log_of_negative))
    assert trainer_of(loss=lambda m, x: mse(m, x, teacher(x))).find_nan(X) == "(another Chain)"


def test_the_weight_of_a_head_that_is_fused_with_its_loss():
    head = nn.Dense(4, 20_000, bias=spoilt(np.zeros(20_000)))
    loss = lambda m, x, y: losses.cross_entropy(m(x), y)  # noqa: E731
    trainer = fl.Trainer(nn.Chain(head), loss, optim.Descent())
    with jax.debug_nans(True):
        assert trainer.find_nan(np.ones((256, 4)), np.arange(256)) == "layers.0"


def test_it_sees_the_precision_and_the_loss_scale():
    def large(x):
        return x * 1e4 * 1e4

    assert trainer_of(large).find_nan(X, Y) is None
    assert trainer_of(large, precision="f16").find_nan(X, Y) == "layers.1"
    trainer = trainer_of(precision="f16")
    assert "gradient, at a loss scale of 32768" in trainer.find_nan(X, Y + 1000).reason


def test_it_foretells_each_step_with_dropout_and_changes_nothing():
    trainer = trainer_of(nn.BatchNorm(4), nn.Dropout(0.5), first_must_be_kept)
    for _ in range(6):
        before, skipped = pickle.dumps(trainer), trainer.skipped
        found = trainer.find_nan(X, Y)
        assert pickle.dumps(trainer) == before
        trainer.step(X, Y)
        assert found == ("layers.3" if trainer.skipped > skipped else None)
    assert 0 < trainer.skipped < 6


def test_sharded_with_rows_that_do_not_divide():
    trainer = trainer_of(root_of_zero, devices=jax.devices("cpu")[:2], shard="params")
    assert trainer.find_nan(X[:3], Y[:3]) == "layers.1"


def test_the_error_after_an_epoch_names_the_layer_though_a_check_came_before():
    trainer = trainer_of(nn.Dense(4, 4, square_root))
    trainer.model[1].bias.set_value(np.full(4, 50.0))
    trainer.optimizer.adjust(lr=0.0)
    with pytest.raises(FloatingPointError, match=r"last 70 steps.* layers\.1 \(Dense.*makes NaN"):
        trainer.fit([(X, Y)] * 5 + [(X * 1e4, Y)] * 70, progress=False)
    assert pickle.loads(pickle.dumps(trainer)).skipped == 70

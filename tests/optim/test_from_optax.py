"""Optax's optimisers as rules, against Optax itself."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlet as fl
from fluxlet import losses, nn, optim
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

# Two are spelt like hyperparameters of Adam, which Optax also keeps in a dict.
SHAPES = {"w": (4, 3), "b1": (3,), "b2": ()}
WARMUP = optax.linear_schedule(0, 0.1, 3)
SMOOTHING = optax.chain(optax.clip_by_global_norm(0.5), optax.ema(0.9))
DECAY = optax.add_decayed_weights(0.1)
X, Y = normal(8, 4), normal(8, 2)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def clipped_adamw():
    # The second clip would notice any update that was made for a frozen Param.
    clip = optax.clip_by_global_norm
    return optax.chain(clip(1.0), optax.adamw(WARMUP, weight_decay=0.5, mask=matrices), clip(0.1))


def arrays(seed=0, paths=SHAPES):
    return {path: normal(*SHAPES[path], seed=seed) for path in paths}


def started(rule):
    model = {path: fl.Param(x) for path, x in arrays().items()}
    return model, optim.setup(rule, model)


def by_optax(transformation, weights, gradients):
    @jax.jit
    def step(weights, state, gradient):
        updates, state = transformation.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    state = transformation.init(weights)
    for gradient in gradients:
        weights, state = step(weights, state, gradient)
    return weights


def assert_trains_like(rule, transformation):
    model, optimizer = started(rule)
    gradients = [arrays(seed) for seed in range(1, 7)]
    for gradient in gradients:
        optimizer.update(gradient)
    for path, expected in by_optax(transformation, arrays(), gradients).items():
        assert_close(model[path].value - arrays()[path], expected - arrays()[path], 1e-4)


OPTIMISERS = {
    "chain": clipped_adamw(),
    "labels": optax.multi_transform(
        {"w": optax.lion(0.1), "b1": optax.sgd(WARMUP, 0.9), "b2": optax.set_to_zero()},
        {path: path for path in SHAPES},
    ),
    "injected": optax.inject_hyperparams(optax.adam, "mu_dtype")(WARMUP, mu_dtype=jnp.bfloat16),
    "multi_steps": optax.MultiSteps(optax.adam(0.1), 2),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "random": optax.noisy_sgd(0.1, key=jax.random.key(1)),
    "from_weights": optax.contrib.schedule_free_sgd(0.1),
    "flat": optax.flatten(optax.adam(0.1)),
}


@pytest.mark.parametrize("transformation", OPTIMISERS.values(), ids=OPTIMISERS)
def test_it_gives_the_weights_that_optax_does(transformation):
    assert_trains_like(optim.from_optax(transformation), transformation)


@pytest.mark.parametrize(
    ("rules", "transformation"),
    [
        (
            (optim.AccumGrad(2), optim.ClipGlobalNorm(1.0), optim.from_optax(optax.sgd(WARMUP))),
            optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(WARMUP)), 2),
        ),
        (
            (optim.from_optax(optax.adam(WARMUP)), optim.Descent(0.5)),
            optax.chain(optax.adam(WARMUP), optax.scale(0.5)),
        ),
        (
            (optim.from_optax(optax.scale_by_schedule(WARMUP)), optim.Momentum(0.5)),
            optax.chain(optax.scale_by_schedule(WARMUP), optax.sgd(0.5, 0.9)),
        ),
        (
            (optim.Groups(("w", optim.Descent(0.5)), default=optim.from_optax(clipped_adamw())),),
            optax.multi_transform({True: optax.sgd(0.5), False: clipped_adamw()}, matrices),
        ),
        (
            (optim.from_optax(optax.clip(0.5)), optim.from_optax(optax.sgd(0.5))),
            optax.chain(optax.clip(0.5), optax.sgd(0.5)),
        ),
        (
            (optim.Descent(0.5), optim.from_optax(SMOOTHING), optim.Descent(1.0)),
            optax.chain(optax.sgd(0.5), SMOOTHING),
        ),
        (
            (optim.from_optax(SMOOTHING), optim.from_optax(DECAY), optim.Descent(0.5)),
            optax.chain(SMOOTHING, DECAY, optax.sgd(0.5)),
        ),
    ],
    ids=[
        "after others",
        "an optimiser before others",
        "a modifier before others",
        "in a group",
        "two",
        "on updates of either sign",
        "on gradients that Optax has changed",
    ],
)
def test_it_combines_with_other_rules(rules, transformation):
    assert_trains_like(optim.Chain(*rules), transformation)


def test_a_frozen_param_takes_no_part_and_no_memory():
    model = {path: fl.Param(x) for path, x in arrays().items()}
    model["w"].freeze()
    optimizer = optim.setup(optim.from_optax(clipped_adamw()), model)
    for seed in (1, 2, 3):
        optimizer.update(arrays(seed))
    rest = ("b1", "b2")
    expected = by_optax(clipped_adamw(), arrays(0, rest), [arrays(k, rest) for k in (1, 2, 3)])
    for path, x in (arrays() | expected).items():
        assert_close(model[path].value, x)
    assert optimizer.state["0/state/w/0"].size == 0


def test_state_waits_while_its_param_is_frozen_or_has_no_gradient():
    model, optimizer = started(optim.from_optax(optax.sgd(0.5, 0.9)))
    optimizer.update(arrays(1))
    model["w"].freeze()
    optimizer.update(arrays(2, ("w", "b1")))
    model["w"].unfreeze()
    optimizer.update(arrays(3))
    for path, seeds in {"w": (1, 3), "b1": (1, 2, 3), "b2": (1, 3)}.items():
        expected = by_optax(optax.sgd(0.5, 0.9), arrays(), map(arrays, seeds))
        assert_close(model[path].value, expected[path])


def test_tied_half_and_double_precision_params():
    tied, half = fl.Param(np.ones(2, np.float32)), fl.bf16(fl.Param(np.ones(2, np.float32)))
    optimizer = optim.setup(optim.from_optax(optax.sgd(2**-10)), [tied, half, tied])
    for _ in range(8):  # Each is too small for bfloat16.
        optimizer.update({tied: np.ones(2), half: np.ones(2)})
    assert tied.value.tolist() == half.value.tolist() == [1 - 2**-7] * 2
    wide = fl.Param(fl.f64(np.ones(1)))
    optim.setup(optim.from_optax(optax.sgd(1e-12, 0.9)), wide).update({wide: np.ones(1)})
    assert wide.value.item() == 1 - 1e-12


def new_trainer(transformation=None, **options):
    fl.seed(0)
    model = nn.Chain(nn.Dense(4, 4, jnp.tanh), nn.Dense(4, 2))
    fl.freeze(model[0])
    rule = optim.from_optax(transformation or clipped_adamw())
    return fl.Trainer(model, lambda model, x, y: losses.mse(model(x), y), rule, **options)


def train(trainer, steps=2):
    for _ in range(steps):
        trainer.step(X, Y)
    return trainer


def assert_same_weights(trainer, other, tolerance=0):
    for path, x in fl.state(trainer.model).items():
        assert_close(x, fl.state(other.model)[path], tolerance)


def test_a_skipped_step_leaves_all_state_as_it_was():
    trainer = train(new_trainer(precision="bf16"))
    before = fl.state(trainer.optimizer.state)
    trainer.step(X * np.nan, Y)
    assert trainer.skipped == 1
    assert not trainer.model[1].weight.value.committed  # As with any rule.
    np.testing.assert_equal(*jax.device_get([fl.state(trainer.optimizer.state), before]))
    assert before["0/optax/1/0/count"] == 2


def test_a_run_resumes_exactly_before_and_after_a_thaw(tmp_path):
    noisy = optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), clipped_adamw())
    unbroken, resumed = train(new_trainer(noisy)), new_trainer(noisy)
    unbroken.save(tmp_path / "frozen")
    fl.unfreeze(unbroken.model)
    train(unbroken).save(tmp_path / "thawed")
    train(unbroken)
    resumed.load(tmp_path / "thawed")
    assert_same_weights(train(resumed), unbroken)
    resumed.load(tmp_path / "frozen")
    fl.unfreeze(resumed.model)
    assert_same_weights(train(resumed, 4), unbroken)


def test_the_checkpoint_of_another_optimiser_is_refused(tmp_path):
    new_trainer(optax.sgd(0.1, 0.9)).save(tmp_path / "run")
    with pytest.raises(ValueError, match=r"trace.*sum_of_squares"):
        new_trainer(optax.adagrad(0.1)).load(tmp_path / "run")


def test_state_is_split_like_its_params():
    sharded = train(new_trainer(devices=jax.devices()[:2], shard="params"), 3)
    assert_same_weights(sharded, train(new_trainer(), 3), 1e-5)
    assert (
        sharded.optimizer.state["0/state/layers.1.weight/0"].sharding
        == sharded.model[1].weight.sharding
    )


def test_an_injected_rate_can_be_set_and_a_copy_has_its_own():
    model, optimizer = started(optim.from_optax(optax.inject_hyperparams(optax.sgd)(1.0)))
    twin, other = copy.deepcopy((model, optimizer))
    optimizer.state["0/optax/hyperparams/learning_rate"].set_value(0.25)
    for each in (optimizer, other):
        each.update({"b2": np.float32(1)})
    assert_close([model["b2"].value, twin["b2"].value], arrays()["b2"] - np.array([0.25, 1]))


def test_a_rate_that_would_stay_as_it_is_is_refused():
    rule = optim.from_optax(optax.sgd(0.1))
    _, optimizer = started(optim.Groups(("w", optim.Descent(0.5)), default=rule))
    for change in (lambda: optimizer.adjust(lr=0.1), lambda: optimizer.scale_lr(0.1)):
        with pytest.raises(ValueError, match=r"Optax.*Descent\(1.0\)"):
            change()
    with pytest.raises(ValueError, match=r"momentum.*inject_hyperparams"):
        optimizer.adjust(momentum=0.5)
    optimizer.scale_lr(0.5, within="w")
    assert "Descent(lr=0.25) for w" in repr(optimizer)
    started(optim.Chain(rule, optim.Descent(1.0)))[1].scale_lr(0.5)


def test_what_cannot_work_is_refused_at_once():
    with pytest.raises(TypeError, match="adam itself; call it"):
        optim.from_optax(optax.adam)
    with pytest.raises(TypeError, match=r"wrap .* optim.from_optax"):
        started(optax.adam(0.1))
    with pytest.raises(TypeError, match=r"needs more than gradients.*value"):
        started(optim.from_optax(optax.lbfgs()))
    with pytest.raises(ValueError, match="differ in sign"):
        started(optim.Chain(optim.from_optax(optax.masked(optax.sgd(1), matrices)), optim.Adam()))


@pytest.mark.parametrize("first", [optim.Descent(0.5), optim.from_optax(optax.sgd(0.5))])
def test_a_chain_that_would_climb_the_loss_is_refused(first):
    with pytest.raises(ValueError, match="Put it before the optimiser"):
        started(optim.Chain(first, optim.from_optax(optax.clip(1.0))))


@pytest.mark.parametrize(
    ("first", "transformation"),
    [
        (optim.Adam(0.5), optax.keep_params_nonnegative()),
        (optim.from_optax(optax.sgd(0.5)), DECAY),
        (optim.Descent(0.5), optax.conditionally_transform(DECAY, lambda step: step > 50)),
        (optim.Descent(0.5), optax.stateless_with_tree_map(lambda u, _: u.clip(max=100))),
    ],
)
def test_what_depends_on_the_sign_of_an_update_is_refused(first, transformation):
    with pytest.raises(ValueError, match=r"depends on the sign.*one optax\.chain"):
        started(optim.Chain(first, optim.from_optax(transformation), optim.Descent(1.0)))


@pytest.mark.parametrize(
    ("name", "message"), [("flat", "mixes the state"), ("labels", "labels as functions")]
)
def test_an_optimiser_that_needs_every_param_says_so(name, message):
    model, optimizer = started(optim.from_optax(OPTIMISERS[name]))
    with pytest.raises(ValueError, match=message):
        optimizer.update(arrays(1, ["w"]))
    assert_close(model["w"].value, arrays()["w"], 0)

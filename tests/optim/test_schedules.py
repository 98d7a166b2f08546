import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlet as fl
from fluxlet import optim
from fluxlet.optim import schedules
from tests.oracle import assert_close

COUNTS = np.arange(30)
PAIRS = [
    (schedules.constant(0.3), lambda count: 0.3),
    (schedules.step(0.3, 7, 0.5), optax.exponential_decay(0.3, 7, 0.5, staircase=True)),
    (schedules.exponential(0.3, 0.5, 7), optax.exponential_decay(0.3, 7, 0.5)),
    (schedules.cosine(0.3, 20, 0.03), optax.cosine_decay_schedule(0.3, 20, 0.1)),
    (schedules.warmup(0.3, 5, 0.1), optax.linear_schedule(0.1, 0.3, 5)),
    (
        schedules.warmup(schedules.cosine(0.3, 15), 5),
        optax.warmup_cosine_decay_schedule(0, 0.3, 5, 20),
    ),
    (
        schedules.join([0.5, schedules.cosine(0.3, 10), lambda count: 0.01 * count], [4, 20]),
        optax.join_schedules(
            [lambda _: 0.5, optax.cosine_decay_schedule(0.3, 10), lambda n: 0.01 * n], [4, 20]
        ),
    ),
]


def rates(schedule):
    return jax.jit(jax.vmap(schedule))(COUNTS)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS, ids=[type(s).__name__ for s, _ in PAIRS])
def test_schedule_matches_optax(ours, theirs):
    assert_close(rates(ours), rates(theirs))


def test_one_cycle_matches_pytorch():
    torch = pytest.importorskip("torch")
    sgd = torch.optim.SGD([torch.zeros(1)], 1)
    theirs, expected = torch.optim.lr_scheduler.OneCycleLR(sgd, 0.3, len(COUNTS)), []
    for _ in COUNTS:
        expected += theirs.get_last_lr()
        sgd.step()
        theirs.step()
    assert_close(rates(schedules.one_cycle(0.3, len(COUNTS))), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.cosine(-1, 10),
        lambda: schedules.cosine(1, 0),
        lambda: schedules.warmup(-1, 10),
        lambda: schedules.join([1, 2], []),
        lambda: schedules.join([1, 2, 3], [5, 5]),
    ],
)
def test_an_invalid_schedule_raises(make):
    with pytest.raises(ValueError, match=r"must be|needs"):
        make()


def falls(trainer, *gradients):
    """How far each step moves the weight."""
    positions = [float(trainer.model.value)]
    for g in gradients:
        trainer.step(np.float32(g))
        positions.append(float(trainer.model.value))
    return (-np.diff(positions)).tolist()


def linear_trainer(rule):
    return fl.Trainer(fl.Param(np.float32(0)), lambda w, g: w * g, rule)


def test_a_schedule_counts_updates_rather_than_steps():
    halving = optim.Descent(schedules.step(8, 1, 0.5))
    trainer = linear_trainer(optim.Chain(optim.AccumGrad(2), halving))
    assert falls(trainer, 1, 1, 1, np.nan, 1, 1, 1) == [0, 8, 0, 0, 4, 0, 2]
    assert trainer.optimizer.lr == 1


def test_scaling_keeps_a_schedule_and_a_number_replaces_it_without_compiling():
    schedule = schedules.step(8, 1, 0.5)
    trainer = linear_trainer(optim.Descent(schedule))
    assert falls(trainer, 1) == [8]
    trainer.optimizer.scale_lr(4)
    assert falls(trainer, 1, 1) == [16, 8]
    trainer.optimizer.adjust(lr=3)
    assert falls(trainer, 1, 1) == [3, 3]
    trainer.optimizer.adjust(lr=schedule)
    assert falls(trainer, 1, 1) == [8, 4]
    assert trainer.compilations == 1


def test_a_checkpoint_keeps_a_schedule_that_was_set_later(tmp_path):
    trainer = linear_trainer(optim.Descent(1))
    assert falls(trainer, 1) == [1]
    trainer.optimizer.adjust(lr=schedules.join([5, schedules.step(8, 1, 0.5)], [1]))
    assert falls(trainer, 1, 1) == [5, 8]
    trainer.save(tmp_path / "run")
    resumed = linear_trainer(optim.Descent(1))
    resumed.load(tmp_path / "run")
    assert falls(resumed, 1, 1) == [4, 2]


def test_a_checkpoint_asks_for_a_function_that_it_could_not_keep(tmp_path):
    def rising(count):
        return jnp.float32(count + 1)

    trainer = linear_trainer(optim.Descent(rising))
    assert falls(trainer, 1, 1) == [1, 2]
    trainer.save(tmp_path / "run")
    resumed = linear_trainer(optim.Descent(7))
    resumed.load(tmp_path / "run")
    with pytest.raises(ValueError, match="function of your own"):
        falls(resumed, 1)
    resumed.optimizer.adjust(lr=rising)
    resumed.load(tmp_path / "run")
    assert falls(resumed, 1) == [3]

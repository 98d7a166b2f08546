"""Evaluation and an accumulated update do not depend on how the data are cut into batches."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import fluxlet as fl
from fluxlet import data, losses, nn, optim
from tests.oracle import assert_close, normal
from tests.train.toys import FEW, MANY, NONE, StopAt, logits, mean_trainer, snapshot, token_scores

pytestmark = pytest.mark.usefixtures("quick_compilation")
ce, WEIGHTS = losses.cross_entropy, np.float32([0.2, 1, 5])


def token_loss(logits, labels):
    scores = token_scores(logits, labels)
    return ce(scores, labels), {"accuracy": losses.accuracy(scores, labels)}


def two_heads(heads, first, second):
    return token_loss(heads[0], first)[0] + token_loss(heads[1], second)[0]


def accumulating(n, then=None):
    return optim.Chain(optim.AccumGrad(n), then or optim.Descent(1))


def test_token_losses_are_averaged_by_tokens():
    trainer = fl.Trainer(logits(2, 0), token_loss, optim.Descent(0))
    for batches in ([FEW, MANY], [np.concatenate([FEW, MANY])]):
        assert_close(list(trainer.evaluate(batches).values()), [1.726928, 0.2])
        assert_close(list(trainer.fit(batches, progress=False)[-1].values()), [1.726928, 0.2])
    with jax.disable_jit():
        assert_close(list(trainer.evaluate([FEW, MANY]).values()), [1.726928, 0.2])


def test_accumulated_gradients_are_weighted_by_tokens():
    trainer = fl.Trainer(logits(), token_loss, accumulating(2))
    trainer.fit([FEW, MANY], progress=False)
    assert_close(trainer.model.value, [-0.3, 0.3])


def test_a_window_that_the_first_release_began_by_rows_stays_in_proportion(tmp_path, monkeypatch):
    old = fl.Trainer(logits(), lambda w, y: -jax.nn.log_softmax(w.value)[y].mean(), accumulating(2))
    old.step(MANY * 0)
    state = old._step.state()
    monkeypatch.setattr(old._step, "state", lambda: {k: state[k] for k in ("random", "counters")})
    old.save(tmp_path / "run")
    trainer = fl.Trainer(logits(), token_loss, accumulating(2))
    trainer.load(tmp_path / "run")
    trainer.step(np.int32([[0, 0, 1, 1]]))
    assert_close(trainer.model.value, [0.25, -0.25])


def test_a_batch_without_labels_adds_nothing():
    trainer = fl.Trainer(logits(2, 0), token_loss, optim.AdamW(0.1))
    assert trainer.evaluate([NONE, FEW, MANY]) == trainer.evaluate([FEW, MANY])
    assert np.isnan(trainer.evaluate([NONE])["loss"])
    trainer.step(FEW)
    before = snapshot(trainer)
    assert (trainer.step(NONE), trainer.skipped, snapshot(trainer)) == (0, 0, before)


def test_a_batch_without_labels_takes_its_place_in_a_window():
    trainer = fl.Trainer(logits(), token_loss, accumulating(3, optim.Momentum(1)))
    trainer.fit([FEW, MANY, NONE, NONE, NONE, NONE], progress=False)
    assert_close(trainer.model.value, [-0.3, 0.3])


def test_a_head_without_labels_adds_nothing_and_the_other_trains():
    trainer = fl.Trainer([logits(), logits()], two_heads, optim.Descent(1))
    assert_close(trainer.step(MANY, NONE), np.log(2))
    assert_close([head.value for head in trainer.model], [[-0.5, 0.5], [0, 0]])


def test_a_plain_head_counts_and_trains_beside_one_without_labels():
    def loss(model, labels):
        return token_loss(model[0], labels)[0] + losses.mse(model[1], 1.0)

    trainer = fl.Trainer([logits(), logits()], loss, accumulating(1))
    with pytest.warns(RuntimeWarning, match="fl.metrics.Mean"):
        assert trainer.evaluate([NONE]) == {"loss": 1}
    trainer.step(NONE)
    assert trainer.model[1].value.tolist() == [1, 1]


@pytest.mark.parametrize("first", ["evaluate", "fit", "step"])
def test_different_counts_are_weighted_by_rows_with_one_warning(first):
    batches = [(MANY, MANY), (FEW, MANY), (FEW, FEW)]
    trainer = fl.Trainer([logits(2, 0), logits()], two_heads, accumulating(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if first == "evaluate":
            assert_close(trainer.evaluate(batches)["loss"], 0.126928 + 2 / 3 + np.log(2))
        if first == "step":
            assert len([trainer.step(*batch) for batch in batches]) == 3
        else:
            trainer.fit(batches, progress=False)
        assert len(caught) == 1
        trainer.evaluate(batches)
    assert ["fl.metrics.Mean" in str(w.message) for w in caught] == [True]
    assert_close(trainer.model[1].value, [-1 / 6, 1 / 6])


def penalised(model, x, y):
    return 0.5 * ce(model(x), y) + 0.1 * (model.weight**2).sum()


def stated(model, x, y):
    count = (y >= 0).sum()
    return fl.metrics.Mean(ce(model(x), y, reduction="sum") / count, count)


def adapted(model, x, y):
    """Only the outer loss counts, not the one whose gradient moves the input."""
    return ce(model(x + jnp.sign(fl.gradient(lambda x: ce(model(x), y * 0), x))), y)


def deeply_supervised(model, x, y):
    step = lambda total, scale: (total + ce(model(x * scale), y), None)  # noqa: E731
    return fl.scan(step, 0.0, jnp.arange(4.0))[0]


LOSSES = {
    "weights": lambda m, x, y: ce(m(x), y, weight=WEIGHTS, label_smoothing=0.1),
    "nll": lambda m, x, y: losses.nll(jax.nn.log_softmax(m(x)), y, weight=WEIGHTS),
    "focal": lambda m, x, y: losses.focal(m(x), y),
    "penalised": penalised,
    "two heads": lambda m, x, y: ce(m(x), y) + ce(m(-x), jnp.where(y < 0, y, 2 - y)),
    "stated": stated,
    "inner gradient": adapted,
    "jit": fl.jit(penalised),
    "remat": fl.remat(penalised),
    "jax.jit": lambda m, x, y: jax.jit(ce)(m(x), y),
    "scan": deeply_supervised,
    "scan over heads": lambda m, x, y: jax.lax.map(
        lambda pair: ce(*pair), (jnp.stack([m(x)] * 7), jnp.stack([y] * 7))
    ).sum(),
    "cond": lambda m, x, y: fl.cond((y >= 0).any(), lambda: ce(m(x), y), lambda: 0.0),
    "vmap": lambda m, x, y: fl.vmap(lambda s: ce(m(x * s), y))(jnp.arange(4.0)).mean(),
    "row by row": lambda m, x, y: fl.vmap(ce)(m(x), y).mean(),
}
PLACES = {"one": {}, "data": {"devices": "all"}, "params": {"devices": "all", "shard": "params"}}


@pytest.mark.parametrize(
    ("name", "place"), [(n, "one") for n in LOSSES] + [("weights", "data"), ("remat", "params")]
)
def test_nothing_depends_on_the_cut(name, place):
    rng = np.random.default_rng(list(name.encode()))
    x, y = normal(12, 5, 4), rng.integers(0, 3, (12, 5))
    y[rng.random((12, 5)) < rng.random((12, 1))] = -100
    size = rng.choice([2, 4])
    y[:size] = -100
    borders = rng.permutation([size, size, 12 - 2 * size]).cumsum()[:-1]
    order = np.roll(np.arange(12), borders[0] * (borders[0] != size))  # One batch has no labels.
    batches = list(zip(np.split(x[order], borders), np.split(y[order], borders), strict=True))

    def loss(model, x, y):
        scores = model(x)
        named = {"%": 100 * losses.accuracy(scores, y), "f1": fl.metrics.F1(scores, y)}
        return LOSSES[name](model, x, y), named if name == "weights" else {}

    def at_once(model):
        value, named = loss(model, x, y)
        return getattr(value, "value", value), named

    model = nn.Dense(4, 3, init=normal(4, 3))
    (value, named), grads = fl.jit(fl.value_and_gradient)(at_once, model, has_aux=True)
    updated, expected = model.weight.value - grads["weight"], [value, *map(float, named.values())]
    trainer = fl.Trainer(model, loss, accumulating(3), **PLACES[place])
    assert_close(list(trainer.evaluate(batches).values()), expected)
    assert_close(list(trainer.fit(batches, progress=False)[-1].values()), expected)
    assert_close(model.weight.value, updated)
    assert trainer.skipped == 0


def test_each_value_has_its_own_count():
    x, y = normal(6, 3), np.int32([0, 0, -100, 2, 1, -100])

    def loss(w, x, y):
        return ce(x * w, y, weight=WEIGHTS), {"plain": ce(x * w, y), "rows": x.mean()}

    result = fl.Trainer(fl.Param(1.0), loss, optim.Descent()).evaluate(
        [(x[:3], y[:3]), (x[3:], y[3:])]
    )
    each = -log_softmax(x.astype(float), 1)[y >= 0, y[y >= 0]]
    expected = [np.average(each, weights=WEIGHTS[y[y >= 0]]), each.mean(), x.mean()]
    assert_close(list(result.values()), expected)


def over_time(scores, y):
    return jax.lax.map(lambda pair: ce(*pair), (scores.swapaxes(0, 1), y.T)).mean()


def in_a_while_loop(scores, y):
    return jax.lax.while_loop(lambda total: total == 0, lambda _: ce(scores, y), 0.0)


@pytest.mark.parametrize("combine", [over_time, in_a_while_loop])
def test_a_loop_without_one_count_is_weighted_by_rows_with_a_warning(combine):
    loss = lambda w, y: combine(token_scores(w, y), y)  # noqa: E731
    trainer = fl.Trainer(logits(2, 0), loss, optim.Descent())
    with pytest.warns(RuntimeWarning, match="weighted by their rows"):
        result = trainer.evaluate([FEW, MANY])
    assert_close(result["loss"], (loss(trainer.model, FEW) + loss(trainer.model, MANY)) / 2)


def test_heads_of_different_sizes_need_no_warning_if_every_label_counts():
    trainer = fl.Trainer([logits(2, 0), logits()], two_heads, optim.Descent())
    result = trainer.evaluate([(MANY, MANY[:, 0]), (np.zeros((3, 4), int), np.zeros(3, int))])
    assert_close(result["loss"], 0.126928 + 2 / 4 + np.log(2))


@pytest.mark.parametrize("stop", [1, 3])
def test_counts_and_metrics_survive_a_checkpoint_in_mid_epoch(stop, tmp_path):
    def loss(w, y):
        scores = token_scores(w, y)
        named = {"f1": fl.metrics.F1(scores, y), "matrix": fl.metrics.ConfusionMatrix(scores, y)}
        return ce(scores, y), named

    def run(path, *callbacks):
        trainer = fl.Trainer(logits(0.1, 0), loss, accumulating(2))
        loader = data.DataLoader(np.concatenate([NONE, FEW, MANY, MANY]), 1)
        trainer.fit(loader, validation=[FEW], callbacks=callbacks, checkpoint=path, progress=False)
        return trainer.history, snapshot(trainer)

    run(tmp_path / "run", StopAt(stop))
    history, state = run(None)
    assert run(tmp_path / "run") == (history, state)
    assert history.keys() == ["loss", "f1", "val_loss", "val_f1"]
    assert_close(history["f1"], [0.1])


def test_a_fit_that_makes_no_update_names_flush():
    trainer, batches = mean_trainer(accumulating(4)), [np.float32([3])] * 3
    with pytest.warns(RuntimeWarning, match=r"no update.*flush"):
        trainer.fit(batches, progress=False)
    trainer.optimizer.flush()
    assert trainer.model["w"].value == -3
    trainer.fit(batches, epochs=2, progress=False)  # A remainder after an update is routine.


def test_so_does_one_whose_window_an_overflow_has_left_short():
    trainer = mean_trainer(accumulating(2), precision="f16")
    with pytest.warns(RuntimeWarning, match=r"no update.*flush"):
        trainer.fit([np.float32([3])] * 2, progress=False)
    assert trainer.skipped == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda p: p.detach(),
        lambda p: jax.lax.stop_gradient(p * 2),
        lambda p: (p.value > 0) * 1.0,
        lambda p: fl.jit(lambda: p.detach())(),
        lambda p: fl.remat(lambda: p.detach())(),
        lambda p: fl.scan(lambda c, _: (c + p.detach(), None), 0.0, length=2)[0],
        lambda p: fl.cond(True, p.detach, p.detach),
    ],
)
def test_a_param_that_no_gradient_reaches_gets_no_decay(read):
    def loss(model):
        mixed = fl.scan(lambda c, _: (c * model[0] + read(model[1]), None), 1.0, length=2)[0]
        return mixed + model[0] * read(model[1]) + 0 * model[2]

    for by_hand in (False, True):
        model = [fl.Param(1.0) for _ in range(3)]
        trainer = fl.Trainer(model, loss, optim.AdamW(0.1, weight_decay=0.1))
        for _ in range(2):
            if by_hand:
                fl.backward(loss, model)
                assert model[1].grad is None
                trainer.optimizer.step()
            else:
                trainer.step()
        # A gradient that only happens to be zero still counts.
        assert_close([model[1].value, model[2].value], [1, 0.99**2])

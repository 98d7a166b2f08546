import copy
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from fluxlet.core.tracing.collector import collector_paused
from tests.oracle import assert_close, normal
from tests.processes import handling
from tests.train.toys import classifier, examples, loss, mean_trainer, snapshot


def test_steps_match_pytorch():
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Sequential(
        torch.nn.Linear(4, 8, bias=False),
        torch.nn.BatchNorm1d(8),
        torch.nn.ReLU(),
        torch.nn.Linear(8, 3),
    ).double()
    adamw = torch.optim.AdamW(theirs.parameters(), 0.05, weight_decay=0.1)
    model = classifier()
    fl.load_params(model, [p.detach().numpy().T for p in theirs.parameters()])
    rule = optim.Chain(optim.ClipGlobalNorm(0.3), optim.AdamW(0.05, weight_decay=0.1))
    trainer = fl.Trainer(model, loss, rule)
    for k in range(5):
        x, y = map(torch.tensor, examples(16, k))
        adamw.zero_grad()
        expected = torch.nn.functional.cross_entropy(theirs(x.double()), y.long())
        expected.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        adamw.step()
        assert_close(trainer.step(x, y.long()), expected.item())
    for ours, p in zip(fl.params(model), theirs.parameters(), strict=True):
        assert_close(ours.value, p.detach().numpy().T)
    assert_close(model[1].var.value, theirs[1].running_var)
    assert (trainer.steps, trainer.skipped, trainer.compilations) == (5, 0, 1)


def test_the_update_is_native_in_place_and_reads_the_gradients_for_one_norm():
    model = nn.Chain(nn.Dense(4, 300, ops.relu), nn.Dense(300, 3))
    trainer = fl.Trainer(model, loss, optim.Chain(optim.ClipGlobalNorm(1), optim.AdamW()))
    text = trainer.lower(*examples(16)).compile().as_text()
    assert (text.count('kernel = "adam_update"'), text.count('kernel = "norms"')) == (1, 1)
    copies = [
        line for line in text.splitlines() if " copy(" in line and "300" in line.split("(")[0]
    ]
    assert copies == []


def test_adjusting_never_recompiles():
    trainer = mean_trainer(optim.Chain(optim.ClipGrad(), optim.AdamW(weight_decay=0)))
    trainer.step(np.float32([1]))
    trainer.optimizer.adjust(lr=100)
    trainer.step(np.float32([1]))
    assert_close(trainer.model["w"].value, -100.001, 1e-6)
    assert trainer.compilations == 1


def test_a_non_finite_step_changes_no_weight_moment_or_statistic():
    trainer = fl.Trainer(classifier(), loss, optim.AdamW(optim.schedules.cosine(0.1, 9)))
    x, y = examples(16)
    trainer.step(x, y)
    before = snapshot(trainer)
    assert np.isnan(trainer.step(np.where(x > 1, np.nan, x), y))
    assert snapshot(trainer) == before
    trainer.step(x, y)
    assert snapshot(trainer) != before
    assert (trainer.steps, trainer.skipped) == (3, 1)


def test_a_long_run_of_bad_gradients_names_their_source():
    model = {name: fl.Param(np.float32(1)) for name in ("fine", "root", "later")}

    def steep(m, x):
        return m["fine"] + jnp.sqrt(m["root"] * x) + jnp.sqrt(m["later"] * x)

    trainer = fl.Trainer(model, steep, optim.Descent())
    for x in [0.0] * 49 + [1.0] + [0.0] * 49:
        trainer.step(x)
    with pytest.raises(
        FloatingPointError, match=r"last 50 steps.*loss function makes an infinity in its grad"
    ):
        trainer.step(0.0)
    model["later"].set_value(np.float32(np.nan))
    with pytest.raises(FloatingPointError, match="the Param later holds NaN"):
        trainer.fit([(0.0,)], progress=False)


@pytest.mark.parametrize("sizes", [(4, 4, 4), (7, 4, 1)])
def test_accumulated_batches_equal_one_large_batch(sizes):
    x, y = examples(12)
    then = optim.Chain(optim.ClipGlobalNorm(0.1), optim.WeightDecay(0.1), optim.Momentum(0.5))
    whole = fl.Trainer(nn.Dense(4, 3, init=normal(4, 3)), loss, then)
    parts = fl.Trainer(copy.deepcopy(whole.model), loss, optim.Chain(optim.AccumGrad(3), then))
    borders = np.cumsum(sizes)[:-1]
    for _ in range(2):
        whole.step(x, y)
        for batch in zip(np.split(x, borders), np.split(y, borders), strict=True):
            parts.step(*batch)
    assert_close(parts.model.weight.value, whole.model.weight.value, 1e-6)


def test_an_infinite_gradient_inside_an_accumulation_is_skipped():
    trainer = mean_trainer(optim.Chain(optim.AccumGrad(2), optim.ClipNorm(), optim.Descent(1)))
    for g in (1, np.inf, 3, 5, 7):
        trainer.step(np.float32([g]))
    assert (trainer.model["w"].value, trainer.skipped) == (-8, 1)


def test_a_frozen_backbone_costs_no_backward_pass_and_keeps_its_statistics():
    model, backward_passes = classifier(), []

    @jax.custom_vjp
    def probe(x):
        return x

    probe.defvjp(lambda x: (x, None), lambda _, dy: (backward_passes.append(1) or dy,))
    trainer = fl.Trainer(
        model, lambda m, x, y: loss(m[2], probe(m[:2](x)), y), optim.AdamW(0.1, weight_decay=0.5)
    )
    fl.freeze(model[:2])
    before = {path: np.asarray(a) for path, a in fl.state(model).items()}
    trainer.step(*examples(16))
    moved = {path for path, a in fl.state(model).items() if (a != before[path]).any()}
    assert (moved, backward_passes) == ({"layers.2.weight", "layers.2.bias"}, [])
    fl.unfreeze(model)
    trainer.step(*examples(16))
    assert all((a != before[path]).any() for path, a in fl.state(model).items())
    fl.freeze(model[:2])
    trainer.step(*examples(16))
    assert (trainer.compilations, backward_passes) == (2, [1])


def test_a_loss_that_calls_a_copy_of_the_model_gets_a_warning():
    model = fl.trainmode(classifier())
    trainer = fl.Trainer(fl.cpu(model), lambda _, x: model(x).sum(), optim.Descent())
    with pytest.warns(UserWarning, match="read none of the model's Params"):
        trainer.step(normal(2, 4))


def test_a_wholly_frozen_model_stays_exactly_as_it_is():
    trainer = mean_trainer(optim.AdamW(0.1, weight_decay=0.1), start=1)
    fl.freeze(trainer.model)
    for _ in range(100):
        trainer.step(np.float32([1]))
    assert (trainer.model["w"].value, trainer.skipped) == (1, 0)


@pytest.mark.parametrize(("window", "expected"), [(1, [-1.25, -1.5, 1]), (3, [-0.25, 0, 1])])
def test_a_param_that_the_loss_does_not_read_is_left_alone(window, expected):
    """Within an accumulation, the batches that miss it count as zeros."""
    heads = [fl.Param(np.float32(1)) for _ in range(3)]
    rule = optim.Chain(optim.AccumGrad(window), optim.WeightDecay(0.5), optim.Descent(1))
    trainer = fl.Trainer(heads, lambda m, x, k: m[k] * x.mean(), rule)
    for x, k in (([1], 0), ([2], 1), ([1, 1], 0)):
        trainer.step(np.float32(x), k)
    assert_close([head.value for head in heads], expected)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_param_that_is_read_only_inside_a_transform_trains(precision):
    def total(m, x):
        parts = [
            fl.jit(lambda x: m[0] * x)(x),
            fl.remat(lambda x: m[1] * x)(x),
            fl.vmap(lambda x: m[2] * x)(x),
            fl.scan(lambda carry, x: (carry, m[3] * x), 0.0, x)[1],
            fl.cond(x[0] > 0, lambda: m[4] * x, lambda: x),
            fl.gradient(lambda x: (m[5] * x).sum(), x),
            m[6].T * x,
        ]
        return sum(part.sum() for part in parts)

    model = [fl.Param(np.float32(1)) for _ in range(6)] + [fl.Param(np.ones((1, 1), np.float32))]
    fl.Trainer(model, total, optim.Descent(1), precision=precision).step(np.float32([1]))
    assert [param.value.item() for param in model] == [0] * 7


@pytest.mark.parametrize("devices", [None, "all"])
def test_a_float64_model_gets_all_the_digits_of_a_numpy_batch(devices):
    w = fl.f64(fl.Param(np.float32(1)))
    trainer = fl.Trainer(w, lambda w, x: (w * x).mean(), optim.Descent(1), devices=devices)
    assert trainer.evaluate([np.full(4, 0.1)]) == {"loss": 0.1}
    trainer.step(np.full(4, 0.1))
    assert float(w.value) == 0.9


def test_a_count_that_python_advances_inside_the_loss_gets_a_warning():
    def counting(model, x):
        model.calls += 1
        return model(x).sum() * model.calls

    model = nn.Dense(4, 3)
    model.calls = 0
    with pytest.warns(RuntimeWarning, match=r"model's calls.*fl\.Buffer"):
        fl.Trainer(model, counting, optim.Descent()).step(normal(2, 4))


def test_dropout_and_next_key_are_fresh_at_every_step():
    model = {"w": fl.Param(np.float32(1)), "dropout": nn.Dropout(0.5)}
    for noisy in (
        lambda m, x: m["dropout"](x).sum() * m["w"],
        lambda m, x: jax.random.normal(fl.next_key()) * m["w"],
    ):
        trainer = fl.Trainer(model, noisy, optim.Descent(0))
        assert len({float(trainer.step(normal(64))) for _ in range(4)}) == 4


def test_a_step_sees_edits_and_refuses_a_new_layer():
    model = nn.Chain(nn.Dense(4, 3, init=normal(4, 3)))
    trainer = fl.Trainer(model, lambda m, x: m(x).sum(), optim.Descent(0))
    x = normal(2, 4)
    held = model[0].weight.value
    assert_close(trainer.step(x), (x @ normal(4, 3)).sum())
    model[0].activation = ops.relu
    assert_close(trainer.step(x), np.maximum(x @ held, 0).sum())
    model.layers = [nn.Dense(4, 3)]
    with pytest.raises(ValueError, match=r"layers\.0\.weight.*does not own"):
        trainer.step(x)
    assert trainer.steps == 2


def test_recompiling_again_and_again_warns_once_with_the_cause():
    trainer = mean_trainer(optim.Descent())
    with pytest.warns(RuntimeWarning, match=r"Trainer\.step.*float32\[\d+\]") as caught:  # noqa: PT031
        for size in range(1, 11):
            trainer.step(np.ones(size, np.float32))
    assert len(caught) == 1


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", jnp.bfloat16), ("f16", jnp.float16)])
def test_mixed_precision_computes_in_half_on_float32_weights(precision, dtype):
    seen = []

    def regression(model, x, y):
        seen.append((model(x).dtype, y.dtype))
        return losses.mse(model(x), y)

    x = normal(16, 4)
    mixed = fl.Trainer(nn.Dense(4, 3), regression, optim.Descent(0.1), precision=precision)
    full = fl.Trainer(copy.deepcopy(mixed.model), regression, optim.Descent(0.1))
    for trainer in (mixed, full):
        while trainer.steps - trainer.skipped < 10:
            trainer.step(x, x[:, :3])
    assert seen[0] == (dtype, np.float32)
    assert mixed.model.weight.dtype == np.float32
    assert_close(mixed.model.weight.value, full.model.weight.value, 0.01)


def test_the_loss_scale_saves_tiny_gradients_and_adapts():
    trainer = mean_trainer(optim.Descent(1), precision="f16")
    trainer.step(np.float32([2**-30]))
    assert trainer.model["w"].value == -(2**-30)
    trainer.step(np.float32([np.nan]))
    assert trainer.loss_scale == 2**15
    for _ in range(4):
        trainer.step(np.float32([8]))
    assert (trainer.model["w"].value, trainer.skipped, trainer.loss_scale) == (-8, 4, 2**12)
    for _ in range(1999):
        trainer.step(np.float32([0]))
    assert trainer.loss_scale == 2**13


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda m, x: m(x), ValueError, r"the loss must be a scalar, got the shape \(2, 3\)"),
        (lambda m, x: m(x).argmax(), TypeError, "floating-point number, got int32"),
        (lambda m, x, y: 0.0, TypeError, r"calls loss\(model, \*batch\), here with 1"),
        (lambda m, x: None, TypeError, "the loss must be a scalar, got NoneType"),
        (lambda m, x: (m(x).sum(), m(x)), TypeError, "dict by name"),
        (lambda m, x: (m(x).sum(), {"all": x}), ValueError, "the metric 'all' must be a scalar"),
        (lambda m, x: (m(x).sum(), {"loss": 1.0}), ValueError, "'loss' is taken"),
    ],
)
def test_a_bad_loss_is_named_and_changes_nothing(bad, error, message):
    trainer = fl.Trainer(classifier(), bad, optim.Adam())
    before = snapshot(trainer)
    with pytest.raises(error, match=message):
        trainer.step(normal(2, 4))
    assert (snapshot(trainer), trainer.steps) == (before, 0)


@pytest.mark.parametrize("devices", [None, "all"])
def test_bad_batches_are_refused(devices):
    trainer = mean_trainer(optim.Descent(), devices=devices)
    with pytest.raises(ValueError, match="2147483648"):
        trainer.step(np.array([2**31]))
    with pytest.raises(ValueError, match="empty"):
        trainer.step(np.float32([]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"precision": "fp16"}, ValueError),
        ({"shard": "model"}, ValueError),
        ({"shard": "params"}, ValueError),
        ({"devices": "gpu"}, ValueError),
        ({"devices": 2}, TypeError),
        ({"devices": [0, 1]}, TypeError),
        ({"devices": []}, ValueError),
    ],
)
def test_bad_options_are_refused_by_name(options, error):
    with pytest.raises(error, match=next(iter(options))):
        mean_trainer(optim.Adam(), **options)


@pytest.fixture
def alarm_is_ctrl_c():
    # A background job starts with SIGINT ignored, and a collector's callback would swallow one.
    with (
        handling(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT)),
        handling(signal.SIGINT, signal.default_int_handler),
        collector_paused(),
    ):
        yield


@pytest.mark.usefixtures("alarm_is_ctrl_c")
def test_ctrl_c_never_parts_the_count_from_the_weights():
    trainer, one = mean_trainer(optim.Descent(1)), jnp.ones(1)
    trainer.step(one)
    for delay in np.random.default_rng(0).uniform(1e-5, 5e-4, 200):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, delay)
            for _ in range(10**5):
                trainer.step(one)
        assert trainer.model["w"].value == -trainer.steps


def test_a_copy_of_a_trainer_is_independent():
    trainer = mean_trainer(optim.Momentum(1, rho=0.5))
    trainer.step(np.float32([1]))
    twin = copy.deepcopy(trainer)
    twin.step(np.float32([1]))
    assert (trainer.model["w"].value, twin.model["w"].value, twin.steps) == (-1, -2.5, 2)


def test_a_model_on_another_device_compiles_once():
    model = fl.to_device(classifier(dropout=0.5), jax.devices()[1])
    trainer = fl.Trainer(model, loss, optim.Adam(), precision="f16")
    losses = [trainer.step(*examples(8)) for _ in range(3)]
    assert (trainer.compilations, losses[-1].device) == (1, jax.devices()[1])


@pytest.mark.parametrize("devices", [None, "all"])
def test_a_loop_may_refill_one_array_for_every_batch(devices):
    trainer, batch = mean_trainer(optim.Descent(1), devices=devices), np.zeros(400_000, np.float32)

    def refilled():
        for value in range(10):
            batch[:] = value
            yield batch

    trainer.fit(refilled(), progress=False)
    for each in refilled():
        trainer.step(each)
    batch[:] = np.nan
    assert_close(trainer.model["w"].value, -90, 1e-3)


def test_the_model_may_be_a_list_of_params():
    w = fl.Param(np.float32(3))
    fl.Trainer(fl.params(w), lambda _: w * w, optim.Descent(0.25)).step()
    assert w.value == 1.5


def test_a_step_inside_a_transform_is_refused_since_it_would_go_uncounted():
    with pytest.raises(TypeError, match="compiles itself"):
        fl.jit(mean_trainer(optim.Descent()).step)(np.float32([1]))

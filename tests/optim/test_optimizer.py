import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, optim
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


def param(*values, dtype=np.float32):
    return fl.Param(np.array(values, dtype))


def update(optimizer, w, *g, times=1):
    for _ in range(times):
        optimizer.update({w: np.float32(g)})
    return np.asarray(w.value, np.float64)


def test_adamw_decays_by_lr_times_weight_decay():
    w = param(1)
    assert_close(update(optim.setup(optim.AdamW(0.01, weight_decay=0.1), w), w, 0), [0.999], 1e-7)


def test_float16_adam_stays_finite():
    w = param(1, 1, dtype=np.float16)
    optim.setup(optim.Adam(1e-3), w).update({w: np.float16([0, 1e-3])})
    assert w.dtype == np.float16
    np.testing.assert_array_equal(w.value, np.float16([1, 0.999]))


def test_bfloat16_weights_have_float32_masters_that_a_write_resets():
    w = param(1, dtype=jnp.bfloat16)
    optimizer = optim.setup(optim.Adam(1e-3), w)
    assert_close(update(optimizer, w, 1, times=100), [0.9], 4e-3)
    assert {buffer.dtype.name for buffer in optimizer.state.values()} == {"float32", "int32"}
    w.set_value(np.array([0.5], jnp.bfloat16))
    assert_close(update(optimizer, w, 1, times=100), [0.4], 4e-3)


def test_a_frozen_weight_does_not_decay():
    frozen, live = param(1), param(1)
    optimizer = optim.setup(optim.AdamW(0.01, weight_decay=0.1), [frozen, live])
    frozen.freeze()
    for _ in range(100):
        optimizer.update({frozen: np.float32([1]), live: np.float32([1])})
    assert frozen.value[0] == 1
    assert live.value[0] < 0.5


def test_a_frozen_gradient_takes_no_part_in_the_global_norm():
    frozen, live = param(0), param(0)
    optimizer = optim.setup(optim.Chain(optim.ClipGlobalNorm(1), optim.Descent(1)), [frozen, live])
    frozen.freeze()
    optimizer.update({frozen: np.float32([100]), live: np.float32([1])})
    assert (frozen.value[0], live.value[0]) == (0, -1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_thawed_param_gets_moments_and_its_own_bias_correction(compiled, dtype):
    late, early = param(0, dtype=dtype), param(0, dtype=dtype)
    late.freeze()
    optimizer = optim.setup(optim.Adam(0.125), {"late": late, "early": early})
    step = fl.jit(optimizer.update) if compiled else optimizer.update
    grads = {"late": np.float32([3]), "early": np.float32([3])}
    for _ in range(4):
        step(grads)
    assert sum(b.size for name, b in optimizer.state.items() if "late" in name) == 0
    late.unfreeze()
    step(grads)
    assert_close([late.value[0], early.value[0]], [-0.125, -0.625], 1e-5)


def test_a_tie_has_one_slot_and_its_gradients_are_summed():
    w = fl.Param(np.zeros((2, 3), np.float32))
    optimizer = optim.setup(optim.Momentum(1), {"encoder": w, "decoder": w.T})
    assert sum(buffer.shape == (2, 3) for buffer in optimizer.state.values()) == 1
    optimizer.update({w: normal(2, 3), w.T: normal(3, 2)})
    assert_close(w.value, -normal(2, 3) - normal(3, 2).T)


def test_step_uses_and_clears_the_grad_slots_also_under_jit():
    w, unused = param(1, 2), param(5)
    optimizer = optim.setup(optim.Chain(optim.WeightDecay(1), optim.Descent(0.125)), [w, unused])

    def train():
        for _ in range(2):
            fl.backward(lambda w: (w * w).sum(), w)
        optimizer.step()

    train()
    assert (w.value.tolist(), w.grad) == ([0.375, 0.75], None)
    compiled = fl.jit(train)
    compiled()
    optimizer.adjust(lr=0.25)
    compiled()
    assert_close(w.value, np.array([1, 2]) * 0.375**2 * -0.25)
    assert (unused.value[0], w.grad, compiled.compilations) == (5, None, 1)


def test_adjust_reaches_into_chains_and_subtrees():
    a, b = param(0), param(0)
    rule = optim.Chain(optim.ClipGrad(1), optim.Chain(optim.Descent(1)))
    optimizer = optim.setup(rule, {"a": a, "b": b})
    optimizer.adjust(lr=2, delta=3)
    optimizer.adjust(lr=10, within=lambda path, _: path == "b")
    optimizer.scale_lr(0.5, within=b)
    optimizer.update({"a": np.float32([7]), "b": np.float32([7])})
    assert (a.value[0], b.value[0]) == (-6, -15)
    assert repr(optimizer) == (
        "Optimizer(\n"
        "  Chain(ClipGrad(delta=3.0), Descent(lr=2.0)) for a\n"
        "  Chain(ClipGrad(delta=3.0), Descent(lr=5.0)) for b\n)"
    )


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr must be"),
        ({"delta": 5, "betas": (0.9, 1)}, ValueError, "betas must be"),
        ({"betas": (0.9, 1 - 1e-12)}, ValueError, "betas must be"),
        ({"betas": 0.9}, TypeError, "2 numbers"),
        ({"lr": "0.1"}, TypeError, "must be a number"),
        ({"learning_rate": 1}, ValueError, "named learning_rate; they have betas, delta, eps, lr"),
        ({"lr": lambda count: 1 if count else 2}, TypeError, "jax.numpy"),
        ({"lr": 1, "within": lambda path, param: False}, ValueError, "selects no Param"),
        ({"lr": 1, "within": "nowhere"}, ValueError, "'nowhere' selects no Param"),
    ],
)
def test_a_bad_adjustment_raises_and_changes_nothing(values, error, message):
    optimizer = optim.setup(optim.Chain(optim.ClipGrad(), optim.Adam()), param(0))
    before = repr(optimizer)
    with pytest.raises(error, match=message):
        optimizer.adjust(**values)
    assert repr(optimizer) == before


def test_assigning_a_hyperparameter_is_an_error():
    optimizer = optim.setup(optim.Adam(), param(0))
    with pytest.raises(AttributeError, match=r"adjust\(lr="):
        optimizer.lr = 1
    with pytest.raises(TypeError, match="between steps"):
        fl.jit(optimizer.adjust)(lr=1.0)
    assert optimizer.lr == 0.001


def test_groups_take_the_first_match_and_must_cover_every_param():
    model = {"a": param(0), "b": param(0), "c": param(0)}
    groups = [(model["a"], optim.Descent(1)), (lambda path, _: path < "c", optim.Descent(2))]
    optim.setup(optim.Groups(*groups, default=optim.Descent(3)), model).update(
        {path: np.float32([1]) for path in model}
    )
    assert [p.value[0] for p in model.values()] == [-1, -2, -3]
    with pytest.raises(ValueError, match="no group selects c"):
        optim.setup(optim.Groups(*groups), model)
    misspelt = (lambda path, _: path == "A", optim.Descent(2))
    with pytest.warns(UserWarning, match="selects no Param; paths here are like 'a'") as caught:
        optim.setup(optim.Groups(misspelt, default=optim.Descent()), model)
    assert caught[0].filename == __file__


def test_one_clip_spans_groups_of_fused_and_plain_rules():
    a, b = param(0), param(0)
    groups = optim.Groups((a, optim.Adam(1, eps=0.6)), default=optim.Descent(1))
    optimizer = optim.setup(optim.Chain(optim.ClipGlobalNorm(1), groups), [a, b])
    optimizer.update({a: np.float32([3e30]), b: np.float32([4e30])})
    assert_close([a.value[0], b.value[0]], [-0.5, -0.8])


def test_an_accumulation_survives_a_change_of_n_and_can_be_flushed():
    w = param(0)
    optimizer = optim.setup(optim.Chain(optim.AccumGrad(5), optim.Descent(1)), w)
    assert [update(optimizer, w, g)[0] for g in (1, 2, 3)] == [0, 0, 0]
    optimizer.adjust(n=2)
    assert update(optimizer, w, 6) == [-3]
    assert update(optimizer, w, 10) == [-3]
    optimizer.flush()
    optimizer.flush()
    assert w.value[0] == -13
    assert [update(optimizer, w, g)[0] for g in (1, 3)] == [-13, -15]


@pytest.mark.parametrize("clip", [optim.ClipNorm(1), optim.ClipGlobalNorm(1)], ids=repr)
def test_clipping_a_non_finite_norm_raises_eagerly_but_not_under_jit(clip):
    w = param(1, 1)
    optimizer = optim.setup(optim.Chain(optim.AccumGrad(1), clip, optim.Momentum(1)), {"w": w})
    with pytest.raises(ValueError, match=r"gradient of w.*not finite"):
        update(optimizer, w, np.inf, 0)
    assert_close(update(optimizer, w, 3e30, 4e30), [0.4, 0.2])
    fl.jit(optimizer.update)({"w": np.float32([np.nan, 0])})
    assert np.isnan(w.value[0])


def test_bad_gradients_are_refused():
    model = nn.Dense(2, 3)
    optimizer = optim.setup(optim.Adam(), model)
    with pytest.raises(ValueError, match="does not own"):
        optimizer.update(fl.gradient(lambda m: m.bias.value.sum(), copy.deepcopy(model)))
    with pytest.raises(ValueError, match=r"weight must have the shape \(2, 3\), got \(3,\)"):
        optimizer.update({"weight": np.zeros(3)})
    with pytest.raises(TypeError, match="call step"):
        optimizer.update([np.zeros(3)])


def test_setup_checks_its_arguments_and_warns_about_bare_arrays():
    model = nn.Dense(2, 3)
    with pytest.raises(TypeError, match=r"write Adam\(...\)"):
        optim.setup(optim.Adam, model)
    for mistake in (model, fl.params(model)):
        with pytest.raises(TypeError, match="a rule takes no model"):
            optim.Adam(mistake)
    with pytest.raises(TypeError, match="must be a rule"):
        optim.setup(model, optim.Adam())
    with pytest.raises(ValueError, match="no floating-point Param"):
        optim.setup(optim.Adam(), nn.Dropout(0.5))
    model.gain = jnp.ones(3)
    with pytest.warns(UserWarning, match="gain") as caught:
        optim.setup(optim.Adam(), model)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_users_rule_may_draw_keys_and_its_mistakes_are_named():
    @dataclasses.dataclass
    class Noisy(optim.Rule):
        size: float = 1.0

        def apply(self, state, x, g):
            return state, self.size * jax.random.normal(fl.next_key(), x.shape)

    class Forgetful(optim.Rule):
        def apply(self, state, x, g):
            return g

    a, b = param(0), param(0)
    optimizer = optim.setup(Noisy(), [a, b])
    optimizer.update({a: np.float32([0]), b: np.float32([0])})
    first = float(a.value[0])
    assert first != b.value[0]
    assert update(optimizer, a, 0)[0] not in (first, 2 * first)
    with pytest.raises(TypeError, match=r"Forgetful.apply must return \(state, update\)"):
        update(optim.setup(Forgetful(), a), a, 0)


def test_a_complex_param_descends():
    w = param(3 + 4j, dtype=np.complex64)
    optim.setup(optim.Adam(0.5), w).update({w: np.complex64([3 + 4j])})
    np.testing.assert_allclose(w.value, [2.7 + 3.6j], rtol=1e-5)


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "file"])
def test_a_copy_of_a_model_with_its_optimiser_goes_on_alike(way, tmp_path):
    w = param(1, dtype=jnp.bfloat16)
    optimizer = optim.setup(optim.Adam(0.01), w)
    update(optimizer, w, 3)
    if way == "file":
        fl.save(tmp_path / "both", (w, optimizer.state))
        twin = param(0, dtype=jnp.bfloat16)
        its_optimizer = optim.setup(optim.Adam(), twin)
        fl.load(tmp_path / "both", (twin, its_optimizer.state))
    else:
        duplicate = copy.deepcopy if way == "deepcopy" else lambda x: pickle.loads(pickle.dumps(x))
        twin, its_optimizer = duplicate((w, optimizer))
    assert update(its_optimizer, twin, -1, times=9) == update(optimizer, w, -1, times=9)
    twin.set_value(np.array([8], jnp.bfloat16))
    assert update(its_optimizer, twin, -1) == [8]


def test_the_state_follows_a_param_to_another_device():
    w = param(0)
    optimizer = optim.setup(optim.Adam(0.5), w)
    update(optimizer, w, 1)
    w.to_device(jax.devices()[1])
    assert_close(update(optimizer, w, 1), [-1])
    assert {buffer.device for buffer in optimizer.state.values()} == {jax.devices()[1]}


@pytest.mark.parametrize("way", ["file", "state"])
def test_state_that_follows_a_schedule_is_refused_by_an_optimiser_without_one(way, tmp_path):
    def tree(start, rate):
        return (w := param(start)), optim.setup(optim.Adam(rate), w).state

    def load(target):
        if way == "file":
            return fl.load(tmp_path / "both", target)
        return fl.load_state(target, fl.state(saved))

    saved, unscheduled = tree(1, optim.schedules.cosine(0.1, 9)), tree(0, 0.1)
    fl.save(tmp_path / "both", saved)
    with pytest.raises(ValueError, match="schedule number 1, but this optimiser has 0"):
        load(unscheduled)
    assert unscheduled[0].value == 0
    assert load(tree(0, optim.schedules.cosine(0.1, 9)))[0].value == 1

"""The routes by which a GPU casts, measures and updates many arrays together."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from fluxlet.ops.kernels.adam import adam_update
from fluxlet.ops.kernels.dispatch.choices import recorded_choices
from fluxlet.ops.kernels.in_place import Packed
from fluxlet.ops.kernels.norms import norms
from fluxlet.placement.target import tracing_for
from tests.gpu.device import ARRANGED, device_under_test, gpu_routes
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

IMAGES, LABELS = normal(8, 4, 4, 4), np.arange(8, dtype=np.int32) % 4


def on_gpu(f, *arrays):
    with gpu_routes(), recorded_choices() as choices:
        results = jax.jit(f)(*jax.device_put(arrays, device_under_test()))
    assert {choice.backend for choice in choices} == {ARRANGED}
    return results


def test_each_norm_is_its_own_arrays_however_large_and_whatever_its_neighbours_hold():
    rng = np.random.default_rng(0)
    shapes = rng.permutation(np.array([(5,)] * 26 + [(2, 3)] * 3 + [(3, 2), (), ()], object))
    arrays = [np.float32(rng.normal(0, 10.0 ** rng.integers(-9, 36), shape)) for shape in shapes]
    arrays += [np.full(5, x, np.float32) for x in (np.nan, np.inf, 0)]
    arrays += [normal(5).astype(jnp.bfloat16), np.complex64(normal(5) * (3 + 4j))]
    actual = on_gpu(lambda *arrays: norms(arrays, replicated=True), *arrays)
    expected = [np.linalg.norm(np.abs(array).astype(np.float64)) for array in arrays]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_an_update_writes_its_own_parts_of_a_pack_and_no_others():
    pack, weights = 1 + np.abs(normal(24)), [normal(2, 2), normal(3), normal(2, seed=1)]
    starts, gradients = [(16, 0), (9, 21), (6, 4)], [normal(*x.shape, seed=2) for x in weights]
    table = np.float32([[live, 1, 0.5, 0.75, 0.1, 1, 0, 0] for live in (1, 1, 0)])

    def update(table, gradients, weights, pack):
        old = Packed([(x, *own) for x, own in zip(weights, starts, strict=True)], pack)
        new = adam_update(table, gradients, old, replicated=True)
        return [x for x, *_ in new.arrays], new.pack

    actual, actual_pack = on_gpu(update, table, gradients, weights, pack)
    expected = np.float64(pack)
    for x, g, (first, second), new in zip(weights[:2], gradients, starts, actual, strict=False):
        m, v = (expected[start : start + x.size].reshape(x.shape) for start in (first, second))
        m[...], v[...] = (m + g) / 2, 0.75 * v + 0.25 * g * g
        assert_close(new, x - 0.1 * m / np.sqrt(v))
    assert_close(actual_pack, expected)
    np.testing.assert_array_equal(actual[2], weights[2])


def new_trainer(rule, device, blocks=2, **options):
    fl.seed(0)
    pairs = [(nn.Conv((1, 1), 4, 4, bias=False), nn.BatchNorm(4, ops.swish)) for _ in range(blocks)]
    model = nn.Chain(*sum(pairs, ()), nn.GlobalMeanPool(), nn.Dense(4, 4))
    rule = optim.Chain(optim.ClipGlobalNorm(0.1), rule)
    model = fl.to_device(model, device)
    return fl.Trainer(model, lambda m, x, y: losses.cross_entropy(m(x), y), rule, **options)


@pytest.mark.parametrize(
    ("rule", "precision", "devices", "tolerance"),
    [(optim.AdamW(0.1, eps=0.01), None, 1, 1e-4), (optim.Nesterov(1.0), "bf16", 2, 3e-2)],
)
def test_training_and_skipping_give_the_cpus_weights_and_statistics(
    rule, precision, devices, tolerance
):
    def changes(device):
        mesh = jax.devices(device.platform)[:devices] if devices > 1 else None
        trainer = new_trainer(rule, device, precision=precision, devices=mesh)
        before = jax.device_get(fl.state(trainer.model))
        for scale in (1, np.nan, 2):
            trainer.step(IMAGES * np.float32(scale), LABELS)
        assert trainer.skipped == 1
        after = jax.device_get(fl.state(trainer.model))
        return np.concatenate([(after[path] - x).ravel() for path, x in before.items()])

    with tracing_for("cpu"):
        expected = changes(jax.devices("cpu")[0])
    with gpu_routes(), jax.default_matmul_precision("highest"):
        assert_close(changes(device_under_test()), expected, tolerance)


def test_a_joint_cast_rounds_as_a_plain_one_and_leaves_lookups_sparse():
    table = fl.Param(np.float32([[-0.0, 1 + 3 * 2**-8], [1e-30, -np.inf], [1, 2]]))
    model, seen = fl.to_device([table, fl.Param(table.value)], device_under_test()), []

    def loss(model, ids):
        jax.debug.callback(seen.append, model[1].value)
        return model[0][ids].sum()

    with gpu_routes():  # A whole gradient would raise its warning.
        trainer = fl.Trainer(model, loss, optim.SparseAdam(0.5), precision="bf16")
        trainer.step(np.int32([2]))
    jax.effects_barrier()
    assert np.asarray(seen[0]).tobytes() == np.asarray(table.value).astype(jnp.bfloat16).tobytes()
    assert_close(model[0].value[2], [0.5, 1.5])


def test_a_deeper_model_needs_no_more_reductions_for_its_norms():
    def lowered(blocks):
        trainer = new_trainer(optim.Adam(), jax.devices("cpu")[0], blocks, precision="bf16")
        with tracing_for("gpu"):
            return trainer._step.train.lower(IMAGES, LABELS, platforms=("cuda",)).as_text()

    texts = lowered(1), lowered(3)
    shallow, deep = (len(re.findall(r"stablehlo.reduce.* -> \(tensor<f32>, ", t)) for t in texts)
    assert 0 < shallow == deep
    assert "dynamic_update_slice" not in texts[1]
    # Each Param's cast reads the common array.
    assert [text.count("(tensor<2xi1>) -> tensor<1xi1>") for text in texts] == [5, 11]

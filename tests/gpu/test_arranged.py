"""The routes that spare a GPU's memory, in each precision and on hard inputs, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops
from fluxlet.ops.dense import dense
from fluxlet.ops.kernels.dispatch.choices import recorded_choices
from fluxlet.placement.target import tracing_for
from tests.gpu.cases import LABELS, convolutional, trainer_for, transformer
from tests.gpu.device import ARRANGED, device_under_test, gpu_routes
from tests.ops.rewrites.programs import operations, with_gradients
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

in_each_precision = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])


def on_gpu(f, *arrays, kernels):
    with gpu_routes(), jax.default_matmul_precision("highest"), recorded_choices() as choices:
        results = fl.jit(f)(*jax.device_put(arrays, device_under_test()))
    assert {choice.kernel for choice in choices if choice.backend == ARRANGED} >= set(kernels)
    return results


def standard(x, axes, eps=1e-5):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + eps)


def residual_blocks(norm, activation):
    def f(x, w, b):
        y = activation(norm(x, w, b) + x)
        return activation(norm(y * y, b, w) + y)

    return f


IMAGES = (normal(4, 5, 3, 8), 1 + normal(8) / 4, normal(8, seed=1))
PRODUCT = (normal(3, 5, 8), normal(8, 16) / 3, normal(16))
CASES = {
    "dense, gelu": (
        lambda x, w, b: dense(x, w, b, ops.gelu),
        lambda x, w, b: jax.nn.gelu(x @ w + b, approximate=False),
        PRODUCT,
        ["dense", "dense_grad_weight"],
    ),
    "dense of odd sizes, swish": (
        lambda x, w, b: dense(x, w[:, :13], b[:13], ops.swish),
        lambda x, w, b: jax.nn.silu(x @ w[:, :13] + b[:13]),
        PRODUCT,
        ["dense", "dense_grad_weight"],
    ),
    "gelu alone": (
        lambda x, w, b: ops.gelu_tanh(x * w),
        lambda x, w, b: jax.nn.gelu(x * w),
        IMAGES,
        [],
    ),
    "layer norms along a residual stream": (
        residual_blocks(ops.layer_norm, ops.identity),
        residual_blocks(lambda x, w, b: standard(x, -1) * w + b, ops.identity),
        IMAGES,
        ["layer_norm_grad"],
    ),
    "rms norm": (
        lambda x, w, b: ops.rms_norm(x, w),
        lambda x, w, b: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w,
        IMAGES,
        ["layer_norm_grad"],
    ),
    "batch norms with residuals": (
        residual_blocks(ops.batch_norm, ops.swish),
        residual_blocks(lambda x, w, b: standard(x, (0, 1, 2)) * w + b, jax.nn.silu),
        IMAGES,
        ["batch_moments", "batch_norm", "batch_norm_grad"],
    ),
    "batch norm, relu": (
        lambda x, w, b: ops.relu(ops.batch_norm(x, w, b)),
        lambda x, w, b: jax.nn.relu(standard(x, (0, 1, 2)) * w + b),
        IMAGES,
        ["batch_norm_grad"],
    ),
    "fixed statistics, a residual, relu": (
        lambda x, w, b: ops.relu(ops.batch_norm(x, mean=b, var=w) + x),
        lambda x, w, b: jax.nn.relu((x - b) / jnp.sqrt(w + 1e-5) + x),
        IMAGES,
        ["batch_norm_grad"],
    ),
    "group norm, swish": (
        lambda x, w, b: ops.swish(ops.group_norm(x, 1, w, b)),
        lambda x, w, b: jax.nn.silu(standard(x, (1, 2, 3)) * w + b),
        IMAGES,
        ["group_norm_grad"],
    ),
}


@in_each_precision
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype):
    f, oracle, arrays, kernels = CASES[name]
    arrays = [array.astype(dtype) for array in arrays]
    actual = on_gpu(with_gradients(f), *arrays, kernels=kernels)
    with jax.enable_x64():
        expected = jax.jit(with_gradients(oracle))(*map(np.float64, arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, theirs, max(2e-5, 4 * float(jnp.finfo(dtype).eps)))


@pytest.mark.parametrize(
    ("dtype", "offset"), [(jnp.float32, 1e5), (jnp.float16, 500), (jnp.bfloat16, 20)]
)
def test_moments_survive_an_offset_and_an_outlier(dtype, offset):
    x = (normal(500, 4) + offset).astype(dtype)
    x[int(0.472 * len(x))] = 0
    stats = lambda x: ops.batch_norm(x, return_stats=True)[1:]  # noqa: E731
    for rows in (x, x[:200]):
        mean, var = on_gpu(stats, rows, kernels=["batch_moments"])
        assert_close(mean, np.float64(rows).mean(0))
        assert_close(var, np.float64(rows).var(0), 1e-3 if dtype == jnp.bfloat16 else 2e-5)


def test_a_layer_norm_gradient_survives_an_offset():
    x = normal(3, 64) + np.float32(1e3)
    _, dx = on_gpu(with_gradients(ops.layer_norm), x, kernels=["layer_norm_grad"])
    with jax.enable_x64():
        assert_close(dx, with_gradients(lambda x: standard(x, -1))(np.float64(x))[1], 5e-4)


@pytest.mark.parametrize("name", ["rms norm", "fixed statistics, a residual, relu"])
def test_float64_weights_on_a_float32_input(name):
    f, oracle, (x, w, b), _ = CASES[name]
    with jax.enable_x64():
        arrays = x, np.float64(w), np.float64(b)
        actual = on_gpu(with_gradients(f), *arrays, kernels=[])
        expected = jax.jit(with_gradients(oracle))(*arrays)
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 2e-5)


@in_each_precision
def test_cross_entropy_with_infinities_nan_and_stray_labels(dtype):
    logits, labels = (30 * normal(8, 37)).astype(dtype), np.arange(8, dtype=np.int32)
    logits[1, 5:] = logits[2] = logits[3, 3] = -np.inf
    logits[4, 4:6] = logits[5, 0] = np.inf
    logits[6, 20], labels[7] = np.nan, 37

    def each(logits, labels):
        return losses.cross_entropy(logits, labels, reduction="none")

    actual = on_gpu(each, logits, labels, kernels=["cross_entropy"])
    finite = np.float64(logits[:2])
    usual = np.logaddexp.reduce(finite, 1) - finite[[0, 1], [0, 1]]
    assert_close(actual, [*usual, np.nan, np.inf, np.log(2), np.inf, np.nan, np.nan])


def test_only_a_gpu_recomputes_a_lone_activation():
    with tracing_for("gpu"):
        assert operations(lambda x: ops.gelu(ops.relu(x)), normal(3)) == [
            "relu",
            "recomputed_activation",
        ]
    with tracing_for("cpu"):
        assert operations(lambda x: ops.gelu(ops.relu(x)), normal(3)) == ["relu", "gelu_erf"]


@pytest.mark.parametrize("network", [convolutional, transformer])
def test_a_step_over_several_devices_takes_the_same_routes(network):
    def losses_of(**options):
        fl.seed(0)
        model, x = network()
        trainer = trainer_for(model, **options)
        return [trainer.step(x, LABELS) for _ in range(3)]

    with jax.default_device(jax.devices("cpu")[0]), tracing_for("cpu"):
        expected = losses_of()
    devices = jax.devices(device_under_test().platform)[:2]
    with gpu_routes(), jax.default_matmul_precision("highest"), recorded_choices() as choices:
        assert_close(losses_of(devices=devices, shard="params"), expected, 1e-4)
    assert {c.backend for c in choices if c.kernel == "dense"} == {ARRANGED}


def test_products_of_one_input_are_kept_apart_unless_they_need_padding():
    def barriers(outputs):
        step = jax.jit(fl.functional(layer := nn.Dense(8, outputs))[2])
        traced = step.trace(*fl.functional(layer)[:2], normal(4, 8))
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("optimization_barrier")

    assert (barriers(16), barriers(13)) == (1, 0)

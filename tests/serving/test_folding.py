"""What `fl.inference` makes of a program gives the plain model's answer in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from fluxlet.ops.kernels.cpu import library
from tests.oracle import assert_close, kernels_in, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


def randomised(model):
    """With no bias at zero and no scale at one, which would hide a step that was left out."""
    rng = np.random.default_rng(0)
    return fl.fmap(
        lambda a: rng.uniform(0.5, 1.5, a.shape).astype(a.dtype) if a.ndim == 1 else a, model
    )


def in_float64(model, x):
    return fl.jit(fl.f64(model))(np.asarray(x, np.float64))


def arithmetic_in(predict, *inputs):
    text = predict.lower(*inputs).as_text()
    return set(re.findall(r"stablehlo\.(add|subtract|multiply|divide|rsqrt|transpose)\b", text))


class Residual(fl.Module):
    """A convolution for each layout, each followed by a norm and a residual sum."""

    def __init__(self):
        self.convs = [
            nn.Conv((3, 3), 32, 32, padding=1),
            nn.Conv((1, 1), 32, 32, bias=False),
            nn.Conv((2, 3), 32, 32, padding="same", flip=True),
        ]
        self.norms = [nn.BatchNorm(32) for _ in self.convs]
        self.head = nn.Dense(32, 70, ops.gelu)

    def __call__(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = jax.nn.relu(x + norm(conv(x)))
        return self.head(x)


IMAGES = normal(4, 11, 9, 32)
PACKED = {"packed_winograd", "packed_conv", "packed_dense"}


@pytest.fixture(scope="module")
def residual():
    model = randomised(Residual())
    return model, in_float64(model, IMAGES)


def test_only_the_packed_kernels_are_left_on_each_instruction_set(residual, instruction_set):
    model, expected = residual
    predict = fl.inference(model)
    assert_close(predict(IMAGES), expected)
    assert kernels_in(predict.lower(IMAGES)) == PACKED
    assert not arithmetic_in(predict, IMAGES)


@pytest.mark.parametrize("instructions", ["", "none", "software_matrices"])
def test_mixed_precision_in_bfloat16(residual, instructions, monkeypatch):
    monkeypatch.setenv("FLUXLET_BF16", instructions)
    model, expected = residual
    predict = fl.inference(model, precision="bf16")
    images = IMAGES.astype(jnp.bfloat16)
    assert predict(images).dtype == jnp.bfloat16
    assert_close(predict(images), expected, 1e-2)
    assert not arithmetic_in(predict, images)


def test_float16_half_precision_weights_and_float64(residual):
    model, expected = residual
    for predict, dtype, tolerance in [
        (fl.inference(model, precision="f16"), jnp.float16, 2e-3),
        (fl.inference(fl.bf16(model)), jnp.bfloat16, 2e-2),
        (fl.inference(fl.f64(model)), jnp.float64, 1e-12),
    ]:
        y = predict(IMAGES.astype(np.float64))
        assert y.dtype == dtype
        assert_close(y, expected, tolerance)


@pytest.mark.parametrize("variable", ["FLUXLET_NATIVE", "FLUXLET_REWRITE"])
def test_without_the_kernels_or_the_rewrite_pass(residual, unloaded, variable):
    unloaded.setenv(variable, "0")
    model, expected = residual
    predict = fl.inference(model)
    assert_close(predict(IMAGES), expected)
    assert bool(kernels_in(predict.lower(IMAGES))) == (library.status().isa is not None)
    assert "rsqrt" not in arithmetic_in(predict, IMAGES)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-5), ("bf16", 1e-2)])
def test_packed_weights_serve_where_no_kernel_runs(residual, precision, tolerance):
    model, expected = residual
    predict = fl.inference(model, precision=precision)
    fixed = jax.ShapeDtypeStruct(IMAGES.shape, IMAGES.dtype)
    assert_close(fl.export(predict, fixed).call(IMAGES), expected, tolerance)


def test_a_sharded_or_mapped_batch(residual):
    model, expected = residual
    predict = fl.inference(model)
    assert_close(fl.vmap(predict)(np.stack([-IMAGES, IMAGES]))[1], expected)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        assert_close(predict(jax.device_put(IMAGES, jax.P("data"))), expected)


class Spelled(fl.Module):
    def __init__(self, formula):
        self.formula, self.w = formula, fl.Param(normal(64, 64) / 8)
        self.a, self.b = fl.Param(normal(64, 8) / 8), fl.Param(normal(8, 64))
        self.v, self.table = fl.Param(np.ones(64)), fl.Buffer(normal(64, 64, seed=1))

    def __call__(self, x):
        return self.formula(self, x)


FOLDED = {
    "every step": lambda m, x: jax.nn.silu((2 * (x @ m.w) - m.v) / jnp.sqrt(m.v) + 1.5),
    "transposed": lambda m, x: (x @ m.w.T + m.v) * m.v,
    "computed weight": lambda m, x: x @ (m.w / jnp.linalg.norm(m.w, axis=0)) + x,
    "under jax.jit": lambda m, x: jax.jit(lambda w, v: x @ jnp.tanh(w) * v)(m.w.value, m.v.value),
    "adapter": lambda m, x: x @ m.w + 0.5 * (x @ m.a @ m.b),
    "bias after the residual": lambda m, x: ops.relu(x + x @ m.w + m.v),
}
ALIKE = {
    "scale after the residual": lambda m, x: (x + x @ m.w) * m.v,
    "scale after the activation": lambda m, x: ops.relu(x @ m.w) * -m.v + x,
    "a constant for each row": lambda m, x: (x @ m.w) * m.v[:, None],
    "a constant for each entry": lambda m, x: x @ m.w + m.table,
    "from a constant": lambda m, x: m.v - x @ m.w,
    "a scale from the input": lambda m, x: (x @ m.w) * x[0, 0],
    "two users": lambda m, x: (y := x @ m.w) * m.v + ops.relu(y),
    "a residual with another user": lambda m, x: ((y := ops.tanh(x)) + x @ m.w) * y,
    "a broadcast residual": lambda m, x: x @ m.w + x[:1],
    "an adapter of another input": lambda m, x: x @ m.w + ops.tanh(x) @ m.a @ m.b,
    "an adapter with a bias": lambda m, x: x @ m.w + (x @ m.a + 1) @ m.b,
    "weights from the input": lambda m, x: x @ x[0] * m.v,
    "in a loop": lambda m, x: fl.scan(lambda h, _: (h @ m.w * m.v, None), x, jnp.arange(2))[0],
}


@pytest.mark.parametrize("name", FOLDED | ALIKE)
def test_a_users_own_arithmetic(name):
    model, x = randomised(Spelled((FOLDED | ALIKE)[name])), normal(8, 64, 64)
    predict, given = fl.inference(model), jnp.asarray(x)
    assert_close(predict(given), in_float64(model, x))
    assert np.array_equal(given, x)
    if name in FOLDED:
        assert predict.lower(x).as_text().count("kernel = ") == 1
        assert not arithmetic_in(predict, x)


def test_a_constant_that_is_rounded_after_its_broadcast_stays_rounded():
    layer, scale, x = nn.Dense(8, 16), jnp.asarray(normal(16)), normal(12, 8)

    def scaled(x):
        rounded = jnp.broadcast_to(scale, (12, 16)).astype(jnp.float8_e4m3fn)
        return layer(x) * rounded.astype(jnp.float32)

    assert_close(fl.inference(scaled)(x), scaled(x))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv((3, 3), 16, 16, groups=16, padding=1), (2, 6, 6, 16)),
        (lambda: nn.Conv((3, 3), 16, 16, padding=1, flip=True), (1, 8, 8, 16)),
        (lambda: nn.Conv((3, 3), 16, 16, padding=1, flip=True), (9, 8, 8, 16)),
        (lambda: nn.Conv((3,), 5, 16, stride=2, dilation=2), (2, 20, 5)),
        (lambda: nn.ConvTranspose((2, 2), 4, 16, stride=2), (2, 3, 3, 4)),
        (lambda: nn.Dense(5, 16), (1, 5)),
        (lambda: nn.Dense(5, 16), (0, 5)),
    ],
)
def test_other_layers_before_a_norm(make, shape):
    model, x = randomised(nn.Chain(make(), nn.BatchNorm(16, ops.swish))), normal(*shape)
    assert_close(fl.inference(model)(x), in_float64(model, x))


def test_lora_is_merged_except_in_half_precision():
    model, x = nn.lora(nn.Dense(16, 24, ops.relu), rank=6, alpha=3), normal(12, 16)
    model.lora.b.set_value(normal(6, 24))
    for precision, kernels, tolerance in [(None, 1, 2e-5), ("bf16", 3, 2e-2)]:
        predict = fl.inference(model, precision=precision)
        assert_close(predict(x), in_float64(model, x), tolerance)
        assert predict.lower(x).as_text().count("kernel = ") == kernels

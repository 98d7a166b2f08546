"""Mixed precision gives kernels the float32 weights, and gets float32 gradients from them."""

import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from fluxlet.ops.dense import dense
from fluxlet.ops.indexing import take_rows
from tests.ops.rewrites.programs import with_gradients
from tests.oracle import assert_close, kernels_in, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, W, B = normal(70, 96), normal(96, 40) / 10, normal(40)
IDS = np.arange(700).reshape(70, 10) % 3


def in_half(f, dtype, x=X):
    return lambda w, b: f(jnp.asarray(x, dtype), w.astype(dtype), b.astype(dtype))


def value_and_gradients(f):
    return fl.jit(with_gradients(f))


USES = {
    "dense": lambda x, w, b: dense(x, w, b, ops.gelu),
    "few rows": lambda x, w, b: dense(x[:3], w, b),
    "a user's product": lambda x, w, b: x @ w + b,
    "a tied head": lambda x, w, b: (x[:, :40] * b) @ w.T,
    "rows": lambda x, w, b: take_rows(w, IDS) + b,
    "a user's lookup": lambda x, w, b: w[IDS] + b,
}
IMAGES, FILTER = normal(3, 14, 14, 24), normal(3, 3, 24, 40) / 15
CONVOLUTIONS = {
    "Winograd": lambda x, w, b: ops.conv_bias_act(x, w, b, padding=1),
    "strided": lambda x, w, b: ops.conv(x, w, stride=2) + b,
    "in groups": lambda x, w, b: ops.conv(jnp.tile(x, 2), w, groups=2, dilation=2) + b,
    "on XLA": lambda x, w, b: ops.conv(x, w, algorithm="xla") + b,
    "mapped": lambda x, w, b: fl.vmap(lambda x: ops.conv(x[None], w))(x) + b,
}


@pytest.mark.parametrize("use", USES | CONVOLUTIONS)
def test_a_weight_is_never_cast_whole_and_neither_is_its_gradient(use):
    f, x, w = (USES[use], X, W) if use in USES else (CONVOLUTIONS[use], IMAGES, FILTER)
    run = value_and_gradients(in_half(f, jnp.bfloat16, x))
    assert f"{w.shape[-2]}x40xbf16" not in run.lower(w, B).as_text()
    exact = value_and_gradients(in_half(f, jnp.float64, x))(*fl.f64((w, B)))
    results = run(w, B)
    assert [result.dtype for result in results] == [jnp.bfloat16, jnp.float32, jnp.float32]
    for ours, theirs in zip(results, exact, strict=True):
        assert_close(ours, theirs, 1e-2)
    assert (results[1] != results[1].astype(jnp.bfloat16)).any()


def test_an_uncast_filters_kernel_still_takes_in_a_bias_and_a_relu():
    f = in_half(lambda x, w, b: ops.relu(ops.conv(x, w, stride=2) + b), jnp.bfloat16, IMAGES)
    kernels = kernels_in(value_and_gradients(f).lower(FILTER, B))
    assert kernels == {"direct_conv_y", "direct_conv_dw", "relu_bias_gradient"}


@pytest.mark.parametrize("convolves", [False, True])
def test_second_derivatives_in_float16(convolves):
    def convolution(x, w, b):
        return ops.tanh(CONVOLUTIONS["strided"](x, w, b))

    def curvature(dtype):
        f = in_half(convolution, dtype, IMAGES) if convolves else in_half(USES["dense"], dtype)

        def steepness(weights):
            return (fl.gradient(lambda w: f(w, weights[1]).mean(), weights[0]) ** 2).sum()

        return fl.jit(lambda *weights: fl.gradient(lambda w: 1000 * steepness(w), weights))

    weights = (FILTER if convolves else W, B)
    exact = curvature(jnp.float64)(*fl.f64(weights))
    for ours, theirs in zip(curvature(jnp.float16)(*weights), exact, strict=True):
        assert_close(ours, theirs, 1e-2)


def test_a_rounded_weight_stays_rounded_beside_a_float32_input():
    def f(x, w):
        return dense(x, w.astype(jnp.bfloat16))

    assert_close(fl.jit(f)(X, W), np.float64(X) @ np.float64(jnp.asarray(W, jnp.bfloat16)))


def test_a_row_out_of_range_is_still_nan():
    rows = fl.jit(lambda w, ids: take_rows(w.astype(jnp.bfloat16), ids))(W, jnp.array([-1, 2, 96]))
    assert np.isnan(np.float32(rows)).all(1).tolist() == [True, False, True]


def test_each_step_reads_the_weights_as_they_are_now():
    model = nn.Dense(96, 40, bias=False)
    trainer = fl.Trainer(model, lambda m, x, y: losses.mse(m(x), y), optim.Adam(), precision="bf16")
    assert trainer.step(X, X @ W) > 1
    model.weight.set_value(W)
    assert trainer.step(X, X @ W) < 1e-4


def test_the_kernel_takes_the_float32_weight():
    run = value_and_gradients(in_half(USES["dense"], jnp.float16))
    assert kernels_in(run.lower(W, B)) == {"dense_mixed", "dense_grad_weight"}

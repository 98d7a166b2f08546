import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from fluxlet.ops.dense import dense
from tests.oracle import assert_close, assert_matches_float64, normal, value_and_gradients

ACTIVATIONS = {
    None: lambda x: x,
    ops.relu: jax.nn.relu,
    ops.gelu: lambda x: jax.nn.gelu(x, approximate=False),
    ops.gelu_tanh: jax.nn.gelu,
    ops.swish: jax.nn.silu,
    ops.elu: jax.nn.elu,
}


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_match_float64(seed):
    rng = np.random.default_rng(seed)
    activation, oracle = list(ACTIVATIONS.items())[seed % len(ACTIVATIONS)]
    batch = [(), (3,), (2, 19), (1, 5, 230)][seed % 4]
    inputs, outputs = rng.integers(1, 300, 2)
    arrays = normal(*batch, inputs), normal(inputs, outputs) / 8, normal(outputs, seed=2)
    assert_matches_float64(
        lambda x, w, b=None: dense(x, w, b, activation),
        lambda x, w, b=0: oracle(x @ w + b),
        *arrays[: 2 + (seed % 5 > 0)],
    )


@pytest.mark.parametrize("activation", [ops.relu, ops.gelu, ops.gelu_tanh, ops.swish])
@pytest.mark.parametrize("rows", [1, 9])
def test_fused_activations_hold_across_their_range(activation, rows):
    points = np.r_[np.linspace(-12, 12, 481), -1e10, -200, 1e-20, 200, 1e10, np.nan]
    b, zeros = points.astype(np.float32), np.zeros((1, len(points)), np.float32)
    ours = value_and_gradients(lambda b: dense(np.ones((rows, 1)), zeros, b, activation)[0], b)
    with jax.enable_x64():
        expected = value_and_gradients(ACTIVATIONS[activation], b.astype(np.float64))
    np.testing.assert_allclose(ours[0], expected[0], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(ours[1][:-1], expected[1][:-1], rtol=1e-5, atol=4e-6)


@pytest.mark.parametrize("rows", [1, 20])
def test_a_transposed_view_is_not_copied(rows):
    x, w, b = normal(rows, 33), fl.Param(normal(70, 33)), fl.Param(normal(70))
    forward = fl.jit(lambda x: dense(x, w.T, b))
    y = x @ np.asarray(w.value).T + np.asarray(b.value)
    assert_close(forward(x), y)
    assert "f32[33,70]" not in forward.lower(x).compile().as_text()
    grads = fl.gradient(lambda: (forward(x) ** 2).sum() / 2, fl.params(w, b))
    assert_close(grads[w], y.T @ x)
    assert_close(grads[b], y.sum(0))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("tied", [False, True])
def test_a_half_precision_bias_gets_its_whole_gradient_from_jax_alone(dtype, tied):
    weight = fl.Param(jnp.ones((4, 4), dtype))
    layer = nn.Dense(4, 4, init=weight.T if tied else weight, bias=jnp.zeros(4, dtype))
    params, state, apply = fl.functional(layer)
    gradient = jax.grad(lambda params, x: apply(params, state, x)[0].astype(jnp.float32).sum())
    assert jax.jit(gradient)(params, np.ones((20, 20, 20, 4)))["bias"].tolist() == [8000] * 4


@pytest.mark.parametrize(("wrt", "kernels"), [(0, ["dense"]), (1, ["dense_grad_weight"])])
def test_only_the_wanted_gradient_is_computed(wrt, kernels):
    gradient = jax.jit(jax.grad(lambda x, w: dense(x, w).sum(), wrt))
    program = gradient.lower(normal(20, 5), normal(5, 7)).compile().as_text()
    assert re.findall(r'kernel = "(\w+)"', program) == kernels


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_empty_arrays(rows, inputs, outputs):
    arrays = normal(rows, inputs), normal(inputs, outputs), normal(outputs)
    assert_matches_float64(dense, lambda x, w, b: x @ w + b, *arrays)


@pytest.mark.parametrize("dtype", [np.int32, np.complex64])
def test_other_number_types_keep_their_arithmetic(dtype):
    x = np.array([[2**24 + 1, 0]] if dtype is np.int32 else [[1j, 2]], dtype)
    y = dense(x, np.eye(2, dtype=dtype))
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, x)


def test_mixed_types_are_promoted():
    assert dense(jnp.ones((2, 3), jnp.bfloat16), jnp.ones((3, 2))).dtype == np.float32


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3), (4, 5)], r"\(\.\.\., 4\).*got \(2, 3\); features go last"),
        ([(2, 3), (3,)], r"weight of shape \(in, out\)"),
        ([(2, 3), (3, 5), (1,)], r"bias of shape \(5,\)"),
    ],
)
def test_wrong_shapes_are_named(shapes, message):
    with pytest.raises(ValueError, match=message):
        dense(*map(np.zeros, shapes))


@pytest.mark.parametrize("spoilt", [None, "x", "w"])
@pytest.mark.parametrize("shortest", [0, 5, 30])
def test_the_gradients_of_a_padded_batch_are_those_of_the_whole_product(shortest, spoilt):
    real = np.arange(32) < np.linspace(shortest, 31 * bool(shortest), 6)[:, None]
    x, w, dy = normal(6, 32, 70), normal(70, 66), normal(6, 32, 66) * real[..., None]
    dy[0, 20, -1] = bool(shortest)  # A row that is zero all but at its end.
    if spoilt:
        {"x": x[0], "w": w}[spoilt][-1, 3] = np.inf
    dx, dw, db = jax.jit(lambda *args: jax.vjp(dense, *args)[1](dy))(x, w, normal(66))
    x, dy = x.reshape(-1, 70).astype(np.float64), dy.reshape(-1, 66).astype(np.float64)
    with np.errstate(invalid="ignore"):
        assert_close(dx.reshape(-1, 70), dy @ w.T)
        assert_close(dw, x.T @ dy)
    assert_close(db, dy.sum(0))

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from tests.oracle import assert_close, assert_matches_float64, normal


def layer_norm(x, weight=1, bias=0):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * weight + bias


def rms_norm(x, weight=1):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight


@pytest.mark.parametrize(
    ("shape", "count"), [((7,), 3), ((5, 3), 1), ((2, 3, 48), 2), ((700, 131), 3), ((0, 4), 3)]
)
def test_matches_float64(shape, count):
    arrays = normal(*shape) + 3, normal(shape[-1], seed=2), normal(shape[-1], seed=3)
    assert_matches_float64(ops.layer_norm, layer_norm, *arrays[:count])
    assert_matches_float64(ops.rms_norm, rms_norm, *arrays[: min(count, 2)])


def test_a_large_offset_does_not_spoil_the_variance():
    y = ops.layer_norm(1000 + 0.1 * normal(4, 1000), eps=0)
    np.testing.assert_allclose(np.std(y, -1), 1, atol=1e-4)


def test_a_constant_row_gives_the_bias():
    bias = normal(19)
    np.testing.assert_array_equal(ops.layer_norm(np.full((1, 19), 1e6 / 3), None, bias)[0], bias)


def test_half_precision_does_not_overflow():
    x = (300 * normal(3, 40)).astype(np.float16)
    y = ops.rms_norm(x, np.ones(40, np.float32))
    assert y.dtype == np.float16
    assert_close(y, rms_norm(x.astype(np.float32)), 1e-3)


def test_nan_fills_its_own_row():
    x = normal(19, 19) + np.where(np.eye(19) * (np.arange(19) % 2), np.nan, 0)
    expected = np.broadcast_to(np.arange(19)[:, None] % 2, x.shape)
    np.testing.assert_array_equal(np.isnan(ops.layer_norm(x)), expected)


def test_eps_may_be_traced():
    x = normal(2, 5)
    assert_close(jax.jit(lambda eps: ops.layer_norm(x, eps=eps))(1e-5), layer_norm(x))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"weight of shape \(3,\).*features go last"):
        ops.layer_norm(np.zeros((2, 3)), np.zeros(2))
    with pytest.raises(TypeError, match="floating-point input"):
        ops.rms_norm(np.zeros((2, 3), np.int32))


def test_a_very_long_row_that_starts_with_an_outlier_keeps_its_digits():
    x = 3 + normal(1, 2**20)
    x[0, 0] = 1000
    y, pull_back = jax.vjp(ops.layer_norm, x)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(y, (exact - exact.mean()) / exact.std(), rtol=2e-5, atol=1e-3)
    # Moving all entries alike changes nothing.
    assert np.median(np.abs(pull_back(np.full_like(x, 0.1))[0])) < 1e-5

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import ops

SHAPE = (512, 512)
ONES = np.ones(SHAPE, np.float32)
# Five standard deviations of a mean of that many independent numbers of variance 1.
NOISE = 5 / 512


@jax.jit
def dropped(p, seed):
    return ops.dropout(ONES, p, key=jax.random.key(seed))


@pytest.mark.parametrize("p", [0.0, 0.01, 0.3, 0.9])
def test_drops_a_share_and_keeps_the_mean(p):
    y = np.asarray(dropped(p, 0))
    assert (y == 0).mean() == pytest.approx(p, abs=NOISE * np.sqrt(p * (1 - p)))
    np.testing.assert_allclose(y[y != 0], 1 / (1 - p), rtol=1e-6)


def test_masks_are_uncorrelated_across_positions_and_neighbouring_keys():
    masks = [np.asarray(dropped(0.5, seed)).ravel() - 1 for seed in range(8)]
    for lag in (1, 2, 3, *(2**power for power in range(2, 17))):
        assert abs(np.mean(masks[0] * np.roll(masks[0], lag))) < NOISE
    for other in masks[1:]:
        assert np.abs(np.fft.irfft(np.fft.rfft(masks[0]) * np.fft.rfft(other).conj())).max() < (
            1.3 * NOISE * ONES.size
        )


def test_the_seed_repeats_masks_and_each_call_draws_a_new_one():
    fl.seed(1)
    first, second = ops.dropout(ONES), ops.dropout(ONES)
    fl.seed(1)
    np.testing.assert_array_equal(ops.dropout(ONES), first)
    assert (first != second).any()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_derivatives_use_the_forward_mask(dtype):
    def f(x):
        return ops.dropout(x, 0.5, key=jax.random.key(0))

    def run(x):
        hessian = jax.hessian(lambda x: (x * f(x)).sum() / 2)(x)
        return f(x), jax.jvp(f, (x,), (x,))[1], jax.grad(lambda x: f(x).sum())(x), hessian.sum(0)

    y, *derivatives = jax.jit(jax.vmap(run))(jnp.ones((2, 16), dtype))
    assert y.dtype == dtype
    assert set(np.float32(y).ravel()) == {0, 2}
    for derivative in derivatives:
        np.testing.assert_array_equal(derivative, y)


def test_shared_axes_drop_whole_channels():
    y = np.asarray(ops.dropout(np.ones((8, 3, 3, 8)), shared_axes=(1, -2)))
    np.testing.assert_array_equal(y.min((1, 2)), y.max((1, 2)))
    assert set(y.ravel()) == {0, 2}


def test_limits():
    np.testing.assert_array_equal(dropped(1.0, 0), 0)
    np.testing.assert_array_equal(ops.dropout(ONES, training=False), ONES)
    assert np.isnan(ops.dropout(ONES * np.nan)).all()
    for p in (-0.1, 1.5, np.nan):
        with pytest.raises(ValueError, match="probability"):
            ops.dropout(ONES, p)

import jax
import numpy as np
import pytest

from fluxlet import nn

MAX_POOLS = [nn.MaxPool((3, 3)), nn.AdaptiveMaxPool((1, 1)), nn.GlobalMaxPool()]


@pytest.mark.parametrize("layer", MAX_POOLS, ids=lambda layer: type(layer).__name__)
def test_nan_wins_a_window_and_the_first_maximum_gets_the_gradient(layer):
    run = jax.jit(lambda x: (layer(x).ravel(), jax.grad(lambda x: layer(x).sum())(x)))
    x = np.zeros((1, 3, 3, 19), np.float32)
    x[0, 1, 2] = x[0, 2, 0] = 1
    expected = np.zeros_like(x)
    expected[0, 1, 2] = 1
    np.testing.assert_array_equal(run(x)[1], expected)
    x[0, np.arange(19) % 3, np.arange(19) // 3 % 3, np.arange(19)] = np.nan
    assert np.isnan(run(x)[0]).all()


@pytest.mark.parametrize("kind", [nn.AdaptiveMaxPool, nn.AdaptiveMeanPool])
def test_nan_stays_in_its_adaptive_window(kind):
    # The windows are 0-1, 1-3 and 3-4.
    x = np.float32([1, 1, np.nan, 1, 1]).reshape(1, 5, 1)
    np.testing.assert_array_equal(np.ravel(jax.jit(lambda x: kind((3,))(x))(x)), [1, np.nan, 1])


def test_a_mean_of_many_half_precision_pixels_does_not_overflow():
    assert nn.GlobalMeanPool()(np.full((1, 300, 300, 1), 100, np.float16)).item() == 100

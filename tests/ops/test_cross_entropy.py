import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet.ops.cross_entropy import label_cross_entropy
from tests.oracle import assert_close, assert_matches_float64, normal


@jax.jit
def loss_and_gradient(logits, labels):
    losses, pull_back = jax.vjp(lambda x: label_cross_entropy(x, labels), logits)
    return losses, *pull_back(jnp.ones_like(losses))


@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 9, 33), (3, 50257), (0, 4)])
def test_matches_float64(shape):
    labels = jnp.asarray(np.random.default_rng(0).integers(shape[-1], size=shape[:-1]))
    assert_matches_float64(
        lambda x: label_cross_entropy(x, labels),
        lambda x: -jnp.take_along_axis(jax.nn.log_softmax(x), labels[..., None], -1)[..., 0],
        5 * normal(*shape) + 100,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["native", "plain"])
def test_extreme_logits_and_stray_labels(dtype):
    inf, nan, half = np.inf, np.nan, np.log(2)
    rows = [
        ([1, -inf, 1], 0, half, [-0.5, 0, 0.5]),
        ([1, -inf, 1], 1, inf, [0.5, -1, 0.5]),
        ([inf, 3, inf], 2, half, [0.5, 0, -0.5]),
        ([1e30, 1e30, 0], 0, half, [-0.5, 0.5, 0]),
        ([-inf] * 3, 0, nan, [nan] * 3),
        ([0, 0, nan], 0, nan, [nan] * 3),
        ([0, 0, 0], -1, nan, [nan] * 3),
        ([0, 0, 0], 3, nan, [nan] * 3),
    ]
    logits, labels, losses, gradient = zip(*rows, strict=True)
    results = loss_and_gradient(jnp.array(logits, dtype), jnp.array(labels))
    assert_close(results[0], losses)
    assert_close(results[1], gradient)


def test_a_wide_label_is_not_wrapped_into_range():
    labels = jnp.asarray(np.array([2**32 + 1, -(2**32)]), np.int64)
    assert np.isnan(label_cross_entropy(jnp.zeros((2, 3)), labels)).all()

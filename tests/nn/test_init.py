import numpy as np
import pytest
from scipy import stats

import fluxlet as fl
from fluxlet import nn
from fluxlet.nn import init
from tests.oracle import assert_close, normal

FILTER, FAN_IN, FAN_OUT = (3, 5, 20, 60), 300, 900


def uniform(limit):
    return stats.uniform(-limit, 2 * limit)


@pytest.mark.parametrize(
    ("initialiser", "distribution"),
    [
        (init.glorot_uniform, uniform((6 / (FAN_IN + FAN_OUT)) ** 0.5)),
        (init.glorot_normal(gain=3), stats.norm(0, 3 * (2 / (FAN_IN + FAN_OUT)) ** 0.5)),
        (init.kaiming_uniform, uniform((6 / FAN_IN) ** 0.5)),
        (init.kaiming_normal, stats.norm(0, (2 / FAN_IN) ** 0.5)),
        (init.lecun_normal, stats.norm(0, FAN_IN**-0.5)),
        (init.normal(mean=1, std=2), stats.norm(1, 2)),
        (init.truncated_normal, stats.truncnorm(-2, 2)),
        (init.truncated_normal(mean=1, std=0.5, low=5, high=6), stats.truncnorm(8, 10, 1, 0.5)),
    ],
)
def test_draws_from_the_published_distribution(initialiser, distribution):
    values = initialiser(FILTER)
    assert (values.shape, values.dtype) == (FILTER, np.float32)
    assert stats.kstest(np.float64(values).ravel(), distribution.cdf).pvalue > 1e-3


def test_the_seed_repeats_weights_and_each_layer_gets_its_own():
    fl.seed(3)
    first, second = (np.asarray(nn.Dense(4, 4).weight.value) for _ in range(2))
    fl.seed(3)
    np.testing.assert_array_equal(nn.Dense(4, 4).weight.value, first)
    assert (first != second).all()


@pytest.mark.parametrize("shape", [(7, 4), (4, 7), (3, 2, 4)])
def test_orthogonal(shape):
    matrix = np.asarray(init.orthogonal(shape, gain=2)).reshape(-1, shape[-1])
    assert_close(np.linalg.svd(matrix, compute_uv=False), np.full(4, 2))


def test_orthogonal_favours_no_sign():
    assert 70 < sum(np.asarray(init.orthogonal((2, 2)))[0, 0] > 0 for _ in range(200)) < 130


def test_sparse_zeroes_a_share_of_each_inputs_weights():
    zero = np.asarray(init.sparse((50, 10), sparsity=0.25)) == 0
    assert (zero.sum(1) == 3).all()
    assert not zero.all(0).any()


def test_identity_passes_the_input_through():
    x = normal(1, 5, 5, 3)
    model = nn.Chain(
        nn.Conv((3, 4), 3, 3, padding="same", init=init.identity),
        nn.Dense(3, 3, init=init.identity),
    )
    assert_close(fl.jit(model)(x), x)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"orthogonal needs a shape.*got \(3,\)"):
        init.orthogonal(3)
    with pytest.raises(ValueError, match="sparsity"):
        init.sparse((3, 3), sparsity=2)
    with pytest.raises(ValueError, match="low < high"):
        init.truncated_normal(3, low=3)


@pytest.mark.parametrize("mistake", [0.02, np.ones((2, 2))], ids=["option", "weight"])
def test_only_a_shape_is_taken_for_one(mistake):
    with pytest.raises(TypeError, match="normal expects a shape, then options by keyword"):
        nn.init.normal(mistake)

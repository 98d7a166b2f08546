import jax
import numpy as np
import pytest

from fluxlet.ops.kernels.adam import AdamCoefficients, adam_update
from fluxlet.ops.kernels.norms import norms
from tests.oracle import assert_close, normal

SHAPES = [(), (17,), (3, 5, 7), (400, 401)]
# Lowered for another platform's sake, or on split arrays, the kernels give way to plain XLA.
WAYS = {"native": jax.jit, "portable": lambda f: jax.export.export(jax.jit(f))}


def run(way, f, *args):
    compiled = WAYS[way](f)
    return compiled(*args) if way == "native" else compiled(*args).call(*args)


@pytest.mark.parametrize("way", WAYS)
def test_norms_match_float64_even_where_squares_overflow(way):
    arrays = [normal(*shape) * np.float32(scale) for shape in SHAPES for scale in (1, 1e30)]
    spoiled = [np.float32([1, bad, 1]) for bad in (np.inf, np.nan)]
    found = run(way, lambda a: norms(a, replicated=True), arrays + spoiled)
    expected = [np.sqrt(np.square(a, dtype=np.float64).sum()) for a in arrays + spoiled]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_adam_matches_float64_and_leaves_an_array_that_is_not_live(way):
    c = AdamCoefficients(1, 0.5, 0.75, 0.875, 0.25, 3, 0.125, 0.0625)
    table = np.float32([c, c._replace(live=0), c, c])
    gradients = [normal(*shape) for shape in SHAPES]
    gradients[1][3] = np.nan
    old = [[np.abs(normal(*shape, seed=k)) for k in (1, 2, 3)] for shape in SHAPES]
    new = run(way, lambda *a: adam_update(*a, replicated=True), table, gradients, old)
    np.testing.assert_array_equal(new[1], old[1])
    for i in (0, 2, 3):
        g, (x, m, v) = 0.5 * np.float64(gradients[i]), np.float64(old[i])
        m, v = 0.75 * m + 0.25 * g, 0.875 * v + 0.125 * g**2
        assert_close(new[i], [x - 0.25 * m / (np.sqrt(3 * v) + 0.125) - x / 16, m, v], 1e-6)

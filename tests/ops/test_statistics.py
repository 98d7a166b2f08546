import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet.ops.kernels.statistics import are_statistics, blended, chosen, scaled_where_finite
from tests.ops.ways import WAYS, run
from tests.oracle import assert_close, normal

OLD, NEW = ([normal(*shape, seed=seed) for shape in ((5,), (3, 23))] for seed in (1, 2))
OLD[0][:3], NEW[0][2:4] = (np.inf, np.nan, -np.inf), (np.nan, np.inf)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("where", [True, False])
def test_each_formula_matches_numpy(way, where):
    def formulas(where, old, new):
        return (
            blended(old, new, 0.75, (0.25, 0.5)),
            chosen(where, new, old, replicated=True),
            scaled_where_finite(old, new, 0.125, replicated=True),
        )

    results = zip(*run(way, formulas, np.bool_(where), OLD, NEW), strict=True)
    for (blend, choice, scaled), old, new, share in zip(
        results, OLD, NEW, (0.25, 0.5), strict=True
    ):
        assert_close(blend, 0.75 * old + share * new)
        np.testing.assert_array_equal(choice, new if where else old)
        np.testing.assert_array_equal(scaled, np.where(np.isfinite(old), new / 8, 0))


def test_other_arrays_are_left_to_xla():
    x = jnp.ones(3, jnp.float32)
    assert are_statistics(x, x)
    for other in (None, x[:2], x.astype(jnp.bfloat16), jax.lax.broadcast(1.0, (3,))):
        assert not are_statistics(x, other)
        assert not are_statistics(other, x)

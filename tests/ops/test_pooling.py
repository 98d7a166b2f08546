import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from tests.oracle import assert_close, kernels_in, normal, reference_cases, value_and_gradients


def both_passes(name, x, dy, **options):
    return getattr(ops, name)(x, **options), getattr(ops, f"{name}_grad")(dy, x, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_reference_values(dtype, tolerance):
    cases = reference_cases("kernels.json", "max_pool", "mean_pool")

    def run(case, x, dy):
        names = ("window", "stride", "padding", "count_include_pad")
        return both_passes(case["op"], x, dy, **{n: case[n] for n in names if n in case})

    arrays = [[jnp.asarray(case[name], dtype) for name in ("x", "dy")] for case in cases]
    results = jax.jit(lambda arrays: [run(c, *a) for c, a in zip(cases, arrays, strict=True)])(
        arrays
    )
    for case, (y, dx) in zip(cases, results, strict=True):
        assert y.dtype == dx.dtype == dtype
        assert_close(y, case["y"], tolerance)
        assert_close(dx, case["dx"], tolerance)


@functools.cache
def random_problems():
    """Pooling functions, inputs full of ties, and the results in float64."""
    rng, pools, inputs = np.random.default_rng(0), [], []
    for index in range(9):
        window = rng.integers(1, 5, index // 3 + 1).tolist()
        options = {
            "window": window,
            "stride": rng.integers(1, 4, len(window)).tolist() if index % 2 else None,
            "padding": [rng.integers(size, size=2).tolist() for size in window],
        }
        counting = {"count_include_pad": index % 3 == 1} if index % 3 else {}
        pools.append(
            functools.partial(ops.mean_pool if counting else ops.max_pool, **options, **counting)
        )
        sizes = [size + rng.integers(6) for size in window]
        inputs.append(np.round(normal(2, *sizes, rng.integers(1, 40))))

    def run(inputs):
        return [value_and_gradients(pool, x) for pool, x in zip(pools, inputs, strict=True)]

    return run, inputs, jax.jit(run)([jnp.asarray(x, np.float64) for x in inputs])


def test_random_shapes_on_each_instruction_set(instruction_set):
    run, inputs, expected = random_problems()
    lowered = jax.jit(lambda inputs: run(inputs)).lower(inputs)
    assert kernels_in(lowered) == {
        "max_pool",
        "max_pool_gradient",
        "mean_pool",
        "mean_pool_gradient",
    }
    jax.tree.map(assert_close, lowered.compile()(inputs), expected)


def check_nan_and_ties(dtype):
    # Example i has its NaN in channel i % 19 of pixel i // 19; all other values tie.
    nans = np.eye(4 * 19, dtype=bool).reshape(-1, 2, 2, 19)
    x = jnp.asarray(np.where(nans, np.nan, -np.inf), dtype)
    run = jax.jit(functools.partial(both_passes, "max_pool", window=(3, 3), padding=[(1, 0)] * 2))
    y, dx = run(x, np.ones((len(x), 1, 1, 19)))
    has_nan = nans.any((1, 2), keepdims=True)
    np.testing.assert_array_equal(y, np.where(has_nan, np.nan, -np.inf))
    first = np.array([[1, 0], [0, 0]]).reshape(1, 2, 2, 1)
    np.testing.assert_array_equal(dx, np.where(has_nan, nans, first))


def test_nan_wins_in_every_lane_and_the_first_of_equals_gets_the_gradient(instruction_set):
    check_nan_and_ties(np.float32)


def test_nan_and_ties_without_the_kernels():
    check_nan_and_ties(np.float64)


@pytest.mark.parametrize("pool", [ops.max_pool, ops.mean_pool])
def test_an_empty_batch(pool):
    y, dx = value_and_gradients(functools.partial(pool, window=2), normal(0, 4, 4, 3))
    assert (y.shape, dx.shape) == ((0, 2, 2, 3), (0, 4, 4, 3))


@pytest.mark.parametrize(
    ("window", "options", "message"),
    [
        ((2,), {}, "one size for each"),
        ((5, 5), {}, "does not fit"),
        ((2, 2), {"padding": 2}, "nothing but padding"),
        ((0, 2), {}, "at least 1"),
    ],
)
def test_mistakes_are_named(window, options, message):
    with pytest.raises(ValueError, match=message):
        ops.max_pool(np.ones((1, 4, 4, 3)), window, **options)


def test_the_mean_of_a_large_window_keeps_its_digits():
    mean = ops.mean_pool(np.full((1, 512, 512, 1), 0.1, np.float32), (512, 512))
    assert mean.item() == pytest.approx(0.1, rel=2e-5)

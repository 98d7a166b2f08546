import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from tests.oracle import assert_close, normal, reference_cases


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"), [(jnp.float64, 1e-10, 1e-12), (jnp.float32, 2e-5, 5e-6)]
)
def test_reference_values(op, dtype, rtol, atol):
    cases = reference_cases("kernels.json", op)

    def run(case, x, dy):
        y, pull_back = jax.vjp(lambda x: getattr(ops, op)(x, case["axis"]), x)
        return y, *pull_back(dy), getattr(ops, f"{op}_grad")(dy, x, case["axis"])

    inputs = ([jnp.asarray(case[name], dtype) for case in cases] for name in ("x", "dy"))
    results = jax.jit(lambda xs, dys: list(map(run, cases, xs, dys)))(*inputs)
    for case, result in zip(cases, results, strict=True):
        # What the inputs lose in float32, where they are near 10,000, is no fault of the op.
        finite = case["x"][np.isfinite(case["x"])]
        rounding = 2 * np.abs(finite.astype(dtype) - finite).max(initial=0)
        for actual, name in zip(result, ("y", "dx", "dx"), strict=True):
            assert actual.dtype == dtype
            np.testing.assert_allclose(
                actual, case[name], rtol, atol + rounding, err_msg=case["name"]
            )


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("fast", [False, True])
def test_batched_jacobians_and_hessians_match_jax(name, fast):
    def derivatives(f):
        return jax.jit(jax.vmap(lambda x: (f(x), jax.jacfwd(f)(x), jax.hessian(f)(x))))(
            normal(2, 4)
        )

    ours = derivatives(lambda x: getattr(ops, name)(x, fast=fast))
    for actual, expected in zip(ours, derivatives(getattr(jax.nn, name)), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_sums_in_float32(dtype):
    # The sum of these weights is past float16's largest number.
    y = jax.jit(ops.log_softmax)(np.zeros(70_000, dtype))
    assert y.dtype == dtype
    assert_close(y, np.full(70_000, -np.log(70_000)), 4e-3)


def test_nan_spreads_over_its_row_alone():
    y = ops.softmax(np.array([[0, np.nan, np.inf], [0, 0, -np.inf]]))
    np.testing.assert_array_equal(y, [[np.nan] * 3, [0.5, 0.5, 0]])


def test_gradient_refuses_to_broadcast():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(2, 1\)"):
        ops.softmax_grad(np.ones((2, 1)), np.ones((2, 3)))

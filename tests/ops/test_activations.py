from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import ops
from tests.oracle import normal, reference_cases

NAMES = [name for name in ops.__all__ if getattr(ops, name).__module__.endswith("activations")]
ELEMENTWISE = {name: getattr(ops, name) for name in NAMES if name != "glu"}
ELEMENTWISE["clipped_relu"] = partial(ops.clipped_relu, ceiling=2.0)


def value_and_slope(f, x):
    return jax.jvp(f, (x,), (jnp.ones_like(x),))


@jax.jit
def every_value_and_slope(x):
    return {name: value_and_slope(f, x) for name, f in ELEMENTWISE.items()}


@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"), [(jnp.float64, 1e-10, 1e-12), (jnp.float32, 2e-5, 5e-6)]
)
def test_reference_values(dtype, rtol, atol):
    cases = reference_cases("kernels.json", "activation")
    functions = [partial(getattr(ops, case["fn"]), **case["args"]) for case in cases]
    run = jax.jit(lambda xs: list(map(value_and_slope, functions, xs)))
    results = run([jnp.asarray(case["x"], dtype) for case in cases])
    for case, (y, slope) in zip(cases, results, strict=True):
        assert y.dtype == dtype
        np.testing.assert_allclose(y, case["y"], rtol, atol, err_msg=case["name"])
        if "dydx" in case:
            np.testing.assert_allclose(slope, case["dydx"], rtol, atol, err_msg=case["name"])


def test_those_without_reference_values_match_pytorch():
    torch = pytest.importorskip("torch")
    F = torch.nn.functional
    theirs = {
        "tanh": F.tanh,
        "mish": F.mish,
        "softshrink": F.softshrink,
        "tanhshrink": F.tanhshrink,
        "hard_tanh": F.hardtanh,
        "clipped_relu": partial(F.hardtanh, min_val=0.0, max_val=2.0),
        "gelu": F.gelu,
        "silu": F.silu,
        "identity": torch.clone,
    }
    x = torch.linspace(-9, 9, 37, requires_grad=True)
    ours = every_value_and_slope(x.detach().numpy())
    for name, f in theirs.items():
        expected = f(x).detach(), torch.autograd.grad(f(x).sum(), x)[0]
        np.testing.assert_allclose(ours[name], np.stack(expected), atol=1e-5, err_msg=name)
    pairs = normal(3, 4)
    np.testing.assert_allclose(ops.glu(pairs), F.glu(torch.tensor(pairs)), atol=1e-6)


def test_nan_propagates_in_every_lane():
    for name, (y, _) in every_value_and_slope(np.full(37, np.nan, np.float32)).items():
        assert np.isnan(y).all(), name
    assert np.isnan(ops.glu(np.array([[1.0, np.nan], [np.nan, -200.0]]))).all()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_float32_rounded(dtype):
    x = np.concatenate([np.linspace(-8, 8, 33), [-3e4, -300, 300, 3e4]]).astype(dtype)
    exact = every_value_and_slope(x.astype(np.float32))
    for name, result in every_value_and_slope(x).items():
        assert result[0].dtype == result[1].dtype == dtype
        tolerance = float(jnp.finfo(dtype).eps)
        np.testing.assert_allclose(np.float32(result), exact[name], tolerance, 1e-6, err_msg=name)


def test_batched_first_and_second_derivatives_match_finite_differences():
    x, step = np.array([-4.2, -1.3, -0.2, 0.3, 1.7, 6.4]), 1e-4
    points = jnp.asarray(np.stack([x - step, x, x + step]), jnp.float64)

    def derivatives(f):
        return f(points), jax.vmap(jax.grad(f))(points[1]), jax.vmap(jax.hessian(f))(points[1])

    results = jax.jit(lambda: {name: derivatives(f) for name, f in ELEMENTWISE.items()})()
    for name, (values, first, second) in results.items():
        below, at, above = np.asarray(values)
        np.testing.assert_allclose(first, (above - below) / (2 * step), atol=1e-7, err_msg=name)
        np.testing.assert_allclose(second, (above - 2 * at + below) / step**2, atol=1e-5)


def test_relu_keeps_only_its_output_for_the_backward_pass():
    program = jax.make_jaxpr(jax.grad(ops.relu))(1.0).jaxpr
    assert sum(any(v is program.invars[0] for v in step.invars) for step in program.eqns) == 1


def test_a_param_is_an_input_or_a_slope():
    slope = fl.Param(np.float32(0.25))
    grads = fl.gradient(lambda p: ops.leaky_relu(np.float32(-2), p) + ops.relu(p), slope)
    assert grads[slope] == -1


def test_glu_refuses_an_odd_axis():
    with pytest.raises(ValueError, match=r"even.*\(2, 3\)"):
        ops.glu(np.ones((2, 3)))

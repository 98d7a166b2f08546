import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from tests.oracle import assert_close, kernels_in, normal


def by_definition(x, groups):
    parts = np.split(np.float64(x), groups, -1)
    moments = {"axis": tuple(range(1, x.ndim)), "keepdims": True}
    standard = [(p - p.mean(**moments)) / np.sqrt(p.var(**moments) + 1e-5) for p in parts]
    return np.concatenate(standard, -1)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(jnp.float16, 1e-3), (jnp.bfloat16, 8e-3), (jnp.float32, 2e-6), (jnp.float64, 1e-12)],
)
def test_matches_the_definition(dtype, tolerance):
    # The squares of these numbers overflow in float16.
    x, weight, bias = (jnp.asarray(a, dtype) for a in (300 * normal(2, 3, 5, 6), *normal(2, 6)))
    y = jax.jit(ops.group_norm, static_argnums=1)(x, 3, weight, bias)
    assert y.dtype == dtype
    assert_close(y, by_definition(x, 3) * np.float64(weight) + np.float64(bias), tolerance)


def test_batched_hessian_matches_finite_differences_of_the_gradient():
    x, direction = normal(2, 1, 3, 4, dtype=np.float64)
    gradient = jax.grad(lambda x: (ops.group_norm(x, 2) ** 3).sum())
    points = jnp.asarray(np.stack([x - 1e-5 * direction, x, x + 1e-5 * direction]), jnp.float64)
    tangent = jnp.asarray(direction, jnp.float64)
    run = jax.jit(jax.vmap(lambda x: jax.jvp(gradient, (x,), (tangent,))))
    gradients, products = np.asarray(run(points))
    assert_close(products[1], (gradients[2] - gradients[0]) / 2e-5, 1e-7)


def test_a_large_offset_costs_no_digits():
    x = 1000 + normal(2, 40, 40, 6) / 10
    assert_close(jax.jit(ops.group_norm, static_argnums=1)(x, 2), by_definition(x, 2), 1e-3)


@pytest.mark.parametrize("name", ["relu", "silu", "gelu"])
def test_a_layer_and_its_activation_are_one_kernel_each_way_and_match_pytorch(name):
    torch = pytest.importorskip("torch")
    x, dy, (weight, bias) = normal(3, 5, 7, 20), normal(3, 5, 7, 20, seed=1), normal(2, 20)
    layer = nn.GroupNorm(4, 20, getattr(ops, name), init=weight, bias=bias)

    @fl.jit
    def run(x):
        grads = fl.gradient(lambda layer: (layer(x) * dy).sum(), layer)
        dx = fl.gradient(lambda x: (layer(x) * dy).sum(), x)
        return layer(x), dx, grads["weight"], grads["bias"]

    assert kernels_in(run.lower(x)) == {"group_norm", "group_norm_grad"}
    assert "exponential" not in run.lower(x).as_text()
    tensors = [torch.tensor(np.float64(a), requires_grad=True) for a in (x, weight, bias)]
    y = torch.nn.functional.group_norm(tensors[0].movedim(-1, 1), 4, *tensors[1:]).movedim(1, -1)
    y = getattr(torch.nn.functional, name)(y)
    y.backward(torch.tensor(np.float64(dy)))
    for ours, theirs in zip(run(x), [y.detach(), *(t.grad for t in tensors)], strict=True):
        assert_close(ours, theirs.numpy())


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"groups=4; got \(2, 6\)"):
        ops.group_norm(np.ones((2, 6)), 4)
    with pytest.raises(ValueError, match=r"weight of shape \(6,\).*got \(3,\)"):
        ops.group_norm(np.ones((2, 6)), 3, np.ones(3))

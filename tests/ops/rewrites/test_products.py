"""A user's own products reach the dense kernels, unless they ask for what those do not give."""

import jax
import jax.numpy as jnp
import pytest

import fluxlet as fl
from fluxlet import ops
from tests.ops.rewrites.programs import assert_same_without_the_pass, operations
from tests.oracle import assert_close, kernels_in, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X, W = normal(2, 64, 128), normal(128, 128) / 11

APPLIED = {
    "matmul": (lambda x, w: x @ w, "dense"),
    "a tied head": (lambda x, w: x @ w.T, "dense"),
    "einsum": (lambda x, w: jnp.einsum("btd,vd->btv", x, w), "dense"),
    "with an epilogue": (lambda x, w: ops.gelu(x @ w + w[0]), "dense+bias+gelu_erf"),
}
LEFT = {
    "a precision": lambda x, w: jnp.matmul(x, w, precision="highest"),
    "a wider result": lambda x, w: jnp.matmul(
        x.astype(jnp.bfloat16), w.astype(jnp.bfloat16), preferred_element_type=jnp.float32
    ),
    "a batch of products": lambda x, w: x @ x.mT,
    "a sum over the rows": lambda x, w: jnp.einsum("ij,ik->jk", w, w),
    "integers": lambda x, w: x.astype(int) @ w.astype(int),
    "a small product": lambda x, w: x[:, :4, :8] @ w[:8],
}


@pytest.mark.parametrize("case", APPLIED)
def test_a_product_becomes_a_dense_kernel(case):
    f, expected = APPLIED[case]
    assert operations(f, X, W) == [expected]
    assert_same_without_the_pass(f, X, W)


@pytest.mark.parametrize("case", LEFT)
def test_other_products_are_left(case):
    assert operations(LEFT[case], X, W) == []


def test_a_tied_head_in_half_precision_is_read_where_it_lies():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    head = fl.jit(lambda x, w: x @ w.T)
    program = head.lower(x, w)
    assert kernels_in(program) == {"dense"}
    assert "stablehlo.transpose" not in program.as_text()
    assert_close(head(x, w), x.astype(float) @ w.astype(float).T, 4e-3)


def test_a_compiled_product_can_be_transposed():
    (dx,) = jax.linear_transpose(fl.jit(lambda x: x @ W), X)(X)
    assert_close(dx, X.astype(float) @ W.T)

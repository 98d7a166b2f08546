"""The product with an int8 weight, and the write into a cache, beside float64 and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from fluxlet.ops.kernels.cache import write_to_cache
from fluxlet.ops.kernels.quantized import quantized_dense
from tests.oracle import assert_close, kernels_in, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

TOLERANCES = {jnp.float32: 2e-5, jnp.bfloat16: 1e-2, jnp.float16: 2e-3}
SHAPES = [(1, 301, 443), (5, 77, 19), (33, 530, 400)]


def operands(rows, inputs, outputs, dtype):
    codes = np.random.default_rng(0).integers(-127, 128, (inputs, outputs), np.int8)
    scales = normal(inputs), normal(outputs) / 1000
    x, dy = normal(rows, inputs).astype(dtype), normal(rows, outputs).astype(dtype)
    return x, codes, *scales, dy


def output_and_gradient(x, codes, input_scales, output_scales, dy):
    """The gradient's product takes the codes in the other layout."""

    def product(x):
        arrays = x, codes, input_scales, output_scales, None
        return quantized_dense(*arrays, transposed=False, activation=None)[0]

    y, pull_back = jax.vjp(product, x)
    return y, *pull_back(dy)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_few_and_many_rows_in_both_layouts(instruction_set, dtype):
    cases = [operands(*shape, dtype) for shape in SHAPES]
    program = jax.jit(lambda cases: [output_and_gradient(*c) for c in cases]).lower(cases).compile()
    assert kernels_in(program) == {"quantized_dense"}
    for (y, dx), (x, codes, rows, columns, dy) in zip(program(cases), cases, strict=True):
        weight = codes * np.outer(rows.astype(float), columns)
        assert y.dtype == dx.dtype == dtype
        assert_close(y, x.astype(float) @ weight, TOLERANCES[dtype])
        assert_close(dx, dy.astype(float) @ weight.T, TOLERANCES[dtype])


def test_no_float_copy_of_the_weight_is_made():
    program = jax.jit(output_and_gradient).lower(*operands(16, 512, 512, np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 512 * 512


def test_other_platforms_get_the_definition():
    x, codes, rows, columns, _ = operands(3, 8, 5, np.float32)

    @jax.jit
    def layer(x):
        arrays = x, codes.T, rows, columns, columns
        return quantized_dense(*arrays, transposed=True, activation=ops.relu)[0]

    assert kernels_in(layer.trace(x).lower(lowering_platforms=("cuda",))) == set()
    expected = np.maximum(x @ (codes * np.outer(rows.astype(float), columns)) + columns, 0)
    assert_close(jax.export.export(layer)(x).call(x), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_half_precision_cache_is_written_where_it_lies(dtype):
    store, new = normal(2, 64, 2, 3).astype(dtype), normal(2, 2, 2, 3).astype(dtype)
    write = jax.jit(write_to_cache, donate_argnums=0).lower(store, new, 0).compile()
    assert kernels_in(write) == {"write_to_cache"}
    assert write.memory_analysis().temp_size_in_bytes < store.nbytes
    for start, first in ((0, 0), (5, 5), (63, 62)):
        expected = store.copy()
        expected[:, first : first + 2] = new
        np.testing.assert_array_equal(write(jnp.array(store), new, start), expected)
    gradient = jax.grad(lambda new: (write_to_cache(store, new, 5) * store).sum())(new)
    np.testing.assert_array_equal(gradient, store[:, 5:7])

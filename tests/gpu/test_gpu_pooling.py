"""The GPU's pooling, run on any device beside the definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from fluxlet.ops.kernels import pooling
from fluxlet.ops.kernels.dispatch.choices import recorded_choices
from fluxlet.ops.kernels.dispatch.kernel import KERNELS
from fluxlet.ops.kernels.gpu import pooling as gpu
from fluxlet.ops.windows import Window
from tests.gpu.device import ARRANGED
from tests.gpu.lowering import lowered
from tests.oracle import assert_close, normal, value_and_gradients

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize(
    ("window", "dtype"),
    [
        (Window.over((7, 8), 3, 2, 1, 1), jnp.bfloat16),
        (Window.over((9, 7), (2, 3), (3, 1), (1, 2), ((1, 0), (2, 1)), ceil_mode=True), np.float32),
        (Window.over((5, 4, 5), 2, 2, 1, 0), np.float16),
        (Window.over((601,), 300, 300, 1, 0), np.float64),
    ],
    ids=["stem", "gaps and dilation", "volume", "more taps than a byte counts"],
)
def test_nan_wins_and_the_first_of_equals_gets_the_gradient(window, dtype):
    x = normal(4, *window.each("input"), 3).round()
    x[1], x[2, x[2] > 0] = -np.inf, np.nan
    # Whole numbers, whose sums are exact in any order.
    dy = (4 * normal(4, *window.each("output"), 3)).round()
    dy[3, 0] = np.inf

    @jax.jit
    def both(x, dy):
        ours = gpu.maxima(x, window=window) + gpu.max_gradient(dy, x, window=window)
        y = KERNELS["max_pool"].portable(x, window=window)
        return ours, y + pooling.max_pool_gradient.portable(dy, x, window=window)

    with jax.enable_x64(dtype == np.float64):
        results = both(jnp.asarray(x, dtype), jnp.asarray(dy, dtype))
    for ours, defined in zip(*results, strict=True):
        assert ours.dtype == dtype
        np.testing.assert_array_equal(np.float64(ours), np.float64(defined))


@pytest.mark.parametrize("count_padding", [False, True])
def test_each_input_gets_its_share_of_the_means(count_padding):
    window = Window.over((9, 8), (2, 3), (3, 2), 1, ((1, 0), (2, 1)))
    options = {"window": window, "count_padding": count_padding}
    dy = normal(2, *window.each("output"), 3)
    dy[1, 1, 1] = np.inf
    routes = (gpu.mean_gradient, pooling.mean_pool_gradient.portable)
    assert_close(*jax.jit(lambda dy: [route(dy, **options) for route in routes])(dy))


@pytest.mark.parametrize(("window", "scatters"), [(3, False), (7, True)])
def test_the_gradient_is_a_scatter_only_where_many_windows_overlap(window, scatters):
    def step(x):
        return value_and_gradients(lambda x: ops.max_pool(x, window, stride=1), x)

    with recorded_choices() as choices:
        text = lowered(step, normal(1, 8, 9, 2))
    backends = {choice.kernel: choice.backend for choice in choices}
    assert backends["max_pool"] == ARRANGED
    assert (backends["max_pool_gradient"] is None) == ("stablehlo.scatter" in text) == scatters

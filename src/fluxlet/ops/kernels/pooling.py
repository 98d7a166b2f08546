"""The pooling kernels, and their twins in plain JAX."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary
from fluxlet.ops.kernels.dispatch.custom_backward import Arrays, with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split
from fluxlet.ops.windows import Window

# Each thread sums a half-precision gradient in a float32 image of its own, and keeps that memory.
_LARGEST_HALF_IMAGE = 2**22


def _reduce(operands: Any, initial: Any, combine: Any, window: Window) -> Any:
    sizes, strides = (1, *window.each("kernel"), 1), (1, *window.each("stride"), 1)
    padding = ((0, 0), *window.padding, (0, 0))
    return jax.lax.reduce_window(operands, initial, combine, sizes, strides, padding)


def _better(a: Arrays, b: Arrays) -> Arrays:
    """Of two (value, position) pairs: a NaN, else the larger, else the earlier."""
    a_is_nan, b_is_nan = jnp.isnan(a[0]), jnp.isnan(b[0])
    tied = (a[0] == b[0]) | (a_is_nan & b_is_nan)
    a_wins = jnp.where(tied, a[1] < b[1], (a[0] > b[0]) | a_is_nan)
    return jnp.where(a_wins, a[0], b[0]), jnp.where(a_wins, a[1], b[1])


def _max_pool(x: jax.Array, *, window: Window) -> Arrays:
    # A gather at the winners has exact derivatives of every order, which a windowed max lacks.
    sizes = window.each("input")
    positions = jnp.arange(math.prod(sizes), dtype=np.int32).reshape(1, *sizes, 1)
    operands = jax.lax.stop_gradient(x), jnp.broadcast_to(positions, x.shape)
    initial = np.array(-np.inf, x.dtype), np.int32(np.iinfo(np.int32).max)
    _, winners = _reduce(operands, initial, _better, window)
    flat_x, flat_winners = (jax.lax.collapse(a, 1, x.ndim - 1) for a in (x, winners))
    y = jnp.take_along_axis(flat_x, flat_winners, 1, mode="promise_in_bounds")
    return (y.reshape(winners.shape),)


def _max_pool_gradient(dy: jax.Array, x: jax.Array, *, window: Window) -> Arrays:
    return jax.vjp(functools.partial(_max_pool, window=window), x)[1]((dy,))


def _mean_pool(x: jax.Array, *, window: Window, count_padding: bool) -> Arrays:
    wide = widened(x)
    sums = _reduce(wide, 0.0, jax.lax.add, window)
    counts = math.prod(window.each("kernel")) if count_padding else _inputs_covered(window)
    return ((sums / jnp.asarray(counts, wide.dtype)).astype(x.dtype),)


def _inputs_covered(window: Window) -> np.ndarray:
    counts = np.ones(1, np.int32)
    for axis in window.axes:
        starts = np.arange(axis.output, dtype=np.int32) * axis.stride - axis.before
        covered = np.minimum(starts + axis.kernel, axis.input) - np.maximum(starts, 0)
        counts = np.multiply.outer(counts, covered)
    return counts[..., None]


def _mean_pool_gradient(dy: jax.Array, *, window: Window, count_padding: bool) -> Arrays:
    pool = functools.partial(_mean_pool, window=window, count_padding=count_padding)
    return jax.vjp(pool, jnp.zeros_like(dy, shape=_shape(dy, window, "input")))[1]((dy,))


def _shape(like: jax.Array, window: Window, side: str) -> tuple[int, ...]:
    return (like.shape[0], *window.each(side), like.shape[-1])


def _kernel(portable: Any, name: str, result_side: str) -> Kernel:
    def native(*arrays: jax.Array, window: Window, count_padding: bool = False) -> Any:
        shape = _shape(arrays[0], window, result_side)
        if result_side == "input" and math.prod(shape[1:]) > _LARGEST_HALF_IMAGE:
            arrays = tuple(map(widened, arrays))
        output = library.like(arrays[0], shape)
        options = library.window_options(window)
        return library.call(name, arrays, [output], count_padding=bool(count_padding), **options)

    return Kernel(
        name, portable, [CpuLibrary(native, EVERY_FLOAT)], Split((0, 1), (0,), separable=True)
    )


_maxima = _kernel(_max_pool, "max_pool", "output")
_means = _kernel(_mean_pool, "mean_pool", "output")
max_pool_gradient = _kernel(_max_pool_gradient, "max_pool_gradient", "input")
mean_pool_gradient = _kernel(_mean_pool_gradient, "mean_pool_gradient", "input")

max_pool = with_backward(
    "max_pool",
    lambda x, **options: (_maxima(x, **options), x),
    lambda x, dy, **options: max_pool_gradient(dy, x, **options),
)
mean_pool = with_backward(
    "mean_pool",
    lambda x, **options: (_means(x, **options), None),
    lambda _, dy, **options: mean_pool_gradient(dy, **options),
)

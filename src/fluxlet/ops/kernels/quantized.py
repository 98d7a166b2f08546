"""The dense layer's product with an int8 weight, which has a scale for each row and column."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fluxlet.core import Operation
from fluxlet.ops.activations import Activation, activation_name
from fluxlet.ops.dtypes import repeated_over, widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split

Array = jax.Array


def _dequantize(codes: Array, rows: Array, columns: Array, *, dtype: DTypeLike) -> tuple[Array]:
    scales = widened(rows)[..., :, None] * widened(columns)[..., None, :]
    return ((codes.astype(scales.dtype) * scales).astype(dtype),)


dequantize = Operation("dequantize", _dequantize)
"""`(codes, row_scales, column_scales, *, dtype) -> (weight,)`."""


def _portable(
    x: Array,
    codes: Array,
    input_scales: Array,
    output_scales: Array,
    b: Array | None,
    *,
    transposed: bool,
    activation: Activation | None = None,
) -> tuple[Array]:
    (w,) = _dequantize(codes.T if transposed else codes, input_scales, output_scales, dtype=x.dtype)
    y = jnp.tensordot(x, w, 1)
    y = y if b is None else y + repeated_over(b.astype(y.dtype), y)
    return (y if activation is None else activation(y),)


def _native(
    x: Array,
    codes: Array,
    input_scales: Array,
    output_scales: Array,
    b: Array | None,
    *,
    transposed: bool,
    activation: Activation | None = None,
) -> Sequence[Array]:
    return library.call(
        "quantized_dense",
        (x, codes, *map(in_float32, (input_scales, output_scales, b))),
        [library.like(x, (*x.shape[:-1], output_scales.size))],
        transposed=transposed,
        activation=activation_name(activation),
        **library.product_options(x),
    )


_product = Kernel(
    "quantized_dense",
    _portable,
    [CpuLibrary(_native, EVERY_FLOAT)],
    Split((0,), (0,), separable=True),
)


def _forward(
    x: Array, *weights: Array | None, transposed: bool, activation: Activation | None
) -> tuple[tuple[Array], Any]:
    (y,) = _product(x, *weights, transposed=transposed)
    if activation is None:
        return (y,), (*weights[:3], None)
    return (activation(y),), (*weights[:3], y)


def _backward(
    residuals: Any, dy: Array, *, transposed: bool, activation: Activation | None
) -> tuple[Array | None, ...]:
    codes, input_scales, output_scales, y = residuals
    if activation is not None:
        (dy,) = jax.vjp(activation, y)[1](dy)
    (dx,) = _product(dy, codes, output_scales, input_scales, None, transposed=not transposed)
    db = widened(dy).sum(tuple(range(dy.ndim - 1)))
    return dx, None, jnp.zeros_like(input_scales), jnp.zeros_like(output_scales), db


quantized_dense = with_backward("quantized_dense", _forward, _backward, inference=_product)
"""`(x, codes, input_scales, output_scales, b, *, transposed, activation) -> (y,)`.

`x` has two axes or more. `transposed` codes are stored `(out, in)`. The scales are constants,
which get no gradient.
"""

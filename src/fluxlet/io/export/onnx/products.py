"""Rules for matrix products and convolutions."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlet.io.export.onnx.graph import Untranslatable, is_narrow
from fluxlet.io.export.onnx.sizes import is_known
from fluxlet.io.export.onnx.translation import node, rewrite
from fluxlet.ops.kernels.conv.problem import with_xla


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """For a `b` whose leading axes, if it has any, broadcast to those of `a`."""
    return node("MatMul", a, b, shape=(*a.shape[:-1], b.shape[-1]))


@rewrite("dot_general")
def _dot(
    a: jax.Array, b: jax.Array, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> jax.Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    dtype = jnp.dtype(preferred_element_type or a.dtype)
    if dtype.kind == "b" or is_narrow(dtype):
        dtype = jnp.dtype(jnp.int32)
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch, rows, depth = ([a.shape[i] for i in axes] for axes in (a_batch, a_free, a_summed))
    columns = [b.shape[axis] for axis in b_free]
    a = a.astype(dtype).transpose(*a_batch, *a_free, *a_summed)
    b = b.astype(dtype).transpose(*b_batch, *b_summed, *b_free)
    a = a.reshape(*batch, *(rows if rows and not batch else [math.prod(rows)]), math.prod(depth))
    b = b.reshape(*batch, math.prod(depth), math.prod(columns))
    return matmul(a, b).reshape((*batch, *rows, *columns))


@rewrite("fluxlet_conv")
def _fluxlet_conv(a: jax.Array, b: jax.Array, *, conv: Any, output: Any) -> jax.Array:
    return with_xla(conv, output, a, b)


@rewrite("conv_general_dilated")
def _conv(
    x: jax.Array,
    w: jax.Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> jax.Array:
    if batch_group_count != 1 or not jnp.issubdtype(x.dtype, jnp.floating):
        raise Untranslatable("ONNX convolves only floats, and has no groups of examples")
    x, w = x.transpose(dimension_numbers.lhs_spec), w.transpose(dimension_numbers.rhs_spec)
    options = {"dilations": _ints(rhs_dilation), "group": int(feature_group_count)}
    if all(step == 1 for step in lhs_dilation):
        y = _convolved(x, w, padding, _ints(window_strides), options)
    else:
        y = _spread(x, w, padding, _ints(lhs_dilation), options)
        y = lax.slice(y, [0] * y.ndim, y.shape, (1, 1, *window_strides))
    return jnp.moveaxis(y, range(y.ndim), dimension_numbers.out_spec)


def _convolved(x: jax.Array, w: jax.Array, padding: Any, strides: Any, options: Any) -> jax.Array:
    if not all(is_known(amount) and amount >= 0 for pair in padding for amount in pair):
        x, padding = _padded(x, padding), [(0, 0)] * len(padding)
    rows = zip(x.shape[2:], padding, _reaches(w, options), strides, strict=True)
    sizes = [(n + sum(pair) - reach - 1) // stride + 1 for n, pair, reach, stride in rows]
    shape = x.shape[0], w.shape[0], *sizes
    return node("Conv", x, w, shape=shape, strides=strides, pads=pads(padding), **options)


def _spread(x: jax.Array, w: jax.Array, padding: Any, strides: Any, options: Any) -> jax.Array:
    """A convolution of an input that has gaps between its entries."""
    (outputs, inputs, *kernel), groups, reaches = w.shape, options["group"], _reaches(w, options)
    w = w.reshape(groups, outputs // groups, inputs, *kernel).swapaxes(1, 2)
    w = lax.rev(lax.collapse(w, 0, 2), range(2, x.ndim))
    extra = [[n - reach for n in pair] for pair, reach in zip(padding, reaches, strict=True)]
    cut = [[max(-n, 0) if is_known(n) else 0 for n in pair] for pair in extra]
    rows = zip(x.shape[2:], strides, reaches, cut, strict=True)
    sizes = [(n - 1) * stride + 1 + reach - sum(pair) for n, stride, reach, pair in rows]
    shape = x.shape[0], outputs, *sizes
    y = node("ConvTranspose", x, w, shape=shape, strides=strides, pads=pads(cut), **options)
    return _padded(y, [(a + c, b + d) for (a, b), (c, d) in zip(extra, cut, strict=True)])


def pads(padding: Any) -> tuple[int, ...]:
    """Pairs of `(before, after)`, in ONNX's order."""
    return _ints(pair[side] for side in (0, 1) for pair in padding)


def _reaches(w: jax.Array, options: Any) -> list[int]:
    return [(size - 1) * step for size, step in zip(w.shape[2:], options["dilations"], strict=True)]


def _padded(x: jax.Array, padding: Any) -> jax.Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * 2 + [(a, b, 0) for a, b in padding])


def _ints(sizes: Any) -> tuple[int, ...]:
    return tuple(map(int, sizes))

"""The dense layer's products, with its bias and activation fused."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fluxlet.ops.activations import Activation, activation_name, relu
from fluxlet.ops.dtypes import repeated_over, widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards
from fluxlet.ops.kernels.gpu.arranged import as_rounded, on_gpus, stored

Array = jax.Array


def affine(x: Array, w: Array, b: Array | None, *, transposed: bool) -> Array:
    """`x @ w + b` in plain JAX; a `transposed` weight is stored `(out, in)`."""
    y = jnp.tensordot(x, w, ((x.ndim - 1,), (int(transposed),)))
    return y if b is None else y + repeated_over(b, y)


def affine_like_x(x: Array, w: Array, b: Array | None, *, transposed: bool) -> Array:
    b = None if b is None else b.astype(x.dtype)
    return affine(x, w.astype(x.dtype), b, transposed=transposed)


def _dense(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    transposed: bool,
    activation: Activation | None = None,
    slopes: bool = False,
) -> tuple[Array, ...]:
    y = affine_like_x(x, w, b, transposed=transposed)
    if activation is None:
        return (y,)
    if not slopes:
        return (activation(y),)
    y, derivative = jax.jvp(activation, (y,), (jnp.ones_like(y),))
    return y, derivative.astype(_type_of_slopes(x))


def _dense_on_gpu(
    x: Array, w: Array, b: Array | None, *, slopes: bool = False, **options: Any
) -> tuple[Array, ...]:
    x, w = _apart(x, w.astype(x.dtype), sizes=w.shape)
    if not slopes:
        return _dense(x, w, b, **options)
    y, activation = affine_like_x(x, w, b, transposed=options["transposed"]), options["activation"]
    # XLA then computes the slopes in the backward pass, and keeps only `y` for it.
    _, derivative = jax.jvp(activation, (stored(y),), (jnp.ones_like(y),))
    return activation(y), derivative.astype(_type_of_slopes(x))


def _apart(*operands: Array, sizes: Sequence[int]) -> tuple[Array, ...]:
    """XLA would join the products that share an operand, and pay for copies on both sides.

    It also pads sizes such as a vocabulary's to a multiple of 8, which is free only if it can do so
    in the kernel that makes the operand.
    """
    is_padded = any(size % 8 for size in sizes)
    return operands if is_padded else stored(operands)


def _type_of_slopes(x: Array) -> DTypeLike:
    """Slopes lie near [0, 1], where float16 has three more bits than bfloat16."""
    return jnp.float16 if x.dtype == jnp.bfloat16 else x.dtype


def _native_dense(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    transposed: bool,
    activation: Activation | None = None,
    slopes: bool = False,
) -> Sequence[Array]:
    y = library.like(x, (*x.shape[:-1], w.size // x.shape[-1]))
    outputs = [y, y.update(dtype=_type_of_slopes(x))][: 1 + slopes]
    return library.call(
        "dense" if w.dtype == x.dtype else "dense_mixed",
        (x, w, in_float32(b)),
        outputs,
        transposed=transposed,
        activation=activation_name(activation),
        slopes=slopes,
        **library.product_options(x),
    )


def _dense_grad_weight(x: Array, dy: Array, *, wide: bool = False) -> tuple[Array, Array]:
    batch, dtype = tuple(range(x.ndim - 1)), jnp.float32 if wide else None
    dw = jnp.tensordot(x, dy, (batch, batch), preferred_element_type=dtype)
    return dw, dy.sum(batch, dtype)


def _grad_weight_on_gpu(x: Array, dy: Array, *, wide: bool = False) -> tuple[Array, Array]:
    """The bias's sum can join the kernel that makes `dy`."""
    dw, _ = _dense_grad_weight(*_apart(x, dy, sizes=(x.shape[-1], dy.shape[-1])), wide=wide)
    return dw, as_rounded(dy).sum(range(dy.ndim - 1)).astype(dw.dtype)


def _native_grad_weight(x: Array, dy: Array, *, wide: bool = False) -> Sequence[Array]:
    inputs, outputs = x.shape[-1], dy.shape[-1]
    shapes = [(inputs, outputs), (outputs,)]
    options = library.product_options(x)
    return sum_over_shards(library.call("dense_grad_weight", (x, dy), shapes, **options))


_product = Kernel(
    "dense",
    _dense,
    [CpuLibrary(_native_dense, EVERY_FLOAT), *on_gpus(_dense_on_gpu)],
    Split((0,), (0, 1), separable=True),
)

grad_weight = Kernel(
    "dense_grad_weight",
    _dense_grad_weight,
    [CpuLibrary(_native_grad_weight, EVERY_FLOAT), *on_gpus(_grad_weight_on_gpu)],
    Split((0, 1)),
)
"""`(x, dy) -> (dw, db)`, in float32 if `wide`."""


def _forward(
    x: Array, w: Array, b: Array | None, *, transposed: bool, activation: Activation | None
) -> tuple[tuple[Array], Any]:
    # A smooth activation's slope costs little beside its value, and takes the memory that its
    # input would. ReLU's can be read from the output, which the next layer keeps anyway.
    smooth = activation not in (None, relu)
    y, *slopes = _product(x, w, b, transposed=transposed, activation=activation, slopes=smooth)
    return (y,), (x, w, b, None if activation is None else slopes[0] if smooth else y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _wide_slopes(transposed: bool, activation: Activation | None, slopes: Array, *_: Any) -> Array:
    """`slopes` in float32. Their derivative may not fit in float16, so it comes from `x, w, b`."""
    return widened(slopes)


@_wide_slopes.defjvp
def _wide_slopes_jvp(transposed: bool, activation: Any, primals: Any, tangents: Any) -> Any:
    def slopes(*inputs: Any) -> Array:
        y = widened(affine_like_x(*inputs, transposed=transposed))
        return jax.jvp(activation, (y,), (jnp.ones_like(y),))[1]

    return jax.jvp(slopes, primals[1:], tangents[1:])


def _backward(
    residuals: Any, dy: Array, *, transposed: bool, activation: Activation | None
) -> tuple[Array, Array, Array]:
    x, w, b, kept = residuals
    if activation is relu:
        dy = jnp.where(kept <= 0, 0, dy)
    elif activation is not None and kept.dtype != dy.dtype:
        slopes = _wide_slopes(transposed, activation, jax.lax.stop_gradient(kept), x, w, b)
        dy = (widened(dy) * slopes).astype(dy.dtype)
    elif activation is not None:
        dy = dy * kept
    (dx,) = _product(dy, w, None, transposed=not transposed)
    wide = w.dtype != x.dtype
    if transposed:
        return dx, grad_weight(dy, x, wide=wide)[0], widened(dy).sum(range(dy.ndim - 1))
    dw, db = grad_weight(x, dy, wide=wide)
    return dx, dw, db


dense = with_backward("dense", _forward, _backward, inference=_product)
"""`(x, w, b, *, transposed, activation) -> (y,)`, for one float type and `x` of rank 2 or more.

Beside an `x` in half precision, `w` and `b` may be float32. They then stand for their casts.
"""

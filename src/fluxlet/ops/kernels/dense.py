"""The dense layer's products, with its bias and activation fused."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops import activations
from fluxlet.ops.dtypes import repeated_over
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import CpuLibrary
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards

Array = jax.Array
Activation = Callable[[Array], Array] | None


def affine(x: Array, w: Array, b: Array | None, *, transposed: bool) -> Array:
    """`x @ w + b` in plain JAX; a `transposed` weight is stored `(out, in)`."""
    y = jnp.tensordot(x, w, ((x.ndim - 1,), (int(transposed),)))
    return y if b is None else y + repeated_over(b, y)


def _dense(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    transposed: bool,
    activation: Activation = None,
    slopes: bool = False,
) -> tuple[Array, ...]:
    y = affine(x, w, b, transposed=transposed)
    if activation is None:
        return (y,)
    return jax.jvp(activation, (y,), (jnp.ones_like(y),)) if slopes else (activation(y),)


def _native_dense(
    x: Array,
    w: Array,
    b: Array | None,
    *,
    transposed: bool,
    activation: Activation = None,
    slopes: bool = False,
) -> Sequence[Array]:
    outputs = [library.like(x, (*x.shape[:-1], w.size // x.shape[-1]))] * (1 + slopes)
    names = {function: name for name, function in activations.FUSABLE.items()}
    name = "identity" if activation is None else names[activation]
    return library.call(
        "dense",
        (x, w, b),
        outputs,
        transposed=transposed,
        activation=name,
        slopes=slopes,
    )


def _dense_grad_weight(x: Array, dy: Array) -> tuple[Array, Array]:
    batch = tuple(range(x.ndim - 1))
    return jnp.tensordot(x, dy, (batch, batch)), dy.sum(batch)


def _native_grad_weight(x: Array, dy: Array) -> Sequence[Array]:
    inputs, outputs = x.shape[-1], dy.shape[-1]
    shapes = [(inputs, outputs), (outputs,)]
    return sum_over_shards(library.call("dense_grad_weight", (x, dy), shapes))


_product = Kernel("dense", _dense, [CpuLibrary(_native_dense)], Split((0,), (0, 1), separable=True))

grad_weight = Kernel(
    "dense_grad_weight", _dense_grad_weight, [CpuLibrary(_native_grad_weight)], Split((0, 1))
)
"""`(x, dy) -> (dw, db)`."""


def _forward(
    x: Array, w: Array, b: Array | None, *, transposed: bool, activation: Activation
) -> tuple[tuple[Array], Any]:
    # A smooth activation's slope costs little beside its value, and takes the memory that its
    # input would. ReLU's can be read from the output, which the next layer keeps anyway.
    smooth = activation not in (None, activations.relu)
    y, *slopes = _product(x, w, b, transposed=transposed, activation=activation, slopes=smooth)
    return (y,), (x, w, None if activation is None else slopes[0] if smooth else y)


def _backward(
    residuals: Any, dy: Array, *, transposed: bool, activation: Activation
) -> tuple[Array, Array, Array]:
    x, w, kept = residuals
    if activation is activations.relu:
        dy = jnp.where(kept <= 0, 0, dy)
    elif activation is not None:
        dy = dy * kept
    (dx,) = _product(dy, w, None, transposed=not transposed)
    if transposed:
        return dx, grad_weight(dy, x)[0], dy.sum(tuple(range(dy.ndim - 1)))
    dw, db = grad_weight(x, dy)
    return dx, dw, db


dense = with_backward("dense", _forward, _backward, inference=_product)
"""`(x, w, b, *, transposed, activation) -> (y,)`, for one float type and `x` of rank 2 or more."""

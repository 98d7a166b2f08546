"""Convolution in one to three dimensions, with its gradients and its transpose.

Data is `(N, *spatial, C)` and a filter is `(*kernel, in // groups, out)`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core.types import ArrayLike
from fluxlet.ops.activations import Activation, relu
from fluxlet.ops.dtypes import as_float, repeated_over, widened
from fluxlet.ops.kernels.conv.epilogue import convolve_bias_relu
from fluxlet.ops.kernels.conv.primitive import convolve, data_gradient, filter_gradient
from fluxlet.ops.kernels.conv.problem import Convolution, check_algorithm
from fluxlet.ops.windows import Padding, Sizes, Window, per_axis


def conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    algorithm: str = "auto",
    alpha: Any = 1,
) -> jax.Array:
    """`alpha` times the cross-correlation of `x` with `w`, or their convolution if `flip`.

    `padding` is an int, one int for each axis, `(before, after)` pairs, `"valid"`, `"same"` or
    `"causal"`. `algorithm` chooses the CPU kernel: `"auto"` by a fixed rule of the shapes,
    `"search"` by timing the candidates once in each process, or `"winograd"`, `"direct"` or
    `"xla"` by name. Winograd's, which `"auto"` picks for most 3x3 filters, spreads a NaN or an
    infinity over 4x4 outputs, and over neighbouring groups of up to 8 channels, and is not exact on
    integers; `"direct"` has neither fault. Any algorithm may skip a weight where it falls on
    padding, so one that is not finite need not spoil those outputs.

    >>> ops.conv(np.ones((8, 28, 28, 1)), np.ones((3, 3, 1, 16)), stride=2, padding="same").shape
    (8, 14, 14, 16)
    """
    x, w = _promoted(x, w)
    problem = _problem(x.shape, w.shape, stride, padding, dilation, groups, flip, algorithm)
    return _scaled(alpha, convolve(x, w, problem))


def conv_bias_act(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None,
    activation: Activation | None = None,
    *,
    z: ArrayLike | None = None,
    alpha: Any = 1,
    beta: Any = 1,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    algorithm: str = "auto",
) -> jax.Array:
    """`activation(alpha * conv(x, w) + beta * z + b)`, for `b` of shape `(out,)` or None.

    `z` has the shape of the result. On the CPU the bias and `ops.relu` are part of the kernel.
    """
    x, w, b, z = _promoted(x, w, b, z)
    problem = _problem(x.shape, w.shape, stride, padding, dilation, groups, flip, algorithm)
    _check_shape("the bias", b, w.shape[-1:])
    _check_shape("z", z, problem.y_shape(x.shape[0]))
    if z is None and _is_constant(alpha, 1):
        y = convolve_bias_relu(x, w, b, problem, relu=activation is relu)
        return y if activation in (None, relu) else activation(y)
    y = _scaled(alpha, convolve(x, w, problem))
    y = y if z is None else y + _scaled(beta, z)
    y = y if b is None else y + repeated_over(b, y)
    return y if activation is None else activation(y)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    algorithm: str = "auto",
    alpha: Any = 1,
) -> jax.Array:
    """Each input adds a copy of the filter to the output, `stride` apart, as in PyTorch.

    `w` is `(*kernel, in // groups, out)`, where `in` counts the channels of `x`. `padding` is cut
    from the output and `output_padding` is added after it; `"same"` and `"causal"` give
    `n * stride` outputs.

    >>> ops.conv_transpose(np.ones((8, 7, 7, 4)), np.ones((4, 4, 4, 1)), stride=2, padding=1).shape
    (8, 14, 14, 1)
    """
    x, w = _promoted(x, w)
    _check_channels(x.shape, w.shape, groups)
    *kernel, inputs, outputs = w.shape
    window = Window.producing(x.shape[1:-1], kernel, stride, dilation, padding, output_padding)
    check_algorithm(algorithm, *window.steps)
    problem = Convolution(window, outputs, x.shape[-1], groups, bool(flip), algorithm)
    turned = jnp.swapaxes(w.reshape(*kernel, inputs, groups, outputs // groups), -1, -3)
    return _scaled(alpha, data_gradient(x, turned.reshape(problem.w_shape), problem))


def conv_grad_data(
    dy: ArrayLike,
    w: ArrayLike,
    x_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    algorithm: str = "auto",
    alpha: Any = 1,
) -> jax.Array:
    """The gradient of `sum(dy * conv(x, w))` for an `x` of shape `x_shape`."""
    dy, w = _promoted(dy, w)
    problem = _problem(tuple(x_shape), w.shape, stride, padding, dilation, groups, flip, algorithm)
    _check_shape("dy", dy, problem.y_shape(x_shape[0]))
    return _scaled(alpha, data_gradient(dy, w, problem))


def conv_grad_filter(
    x: ArrayLike,
    dy: ArrayLike,
    w_shape: Sequence[int],
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    flip: bool = False,
    algorithm: str = "auto",
    alpha: Any = 1,
) -> jax.Array:
    """The gradient of `sum(dy * conv(x, w))` for a `w` of shape `w_shape`."""
    x, dy = _promoted(x, dy)
    problem = _problem(x.shape, tuple(w_shape), stride, padding, dilation, groups, flip, algorithm)
    _check_shape("dy", dy, problem.y_shape(x.shape[0]))
    return _scaled(alpha, filter_gradient(x, dy, problem))


def conv_grad_bias(
    dy: ArrayLike, *, alpha: Any = 1, beta: Any = 0, into: ArrayLike | None = None
) -> jax.Array:
    """`alpha` times the sum of `dy` for each channel, plus `beta * into`, as a new array.

    With `beta=0` the values of `into` are not read.
    """
    dy, into = _promoted(dy, into)
    _check_shape("into", into, dy.shape[-1:])
    total = _scaled(alpha, widened(dy).sum(range(dy.ndim - 1))).astype(dy.dtype)
    if _is_constant(beta, 0):
        return total
    if into is None:
        raise ValueError("beta scales `into`, which was not given")
    return total + jnp.where(as_float(beta) == 0, 0, _scaled(beta, into))


def _problem(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    flip: bool,
    algorithm: str,
) -> Convolution:
    _check_channels(x_shape, w_shape, groups)
    window = Window.over(x_shape[1:-1], w_shape[:-2], stride, dilation, padding)
    check_algorithm(algorithm, *window.steps)
    return Convolution(window, x_shape[-1], w_shape[-1], groups, bool(flip), algorithm)


def _check_channels(x_shape: tuple[int, ...], w_shape: tuple[int, ...], groups: int) -> None:
    per_axis(groups, 1, "groups")
    if not 3 <= len(w_shape) <= 5:
        raise ValueError(
            f"a filter is (*kernel, in // groups, out) with 1 to 3 kernel axes, but got {w_shape}"
        )
    if w_shape[-1] % groups:
        raise ValueError(f"{groups} groups do not divide a filter's {w_shape[-1]} output channels")
    channels = w_shape[-2] * groups
    if len(x_shape) == len(w_shape) and x_shape[-1] == channels:
        return
    repair = ""
    if len(x_shape) == len(w_shape) and x_shape[1] == channels:
        repair = "; the input looks channels-first, so try jnp.moveaxis(x, 1, -1)"
    elif len(x_shape) == len(w_shape) - 1:
        repair = "; add the missing batch or channel axis with x[None] or x[..., None]"
    spatial = ("L", "H, W", "D, H, W")[len(w_shape) - 3]
    raise ValueError(
        f"expected an input of shape (N, {spatial}, {channels}) for a filter of shape {w_shape} "
        f"and groups={groups}, but got {x_shape}{repair}"
    )


def _check_shape(name: str, array: jax.Array | None, expected: tuple[int, ...]) -> None:
    if array is not None and array.shape != expected:
        raise ValueError(f"expected {name} to have shape {expected}, but got {array.shape}")


def _promoted(*values: Any) -> list[Any]:
    arrays = [None if value is None else as_float(value) for value in values]
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    return [None if array is None else array.astype(dtype) for array in arrays]


def _is_constant(factor: Any, value: int) -> bool:
    return isinstance(factor, int | float) and factor == value


def _scaled(factor: Any, array: jax.Array) -> jax.Array:
    if _is_constant(factor, 1):
        return array
    # A Python float must reach a float64 array unrounded.
    factor = jnp.asarray(factor if isinstance(factor, float) else as_float(factor), array.dtype)
    return array * repeated_over(factor, array)

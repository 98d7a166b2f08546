"""Convolution with its bias and ReLU in the same kernel."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.conv.cpu_algorithms import with_bias_relu, with_kernels
from fluxlet.ops.kernels.conv.primitive import convolve, data_gradient, filter_gradient
from fluxlet.ops.kernels.conv.problem import Convolution
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary
from fluxlet.ops.kernels.dispatch.custom_backward import Arrays, Gradients, with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards
from fluxlet.ops.kernels.gpu.arranged import stored
from fluxlet.placement.target import traced_platform


def convolve_bias_relu(
    x: jax.Array, w: jax.Array, b: jax.Array | None, conv: Convolution, *, relu: bool
) -> jax.Array:
    if b is None and not relu:
        return convolve(x, w, conv)
    return conv_with_epilogue(x, w, b, conv=conv, relu=relu)[0]


def _conv_bias_relu(x: Any, w: Any, b: Any, *, conv: Convolution, relu: bool) -> Arrays:
    return (with_bias_relu(convolve(x, w, conv), b, relu),)


def _native_conv_bias_relu(x: Any, w: Any, b: Any, *, conv: Convolution, relu: bool) -> Arrays:
    return (with_kernels(conv, "y", x, w, b, relu),)


def _bias_gradient(dy: jax.Array) -> Arrays:
    return (widened(dy).sum(range(dy.ndim - 1)).astype(dy.dtype),)


def _native_bias_gradient(dy: jax.Array) -> Arrays:
    (db,) = library.call("bias_gradient", [dy], [dy.shape[-1:]])
    return (sum_over_shards(db),)


def _relu_bias_gradient(dy: jax.Array, y: jax.Array) -> Arrays:
    passed = jnp.where(y <= 0, 0, dy)
    return passed, *_bias_gradient(passed)


def _native_relu_bias_gradient(dy: jax.Array, y: jax.Array) -> Arrays:
    passed, db = library.call("relu_bias_gradient", [dy, y], [dy, dy.shape[-1:]])
    return passed, sum_over_shards(db)


_fused = Kernel(
    "conv_bias_relu",
    _conv_bias_relu,
    [CpuLibrary(_native_conv_bias_relu, EVERY_FLOAT)],
    Split((0,), (0,)),
)
_through_bias = Kernel(
    "bias_gradient", _bias_gradient, [CpuLibrary(_native_bias_gradient, EVERY_FLOAT)], Split((0,))
)
_through_relu_and_bias = Kernel(
    "relu_bias_gradient",
    _relu_bias_gradient,
    [CpuLibrary(_native_relu_bias_gradient, EVERY_FLOAT)],
    Split((0, 1), (0,)),
)


def _forward(x: Any, w: Any, b: Any, *, conv: Convolution, relu: bool) -> tuple[Arrays, Any]:
    (y,) = _fused(x, w, b, conv=conv, relu=relu)
    return (y,), (x, w, y if relu else None)


def _backward(saved: Any, dy: jax.Array, *, conv: Convolution, relu: bool) -> Arrays:
    x, w, y = saved
    dy, db = _through_relu_and_bias(dy, y) if relu else (dy, *_through_bias(dy))
    return data_gradient(dy, w, conv), filter_gradient(x, dy, conv), db


def _together(gradients: Gradients) -> Gradients:
    """Makes a single GPU finish the filter's gradient with the input's.

    XLA would leave it until last, and keep `x` and `dy` for it. Several GPUs are better off that
    way, since they would wait here while they exchange the gradient.
    """
    is_one_gpu = traced_platform() == "gpu" and jax.sharding.get_abstract_mesh().empty
    return stored(gradients) if is_one_gpu else gradients


conv_with_epilogue = with_backward("conv_with_epilogue", _forward, _backward, finish=_together)

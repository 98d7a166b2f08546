"""GroupNorm with the residual sum and the activation after it, as one kernel each way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.activations import Activation, activation_name
from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import Arrays, with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards
from fluxlet.ops.kernels.gpu.arranged import from_stored, on_gpus
from fluxlet.ops.kernels.layer_norm import scaled_and_shifted
from fluxlet.ops.kernels.norm_ending import Upstream, finished, results_and_witness

Array = jax.Array


def _normed(x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: Any) -> Array:
    grouped = widened(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    axes = (*range(1, x.ndim - 1), x.ndim)
    centred = grouped - grouped.mean(axes, keepdims=True)
    variance = jnp.square(centred).mean(axes, keepdims=True)
    y = (centred * jax.lax.rsqrt(variance + eps)).reshape(x.shape)
    return scaled_and_shifted(y, weight, bias)


def plain_group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    residual: Array | None,
    *,
    activation: Activation | None,
    **options: Any,
) -> tuple[Array]:
    """The definition, in plain JAX."""
    return (finished(_normed(x, weight, bias, **options), residual, activation).astype(x.dtype),)


def _gradients(
    x: Array, weight: Any, bias: Any, *arrays: Any, activation: Activation | None, **options: Any
) -> Arrays:
    """Those of weight, bias and x. The last `arrays` are an `Upstream`'s."""
    ones, upstream = jnp.ones(x.shape[-1], widened(x).dtype), Upstream(*arrays)
    weight = ones if weight is None else weight.astype(ones.dtype)
    bias = jnp.zeros_like(ones) if bias is None else bias.astype(ones.dtype)
    normed, pull_back = jax.vjp(functools.partial(_normed, **options), x, weight, bias)
    passed = upstream.passed(normed, activation)
    dx, dweight, dbias = pull_back(passed)
    return upstream.with_passed((dweight, dbias, dx), passed.astype(x.dtype))


def _call(
    kernel: str,
    arrays: Sequence[Any],
    outputs: Sequence[library.Output],
    *,
    activation: Activation | None,
    **options: Any,
) -> Sequence[Array]:
    x, weight, bias, *others = arrays
    inputs = x, in_float32(weight), in_float32(bias), *others
    return library.call(kernel, inputs, outputs, activation=activation_name(activation), **options)


def _native(*arrays: Any, **options: Any) -> Sequence[Array]:
    return _call("group_norm", arrays, arrays[:1], **options)


def _native_gradients(*arrays: Any, **options: Any) -> Sequence[Array]:
    outputs = _gradients_outline(*arrays)
    over_dy = {3: len(outputs) - 1} if options["activation"] else {}
    dweight, dbias, *large = _call("group_norm_grad", arrays, outputs, in_place=over_dy, **options)
    return *sum_over_shards((dweight, dbias)), *large


def _gradients_outline(x: Array, weight: Any, bias: Any, *arrays: Any, **_: Any) -> Arrays:
    return Upstream(*arrays).outline(x)


_value = Kernel(
    "group_norm",
    plain_group_norm,
    [CpuLibrary(_native, EVERY_FLOAT)],
    Split((0, 3), (0,), separable=True),
    lambda x, *_, **__: (x,),
)
_gradient = Kernel(
    "group_norm_grad",
    _gradients,
    [CpuLibrary(_native_gradients, EVERY_FLOAT), *on_gpus(from_stored(_gradients))],
    Split((0, 3, 4, 5), (2, 3)),
    _gradients_outline,
)


def _forward(*inputs: Any, **options: Any) -> tuple[Arrays, Any]:
    (y,) = _value(*inputs, **options)
    results, witness = results_and_witness(y, inputs[3], options["activation"])
    return results, (inputs[:3], witness)


def _backward(saved: Any, *cotangents: Array | None, **options: Any) -> Arrays:
    upstream = Upstream.of(cotangents, saved[1])
    dweight, dbias, dx, *passed = _gradient(*saved[0], *upstream, **options)
    return dx, dweight, dbias, upstream.residual_gradient(passed)


group_norm = with_backward("group_norm", _forward, _backward)
"""`plain_group_norm`, for a Python number `eps` and an activation that is in `FUSABLE`."""

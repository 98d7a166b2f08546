"""BatchNorm's kernels. Each direction is sums, then a pass over the data, with a psum between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlet.ops.activations import Activation, activation_name, relu
from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dispatch.custom_backward import Arrays, with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, shard_count, sum_over_shards
from fluxlet.ops.kernels.gpu import reductions
from fluxlet.ops.kernels.gpu.arranged import on_gpus, stored
from fluxlet.ops.kernels.norm_ending import (
    Upstream,
    finished,
    per_channel_zeros,
    results_and_witness,
)

Array = jax.Array


def _over(x: Array, per_channel: Array) -> Array:
    return jax.lax.broadcast_to_rank(per_channel, x.ndim)


def _count(x: Array) -> int:
    return x.size // max(x.shape[-1], 1)


def _plain_moments(x: Array) -> Arrays:
    wide, axes = widened(x), range(x.ndim - 1)
    mean = wide.mean(axes)
    return mean, jnp.square(wide - _over(x, mean)).mean(axes)


def _native_moments(x: Array) -> Arrays:
    mean, var = library.call("batch_moments", [x], [x.shape[-1:]] * 2)
    if shard_count() == 1:
        return mean, var
    overall = sum_over_shards(mean) / shard_count()
    return overall, sum_over_shards(var + jnp.square(mean - overall)) / shard_count()


_moments_kernel = Kernel(
    "batch_moments",
    _plain_moments,
    [CpuLibrary(_native_moments, EVERY_FLOAT), *on_gpus(reductions.column_moments)],
    Split((0,)),
    lambda x: (per_channel_zeros(x),) * 2,
)


def _moments_forward(x: Array) -> tuple[Arrays, Any]:
    mean, var = _moments_kernel(x)
    return (mean, var), (x, mean)


def _moments_backward(saved: Any, dmean: Any, dvar: Any) -> Arrays:
    x, mean = saved
    dx = jnp.zeros_like(widened(x))
    if dmean is not None:
        dx += _over(x, dmean / _count(x))
    if dvar is not None:
        dx += (widened(x) - _over(x, mean)) * _over(x, 2 * dvar / _count(x))
    return (dx,)


batch_moments = with_backward("batch_moments", _moments_forward, _moments_backward)
"""The mean and the biased variance of each channel."""


class _Norm(NamedTuple):
    """The first arguments of both kernels. Then comes a residual, or an `Upstream`'s arrays."""

    x: Array
    mean: Array
    var: Array
    weight: Array | None
    bias: Array | None

    def scale(self, eps: float) -> Array:
        scale = jax.lax.rsqrt(self.var + eps)
        return scale if self.weight is None else scale * self.weight

    def normed(self, eps: float) -> Array:
        y = (widened(self.x) - _over(self.x, self.mean)) * _over(self.x, self.scale(eps))
        return y if self.bias is None else y + _over(self.x, self.bias)

    def standard(self, eps: float) -> Array:
        return self._replace(weight=None, bias=None).normed(eps)

    def for_library(self) -> list[Array | None]:
        return [self.x, *map(in_float32, self[1:])]


def _norm_and_upstream(arrays: Sequence[Any]) -> tuple[_Norm, Upstream]:
    count = len(_Norm._fields)
    return _Norm(*arrays[:count]), Upstream(*arrays[count:])


def plain_normalize(*arrays: Any, eps: float, activation: Activation | None) -> Arrays:
    """The definition. The `arrays` are x, mean, var, weight, bias and residual."""
    norm, residual = _Norm(*arrays[:-1]), arrays[-1]
    return (finished(norm.normed(eps), residual, activation).astype(norm.x.dtype),)


def _normalize_on_gpu(*arrays: Any, **options: Any) -> Arrays:
    results, residual = plain_normalize(*arrays, **options), arrays[-1]
    return results if residual is None else stored(results)


def _native_normalize(*arrays: Any, eps: float, activation: Activation | None) -> Sequence[Array]:
    norm, residual = _Norm(*arrays[:-1]), arrays[-1]
    inputs, name = [*norm.for_library(), residual], activation_name(activation)
    return library.call("batch_normalize", inputs, [norm.x], eps=eps, activation=name)


def _gradients(
    *arrays: Any, eps: float, activation: Activation | None, own_moments: bool
) -> Arrays:
    """Those of weight, bias and x."""
    norm, upstream = _norm_and_upstream(arrays)
    x, axes = norm.x, range(norm.x.ndim - 1)
    passed, standard = upstream.passed(norm.normed(eps), activation), norm.standard(eps)
    sums = (passed * standard).sum(axes), passed.sum(axes)
    dx = _input_gradient(passed, standard, norm.scale(eps), sums if own_moments else None)
    dweight, dbias = (each.astype(widened(x).dtype) for each in sums)  # Statistics may be wider.
    return upstream.with_passed((dweight, dbias, dx.astype(x.dtype)), passed.astype(x.dtype))


def _input_gradient(passed: Array, standard: Array, scale: Array, sums: Arrays | None) -> Array:
    """`sums` are the gradients of weight and bias, if the moments are the input's own."""
    if sums:
        dweight, dbias = (_over(passed, each / _count(passed)) for each in sums)
        passed -= dbias + standard * dweight
    return passed * _over(passed, scale)


def _gradients_on_gpu(
    *arrays: Any, eps: float, activation: Activation | None, own_moments: bool
) -> Arrays:
    """Each pass reads its own `x`, and so computes again what it needs of the forward pass."""
    norm, upstream = _norm_and_upstream(arrays)
    x, witness = stored((norm.x, upstream.witness))
    upstream = upstream._replace(witness=witness)

    def passed_and_standard(x: Array) -> tuple[Array, Array]:
        again = norm._replace(x=x)
        return upstream.passed(again.normed(eps), activation), again.standard(eps)

    passed, standard = passed_and_standard(x)
    sums = reductions.sums((passed * standard, passed), range(x.ndim - 1))
    narrow = passed.astype(x.dtype)
    if witness is None:
        passed, standard = passed_and_standard(stored(x) if own_moments else x)
    else:  # The residual's gradient is stored anyway, and saves reading three arrays again.
        narrow, x = stored((narrow, x))
        passed, standard = widened(narrow), norm._replace(x=x).standard(eps)
    dx = _input_gradient(passed, standard, norm.scale(eps), sums if own_moments else None)
    return upstream.with_passed((*sums, dx.astype(x.dtype)), narrow)


def _native_gradients(*arrays: Any, own_moments: bool, **options: Any) -> Arrays:
    norm, upstream = _norm_and_upstream(arrays)
    passes = _two_passes if own_moments else _one_pass
    return passes(norm.for_library(), upstream, **options)


def _one_pass(norm: list[Any], upstream: Upstream, **options: Any) -> Arrays:
    outputs, store = upstream.outline(norm[0]), upstream.witness is not None
    dweight, dbias, *large = _sums("fixed_norm_gradient", norm, upstream, outputs, store, **options)
    return *sum_over_shards((dweight, dbias)), *large


def _two_passes(
    norm: list[Any], upstream: Upstream, *, eps: float, activation: Activation | None
) -> Arrays:
    x, has_residual = norm[0], upstream.witness is not None
    # Storing spares the second pass an exponential, but in half precision it would round twice.
    store = has_residual or (activation not in (None, relu) and x.dtype == jnp.float32)
    outputs = [x.shape[-1:], x.shape[-1:], *([x] if activation else [])]
    dweight, dbias, *through = _sums(
        "batch_norm_sums", norm, upstream, outputs, store, eps=eps, activation=activation
    )
    # Even unchanged, dy has to pass through the first call, or XLA would copy it for the second.
    dy, sums = through[0] if through else upstream.dy, sum_over_shards((dweight, dbias))
    (dx,) = library.call(
        "batch_norm_gradient",
        [*norm, dy, *sums],
        [x],
        in_place={len(norm): 0} if activation and not has_residual else {},
        eps=eps,
        activation=activation_name(None if store else activation),
        shards=shard_count(),
    )
    return upstream.with_passed((*sums, dx), dy)


def _sums(
    kernel: str, norm: list[Any], upstream: Upstream, outputs: Any, store: bool, **options: Any
) -> Sequence[Array]:
    # Behind an activation nothing else is likely to need dy, and writing over it spares the cache.
    over_dy = {len(norm): len(outputs) - 1} if options["activation"] else {}
    options["activation"] = activation_name(options["activation"])
    return library.call(
        kernel, [*norm, *upstream], outputs, in_place=over_dy, store=store, **options
    )


def _gradients_outline(*arrays: Any, **_: Any) -> Arrays:
    norm, upstream = _norm_and_upstream(arrays)
    return upstream.outline(norm.x)


_forward_kernel = Kernel(
    "batch_norm",
    plain_normalize,
    [CpuLibrary(_native_normalize, EVERY_FLOAT), *on_gpus(_normalize_on_gpu)],
    Split((0, 5), (0,), separable=True),
    lambda x, *_, **__: (x,),
)
_backward_kernel = Kernel(
    "batch_norm_grad",
    _gradients,
    [CpuLibrary(_native_gradients, EVERY_FLOAT), *on_gpus(_gradients_on_gpu)],
    Split((0, 5, 6, 7), (2, 3)),
    _gradients_outline,
)


def _forward(*inputs: Any, eps: float, activation: Activation | None, own_moments: bool) -> Any:
    norm, residual = _Norm(*inputs[:-1]), inputs[-1]
    (y,) = _forward_kernel(*norm, residual, eps=eps, activation=activation)
    results, witness = results_and_witness(y, residual, activation)
    return results, (norm, witness)


def _backward(
    saved: tuple[_Norm, Array | None], *cotangents: Array | None, **options: Any
) -> tuple[Array | None, ...]:
    norm, witness = saved
    upstream = Upstream.of(cotangents, witness)
    dweight, dbias, dx, *passed = _backward_kernel(*norm, *upstream, **options)
    dmean = dvar = None
    if not options["own_moments"]:
        weight, eps = 1 if norm.weight is None else norm.weight, options["eps"]
        dmean = -dbias * norm.scale(eps)
        dvar = -dweight * weight / (2 * (norm.var + eps))
    return dx, dmean, dvar, dweight, dbias, upstream.residual_gradient(passed)


normalize = with_backward("normalize", _forward, _backward)
"""`plain_normalize`, for a Python number `eps` and an activation that is in `FUSABLE`.

`own_moments` promises that mean and var are `batch_moments(x)`. Then dx includes what flows through
them, and they get no gradient of their own.
"""

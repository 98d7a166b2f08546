"""Normalisation of each vector along the last axis."""

import jax
import jax.numpy as jnp

from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.ops.kernels import layer_norm as kernels
from fluxlet.ops.per_channel import per_channel


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> jax.Array:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, with statistics over the last axis.

    `weight` and `bias` have shape `(features,)`. The variance is taken about the mean and in at
    least float32, so a large offset or half precision does not spoil it.

    Examples:
        >>> ops.layer_norm(np.array([[1000.0, 1002.0]]), eps=0).tolist()
        [[-1.0, 1.0]]
    """
    x = _checked_input("layer_norm", x)
    weight = per_channel("layer_norm", "weight", weight, x)
    bias = per_channel("layer_norm", "bias", bias, x)
    return _normalise(x, weight, bias, eps=eps, centre=True)


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, *, eps: float = 1e-6) -> jax.Array:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis; `weight` is `(features,)`."""
    x = _checked_input("rms_norm", x)
    return _normalise(x, per_channel("rms_norm", "weight", weight, x), None, eps=eps, centre=False)


def _normalise(
    x: jax.Array, weight: jax.Array | None, bias: jax.Array | None, *, eps: float, centre: bool
) -> jax.Array:
    if x.ndim == 1 or not isinstance(eps, int | float):
        return kernels.plain_layer_norm(x, weight, bias, eps=eps, centre=centre)[0]
    return kernels.layer_norm(x, weight, bias, eps=eps, centre=centre)[0]


def _checked_input(op: str, x: ArrayLike) -> jax.Array:
    x = as_array(x)
    if x.ndim == 0:
        raise ValueError(f"{op} expects an input of shape (..., features), but got a scalar")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{op} expects a floating-point input, but got {x.dtype}")
    return x

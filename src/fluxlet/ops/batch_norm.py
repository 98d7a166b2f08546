"""Batch normalisation."""

import numbers
from typing import Any

import jax

from fluxlet.core.types import ArrayLike
from fluxlet.ops.activations import Activation, relu
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.kernels.batch_norm import batch_moments, normalize, plain_normalize
from fluxlet.ops.per_channel import per_channel


def batch_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    eps: float = 1e-5,
    activation: Activation | None = None,
    return_stats: bool = False,
) -> Any:
    """`activation((x - mean) / sqrt(var + eps) * weight + bias)` for `x` of shape `(N, ..., C)`.

    Without `mean` and `var`, each channel's mean and biased variance are taken over all other
    axes, in at least float32. `return_stats` gives `(y, mean, var)`.

    >>> y, mean, var = ops.batch_norm(np.array([[4.0], [6.0]]), return_stats=True)
    >>> mean.tolist(), var.tolist()
    ([5.0], [1.0])
    """
    x = as_float(x)
    if x.ndim < 2:
        raise ValueError(f"batch_norm expects an input of shape (N, ..., C), but got {x.shape}")
    if (mean is None) != (var is None):
        raise ValueError("batch_norm needs both mean and var, or neither")
    given = {"weight": weight, "bias": bias, "mean": mean, "var": var}
    weight, bias, mean, var = (_wide_per_channel(x, *entry) for entry in given.items())
    own_moments, fused = mean is None, relu if activation is relu else None
    if own_moments:
        mean, var = batch_moments(x)
    inputs = x, mean, var, weight, bias, None
    if not isinstance(eps, numbers.Real):
        (y,) = plain_normalize(*inputs, eps=eps, activation=fused)
    else:
        (y,) = normalize(*inputs, eps=float(eps), activation=fused, own_moments=own_moments)
    y = y if activation is fused else activation(y)  # type: ignore[misc]
    return (y, mean, var) if return_stats else y


def _wide_per_channel(x: jax.Array, name: str, values: ArrayLike | None) -> jax.Array | None:
    checked = per_channel("batch_norm", name, values, x)
    return None if checked is None else widened(checked)

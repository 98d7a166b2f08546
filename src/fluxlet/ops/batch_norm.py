"""Batch normalisation."""

from collections.abc import Callable
from typing import Any

import jax

from fluxlet.ops.activations import relu
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.kernels.batch_norm import normalize, normalize_batch, plain_normalize_batch


def batch_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    mean: Any = None,
    var: Any = None,
    eps: float = 1e-5,
    activation: Callable[[jax.Array], jax.Array] | None = None,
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
    weight, bias, mean, var = (_per_channel(x, *entry) for entry in given.items())
    fused = activation is relu
    if mean is not None:
        y = normalize(x, mean, var, weight, bias, eps=eps, relu=fused)
    elif isinstance(eps, jax.Array):
        y, mean, var = plain_normalize_batch(x, weight, bias, eps=eps, relu=fused)
    else:
        y, mean, var = normalize_batch(x, weight, bias, eps=float(eps), relu=fused)
    y = y if activation is None or fused else activation(y)
    return (y, mean, var) if return_stats else y


def _per_channel(x: jax.Array, name: str, value: Any) -> Any:
    if value is None:
        return None
    array = widened(value)
    if array.shape == x.shape[-1:]:
        return array
    channels_first = array.shape == x.shape[1:2]
    repair = "; it looks channels-first, so try jnp.moveaxis(x, 1, -1)" if channels_first else ""
    raise ValueError(
        f"batch_norm expects {name} of shape {x.shape[-1:]} for an input of shape {x.shape}, "
        f"but got {array.shape}{repair}"
    )

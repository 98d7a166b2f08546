"""Group normalisation."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.dtypes import as_float, widened


def _per_channel(name: str, values: Any, x: jax.Array) -> jax.Array:
    values = widened(values)
    if values.shape != x.shape[-1:]:
        raise ValueError(f"group_norm's {name} must have shape {x.shape[-1:]}; got {values.shape}.")
    return jnp.broadcast_to(values, x.shape)


def group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, *, eps: float = 1e-5
) -> jax.Array:
    """Standardises each example of `(N, *spatial, C)` over space and each group of channels.

    `weight` and `bias`, of shape `(C,)`, then scale and shift the result.
    """
    x = as_float(x)
    if x.ndim < 2 or groups < 1 or x.shape[-1] % groups:
        raise ValueError(
            f"group_norm expects (N, *spatial, C) with C a multiple of groups={groups}; "
            f"got {x.shape}."
        )
    grouped = widened(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    axes = (*range(1, x.ndim - 1), x.ndim)
    centred = grouped - grouped.mean(axes, keepdims=True)
    variance = jnp.square(centred).mean(axes, keepdims=True)
    y = (centred * jax.lax.rsqrt(variance + eps)).reshape(x.shape)
    if weight is not None:
        y *= _per_channel("weight", weight, x)
    if bias is not None:
        y += _per_channel("bias", bias, x)
    return y.astype(x.dtype)

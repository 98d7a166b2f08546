"""Group normalisation."""

import jax

from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float
from fluxlet.ops.kernels import group_norm as kernels
from fluxlet.ops.per_channel import per_channel


def group_norm(
    x: ArrayLike,
    groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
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
    weight = per_channel("group_norm", "weight", weight, x)
    bias = per_channel("group_norm", "bias", bias, x)
    inputs = x, weight, bias, None
    if x.ndim == 2 or not isinstance(eps, int | float):
        return kernels.plain_group_norm(*inputs, groups=groups, eps=eps, activation=None)[0]
    return kernels.group_norm(*inputs, groups=int(groups), eps=float(eps), activation=None)[0]

"""The affine map of a dense layer."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import Transposed, as_array
from fluxlet.core.types import ArrayLike
from fluxlet.ops.activations import Activation, if_fusable
from fluxlet.ops.kernels import dense as kernels


def dense(
    x: ArrayLike, w: Any, b: ArrayLike | None = None, activation: Activation | None = None
) -> jax.Array:
    """`activation(x @ w + b)` for `x` of shape `(..., in)`, `w` `(in, out)` and `b` `(out,)`.

    A weight given as the view `param.T` is used where it lies, with no transposed copy.
    """
    transposed = isinstance(w, Transposed)
    x, w = as_array(x), as_array(w.base if transposed else w)
    b = None if b is None else as_array(b)
    _check_shapes(x, w.shape[::-1] if transposed else w.shape, b)
    dtype = jnp.result_type(*(array for array in (x, w, b) if array is not None))
    if jnp.issubdtype(dtype, jnp.floating) and x.ndim > 1:
        fused = if_fusable(activation)
        x, w, b = x.astype(dtype), w.astype(dtype), None if b is None else b.astype(dtype)
        (y,) = kernels.dense(x, w, b, transposed=transposed, activation=fused)
    else:
        fused, y = None, kernels.affine(x, w, b, transposed=transposed)
    return y if activation is None or activation is fused else activation(y)


def _check_shapes(x: jax.Array, w_shape: tuple[int, ...], b: jax.Array | None) -> None:
    if len(w_shape) != 2:
        raise ValueError(f"dense expects a weight of shape (in, out), but got {w_shape}")
    if x.shape[-1:] != w_shape[:1]:
        raise ValueError(
            f"dense expects an input of shape (..., {w_shape[0]}) for a weight of shape "
            f"{w_shape}, but got {x.shape}; features go last"
        )
    if b is not None and b.shape != w_shape[1:]:
        raise ValueError(f"dense expects a bias of shape {w_shape[1:]}, but got {b.shape}")

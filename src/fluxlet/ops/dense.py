"""The affine map of a dense layer."""

from collections.abc import Callable
from typing import Any

import jax

from fluxlet.core import as_array


def dense(
    x: Any, w: Any, b: Any = None, activation: Callable[[jax.Array], jax.Array] | None = None
) -> jax.Array:
    """`activation(x @ w + b)` for `x` of shape `(..., in)`, `w` `(in, out)` and `b` `(out,)`."""
    x, w = as_array(x), as_array(w)
    b = None if b is None else as_array(b)
    _check_shapes(x, w, b)
    y = _affine(x, w, b)
    return y if activation is None else activation(y)


def _affine(x: jax.Array, w: jax.Array, b: jax.Array | None) -> jax.Array:
    y = x @ w
    return y if b is None else y + jax.lax.broadcast_to_rank(b, y.ndim)


def _check_shapes(x: jax.Array, w: jax.Array, b: jax.Array | None) -> None:
    if w.ndim != 2:
        raise ValueError(f"dense expects a weight of shape (in, out), but got {w.shape}")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"dense expects an input of shape (..., {w.shape[0]}) for a weight of shape "
            f"{w.shape}, but got {x.shape}; features go last"
        )
    if b is not None and b.shape != w.shape[1:]:
        raise ValueError(f"dense expects a bias of shape {w.shape[1:]}, but got {b.shape}")

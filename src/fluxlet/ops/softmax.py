"""Softmax, log-softmax and their gradients."""

from functools import partial

import jax
import jax.numpy as jnp

from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float, widened

Axis = int | tuple[int, ...]


def _shifted(x: jax.Array, axis: Axis) -> jax.Array:
    """`x` less its maximum. Entries of +inf become 0, so that they share the probability."""
    peak = jnp.max(x, axis, keepdims=True, initial=-jnp.inf)
    return jnp.where(x == jnp.inf, 0, x - peak)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _softmax(x: jax.Array, axis: Axis, fast: bool) -> jax.Array:
    weights = jnp.exp(x if fast else _shifted(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def _times_jacobian(t: jax.Array, y: jax.Array, axis: Axis) -> jax.Array:
    # Softmax's Jacobian is symmetric, so this serves forward and reverse mode alike.
    return y * (t - (y * t).sum(axis, keepdims=True))


@_softmax.defjvp
def _softmax_jvp(axis: Axis, fast: bool, primals: tuple, tangents: tuple) -> tuple:
    y = _softmax(primals[0], axis, fast)
    return y, _times_jacobian(tangents[0], y, axis)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _log_softmax(x: jax.Array, axis: Axis, fast: bool) -> jax.Array:
    x = x if fast else _shifted(x, axis)
    return x - jnp.log(jnp.exp(x).sum(axis, keepdims=True))


@_log_softmax.defjvp
def _log_softmax_jvp(axis: Axis, fast: bool, primals: tuple, tangents: tuple) -> tuple:
    y, (t,) = _log_softmax(primals[0], axis, fast), tangents
    return y, t - (jnp.exp(y) * t).sum(axis, keepdims=True)


def softmax(x: ArrayLike, axis: Axis = -1, *, fast: bool = False) -> jax.Array:
    """`exp(x) / sum(exp(x))` along `axis`.

    An entry of -inf has probability 0, entries of +inf share probability 1, and a row that is all
    -inf gives NaN. `fast` skips the shift by the maximum, so it overflows past about 88 in float32.

    >>> ops.softmax(np.array([1.0, 1.0, -np.inf])).tolist()
    [0.5, 0.5, 0.0]
    """
    x = as_float(x)
    return _softmax(widened(x), axis, fast).astype(x.dtype)


def log_softmax(x: ArrayLike, axis: Axis = -1, *, fast: bool = False) -> jax.Array:
    """`log(softmax(x))`, without underflow."""
    x = as_float(x)
    return _log_softmax(widened(x), axis, fast).astype(x.dtype)


def _cotangent(dy: ArrayLike, x: jax.Array) -> jax.Array:
    dy = widened(dy)
    if dy.shape != x.shape:
        raise ValueError(f"dy must have x's shape {x.shape}; got {dy.shape}.")
    return dy


def softmax_grad(dy: ArrayLike, x: ArrayLike, axis: Axis = -1, *, fast: bool = False) -> jax.Array:
    """The gradient of `sum(dy * softmax(x))` for `x`."""
    x = as_float(x)
    y = _softmax(widened(x), axis, fast)
    return _times_jacobian(_cotangent(dy, x), y, axis).astype(x.dtype)


def log_softmax_grad(
    dy: ArrayLike, x: ArrayLike, axis: Axis = -1, *, fast: bool = False
) -> jax.Array:
    """The gradient of `sum(dy * log_softmax(x))` for `x`."""
    x = as_float(x)
    dy = _cotangent(dy, x)
    return (dy - _softmax(widened(x), axis, fast) * dy.sum(axis, keepdims=True)).astype(x.dtype)

"""Encodings of a token's position."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core import as_array
from fluxlet.nn._layer import Layer
from fluxlet.ops.dtypes import as_float, widened


class SinusoidalPositions(Layer):
    """Adds the Transformer's fixed table to `(N, T, features)`.

    Features `2i` and `2i + 1` get the sine and cosine of `position / base**(2i / features)`.
    `offset` is the first position: a number, or one for each example.

    >>> nn.SinusoidalPositions()(np.zeros((1, 1, 4))).tolist()
    [[[0.0, 1.0, 0.0, 1.0]]]
    """

    def __init__(self, base: float = 10_000.0) -> None:
        self.base = _checked_base(base)

    def __call__(self, x: Any, offset: Any = 0) -> jax.Array:
        x = as_float(x)
        if x.ndim != 3:
            raise ValueError(f"Expected an input of shape (N, T, features); got {x.shape}.")
        angles = _angles(widened(x), offset, self.base)
        table = _interleave(jnp.sin(angles), jnp.cos(angles))[..., : x.shape[-1]]
        return (widened(x) + table).astype(x.dtype)


class RotaryPositions(Layer):
    """Turns pairs of features of `(N, T, heads, d)` by `position / base**(2i / d)`.

    The product of a query and a key then depends only on how far apart they are. Feature `i` pairs
    with `i + d / 2`, as in Hugging Face's Llama, or with its neighbour if `interleaved`. `offset`
    is the first position: a number, or one for each example.
    """

    def __init__(self, base: float = 10_000.0, *, interleaved: bool = False) -> None:
        self.base, self.interleaved = _checked_base(base), interleaved

    def __call__(self, x: Any, offset: Any = 0) -> jax.Array:
        x = as_float(x)
        if x.ndim != 4 or x.shape[-1] % 2:
            raise ValueError(f"Expected an input of shape (N, T, heads, d), d even; got {x.shape}.")
        wide = widened(x)
        angles = _angles(wide, offset, self.base)[:, :, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        a, b = (wide[..., ::2], wide[..., 1::2]) if self.interleaved else jnp.split(wide, 2, -1)
        turned = a * cos - b * sin, a * sin + b * cos
        y = _interleave(*turned) if self.interleaved else jnp.concatenate(turned, -1)
        return y.astype(x.dtype)


def _checked_base(base: float) -> float:
    if not base > 0:
        raise ValueError(f"The base of the wavelengths must be positive; got {base}.")
    return base


def _angles(x: jax.Array, offset: Any, base: float) -> jax.Array:
    """`(N or 1, T, pairs)`, in the type of `x`."""
    offset, size = as_array(offset), x.shape[-1]
    if offset.shape not in ((), x.shape[:1]):
        raise ValueError(f"Expected an offset of shape () or {x.shape[:1]}; got {offset.shape}.")
    positions = offset.reshape(-1, 1).astype(x.dtype) + jnp.arange(x.shape[1], dtype=x.dtype)[None]
    rates = base ** -jnp.asarray(np.arange(0, size, 2) / size, x.dtype)
    return positions[..., None] * rates[None, None]


def _interleave(even: jax.Array, odd: jax.Array) -> jax.Array:
    return jnp.stack([even, odd], -1).reshape(*even.shape[:-1], 2 * even.shape[-1])

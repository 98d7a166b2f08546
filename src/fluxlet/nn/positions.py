"""Encodings of a token's position."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.nn._layer import Layer
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.kernels.fusion_barrier import keep_table


class SinusoidalPositions(Layer):
    """Adds the Transformer's fixed table to `(N, T, features)`.

    Features `2i` and `2i + 1` get the sine and cosine of `position / base**(2i / features)`.
    `offset` is the first position: a number, or one for each example. `positions`, `(N, T)` or
    `(T,)`, gives each token its own.

    >>> nn.SinusoidalPositions()(np.zeros((1, 1, 4))).tolist()
    [[[0.0, 1.0, 0.0, 1.0]]]
    """

    def __init__(self, base: float = 10_000.0) -> None:
        self.base = _checked_base(base)

    def __call__(
        self, x: ArrayLike, offset: ArrayLike = 0, *, positions: ArrayLike | None = None
    ) -> jax.Array:
        x = as_float(x)
        if x.ndim != 3:
            raise ValueError(f"Expected an input of shape (N, T, features); got {x.shape}.")
        wide = widened(x)
        angles = _angles(wide, offset, positions, _geometric(self.base, wide))
        table = _interleave(jnp.sin(angles), jnp.cos(angles))[..., : x.shape[-1]]
        return (wide + table).astype(x.dtype)


class RotaryPositions(Layer):
    """Turns pairs of features of `(N, T, heads, d)` by `position / base**(2i / d)`.

    The product of a query and a key then depends only on how far apart they are. Feature `i` pairs
    with `i + d / 2`, as in Hugging Face's Llama, or with its neighbour if `interleaved`.
    `frequencies`, `d / 2` angles for each step of position, replace those that `base` gives.
    `offset` and `positions` are as for `SinusoidalPositions`.
    """

    frequencies: tuple[float, ...] | None = None  # For pickles that lack it.

    def __init__(
        self,
        base: float = 10_000.0,
        *,
        interleaved: bool = False,
        frequencies: Sequence[float] | np.ndarray | None = None,
    ) -> None:
        self.base, self.interleaved = _checked_base(base), interleaved
        self.frequencies = None if frequencies is None else _checked_frequencies(frequencies)

    def __call__(
        self, x: ArrayLike, offset: ArrayLike = 0, *, positions: ArrayLike | None = None
    ) -> jax.Array:
        x = as_float(x)
        if x.ndim != 4 or x.shape[-1] % 2:
            raise ValueError(f"Expected an input of shape (N, T, heads, d), d even; got {x.shape}.")
        wide = widened(x)
        angles = _angles(wide, offset, positions, self._rates(wide))[:, :, None]
        # XLA would otherwise take each sine again for every head and example.
        cos, sin = keep_table(jnp.cos(angles), over=x), keep_table(jnp.sin(angles), over=x)
        a, b = (wide[..., ::2], wide[..., 1::2]) if self.interleaved else jnp.split(wide, 2, -1)
        turned = a * cos - b * sin, a * sin + b * cos
        y = _interleave(*turned) if self.interleaved else jnp.concatenate(turned, -1)
        return y.astype(x.dtype)

    def _rates(self, x: jax.Array) -> jax.Array:
        if self.frequencies is None:
            return _geometric(self.base, x)
        if 2 * len(self.frequencies) != x.shape[-1]:
            raise ValueError(
                f"Expected two features for each of the {len(self.frequencies)} frequencies; "
                f"got {x.shape}."
            )
        return jnp.asarray(self.frequencies, x.dtype)


def _checked_base(base: float) -> float:
    if not base > 0:
        raise ValueError(f"The base of the wavelengths must be positive; got {base}.")
    return base


def _checked_frequencies(frequencies: Sequence[float] | np.ndarray) -> tuple[float, ...]:
    """`frequencies` as Python's floats, which no cast of the model rounds."""
    numbers = np.asarray(frequencies, np.float64)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise ValueError(f"Expected one finite frequency for each pair of features; got {numbers}.")
    return tuple(numbers.tolist())


def _geometric(base: float, x: jax.Array) -> jax.Array:
    return base ** -jnp.asarray(np.arange(0, x.shape[-1], 2) / x.shape[-1], x.dtype)


def _angles(
    x: jax.Array, offset: ArrayLike, positions: ArrayLike | None, rates: jax.Array
) -> jax.Array:
    """`(N or 1, T, pairs)`, in the type of `x`."""
    offset, (batch, length) = as_array(offset), x.shape[:2]
    if offset.shape not in ((), (batch,)):
        raise ValueError(f"Expected an offset of shape () or {(batch,)}; got {offset.shape}.")
    steps = jnp.arange(length) if positions is None else as_array(positions)
    if steps.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"Expected positions of shape {(batch, length)} or {(length,)}; got {steps.shape}."
        )
    steps = offset.reshape(-1, 1).astype(x.dtype) + jnp.atleast_2d(steps).astype(x.dtype)
    return steps[..., None] * rates[None, None]


def _interleave(even: jax.Array, odd: jax.Array) -> jax.Array:
    return jnp.stack([even, odd], -1).reshape(*even.shape[:-1], 2 * even.shape[-1])

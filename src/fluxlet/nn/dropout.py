"""Layers that drop entries at random while training, and do nothing otherwise."""

from collections.abc import Sequence
from typing import Any

import jax

from fluxlet.core import RandomStream
from fluxlet.core.types import ArrayLike
from fluxlet.nn._layer import Layer
from fluxlet.ops.activations import SELU_SATURATION
from fluxlet.ops.dropout import checked_probability, dropout, keep_mask
from fluxlet.ops.dtypes import as_float, widened


class Dropout(Layer):
    """Zeroes each entry with probability `p` and divides the rest by `1 - p`.

    The mask is constant along `shared_axes`: `(1, 2)` drops whole channels of images.

    >>> nn.Dropout(1.0)(np.ones(2)).tolist(), fl.trainmode(nn.Dropout(1.0))(np.ones(2)).tolist()
    ([1.0, 1.0], [0.0, 0.0])
    """

    def __init__(self, p: float = 0.5, *, shared_axes: int | Sequence[int] = ()) -> None:
        self.p, self.shared_axes = checked_probability(p), shared_axes
        self.random = RandomStream()

    def __call__(self, x: ArrayLike) -> jax.Array:
        return dropped_by(self, x, self.p, self.shared_axes)


class DropPath(Layer):
    """Zeroes whole examples with probability `p`, and divides the rest by `1 - p`.

    At the end of a residual branch, this is stochastic depth.

    >>> block = nn.SkipConnection(nn.Chain(nn.Dense(2, 2), nn.DropPath(1.0)))
    >>> fl.trainmode(block)(np.ones((1, 2))).tolist()
    [[1.0, 1.0]]
    """

    def __init__(self, p: float) -> None:
        self.p = checked_probability(p)
        self.random = RandomStream()

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = as_float(x)
        return dropped_by(self, x, self.p, tuple(range(1, x.ndim)))


class AlphaDropout(Layer):
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1.

    A dropped entry takes SELU's lowest value, and the whole is then scaled and shifted.
    """

    def __init__(self, p: float = 0.5) -> None:
        self.p = checked_probability(p)
        self.random = RandomStream()

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, p = as_float(x), checked_probability(self.p)
        if not self.training:
            return x
        wide = widened(x)
        keep = keep_mask(self.random.next_key(), x.shape, p).astype(wide.dtype)
        variance = (1 - p) * (1 + p * SELU_SATURATION**2)
        centred = wide * keep + SELU_SATURATION * (1 - keep - p)
        return (centred * (variance + (p == 1)) ** -0.5).astype(x.dtype)


def dropped_by(
    layer: Any, x: ArrayLike, p: float, shared_axes: int | Sequence[int] = ()
) -> jax.Array:
    """Dropout in the mode of `layer`, with a mask from its `random`."""
    drops = p != 0 and layer.training
    key = layer.random.next_key() if drops else None
    return dropout(x, p, training=drops, shared_axes=shared_axes, key=key)

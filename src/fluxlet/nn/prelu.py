"""A rectifier that learns its slope."""

import numbers

import jax
import numpy as np

from fluxlet._checks import checked_size
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import check_last_axes
from fluxlet.nn._layer import Init, InputSize, Sized, in_type_of, parameter
from fluxlet.ops.activations import leaky_relu
from fluxlet.ops.dtypes import widened


class PReLU(Sized):
    """`x` above 0, else `weight * x`, with one slope for all entries or one for each channel.

    `init` is the first slope, or as in `Dense`.

    >>> nn.PReLU()(np.array([-2.0, 3.0])).tolist()
    [-0.5, 3.0]
    """

    def __init__(self, channels: InputSize = 1, *, init: Init = 0.25) -> None:
        self.channels = checked_size(self, "channels", channels, inferable=True)
        self._build_or_wait(self.channels, init=init)

    def _build(self, channels: int, init: Init) -> None:
        self.channels = channels
        start = np.full(channels, init, np.float32) if isinstance(init, numbers.Real) else init
        self.weight = parameter(self, "init", start, (channels,))

    def __call__(self, x: ArrayLike) -> jax.Array:
        x, slopes = in_type_of(self.weight, x), widened(self.weight)
        if slopes.size == 1:
            return leaky_relu(x, slopes.reshape(()))
        check_last_axes(x, slopes.shape)
        return leaky_relu(x, jax.lax.broadcast_to_rank(slopes, x.ndim))

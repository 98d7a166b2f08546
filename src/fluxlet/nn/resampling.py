"""Layers that enlarge the spatial axes of `(N, *spatial, C)`."""

from collections.abc import Sequence

import jax

from fluxlet._checks import checked_size
from fluxlet.core.types import ArrayLike
from fluxlet.nn._layer import Layer
from fluxlet.ops.resampling import Scale, check_upsampling, pixel_shuffle, upsample


class Upsample(Layer):
    """Resizes by `scale` or to `size`, with the options of `ops.upsample`.

    >>> nn.Upsample(2, mode="linear")(np.ones((1, 3, 4, 5))).shape
    (1, 6, 8, 5)
    """

    def __init__(
        self,
        scale: Scale | None = None,
        *,
        size: int | Sequence[int] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        check_upsampling(scale, size, mode, align_corners)
        self.scale, self.size, self.mode, self.align_corners = scale, size, mode, align_corners

    def __call__(self, x: ArrayLike) -> jax.Array:
        return upsample(
            x, self.scale, size=self.size, mode=self.mode, align_corners=self.align_corners
        )


class PixelShuffle(Layer):
    """Moves channels into space: `(N, H, W, C * factor**2)` to `(N, H * factor, W * factor, C)`."""

    def __init__(self, factor: int) -> None:
        self.factor = checked_size(self, "factor", factor)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return pixel_shuffle(x, self.factor)

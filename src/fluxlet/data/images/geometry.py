"""Transforms that move pixels: resizing, cropping and flipping."""

import math
from collections.abc import Sequence

import numpy as np

from fluxlet._checks import checked_count
from fluxlet.data.images.options import (
    checked_filter,
    checked_number,
    checked_range,
    checked_sides,
)
from fluxlet.data.images.pipeline import Function, Transform
from fluxlet.data.images.pixels import FILTERS, Picture, Size, pillow, resized_size, size_of
from fluxlet.data.randomness import batch_rng

_TRIES = 10  # To draw a box that fits, as in torchvision.


def resize(size: int | Size, *, interpolation: str = "bilinear") -> Function:
    """Resizes to `(height, width)`, with antialiasing. One number is the shorter side.

    `interpolation` is `"nearest"`, `"box"`, `"bilinear"`, `"hamming"`, `"bicubic"` or `"lanczos"`.

    ```pycon
    >>> data.images.resize(4)(np.zeros((8, 12, 3))).shape
    (4, 6, 3)

    ```
    """
    sides = checked_sides(size)
    size = sides if isinstance(size, Sequence) else sides[0]
    return Transform("resize", _resized, size=size, interpolation=checked_filter(interpolation))


def center_crop(size: int | Size) -> Function:
    """Cuts out the middle. A smaller image gets a black border."""
    return Transform("center_crop", _center_crop, size=checked_sides(size))


def random_crop(size: int | Size, padding: int = 0) -> Function:
    """Cuts out a random part, after adding `padding` black pixels on every side."""
    padding = checked_count(padding, "padding", least=0)
    return Transform("random_crop", _random_crop, size=checked_sides(size), padding=padding)


def random_resized_crop(
    size: int | Size,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (0.75, 4 / 3),
    *,
    interpolation: str = "bilinear",
) -> Function:
    """Cuts out a random part, and resizes it to `size`.

    Args:
        size: Of the result.
        scale: The least and the most of the image's area that the part covers.
        ratio: The least and the most of its width over its height.
        interpolation: As for `resize`.
    """
    return Transform(
        "random_resized_crop",
        _random_resized_crop,
        size=checked_sides(size),
        scale=checked_range(scale, "scale"),
        ratio=checked_range(ratio, "ratio", least=1e-6),
        interpolation=checked_filter(interpolation),
    )


def flip(p: float = 0.5, *, vertical: bool = False) -> Function:
    """With probability `p`, swaps left and right; or top and bottom, if `vertical`."""
    return Transform("flip", _flip, p=checked_number(p, "p", most=1), vertical=bool(vertical))


def _resized(picture: Picture, size: Size | int, interpolation: str) -> Picture:
    sides, resample = resized_size(picture, size)[::-1], FILTERS[interpolation]
    if not isinstance(picture, np.ndarray):
        return picture.resize(sides, resample)
    channels = (pillow().fromarray(channel) for channel in picture.transpose(2, 0, 1))
    resized = np.stack([np.asarray(c.resize(sides, resample)) for c in channels], axis=2)
    return resized.clip(min(picture.min(), 0), max(picture.max(), 1))  # Sharp filters overshoot.


def _cropped(picture: Picture, top: int, left: int, height: int, width: int) -> Picture:
    """The part in this box, which is black where it crosses an edge."""
    if not isinstance(picture, np.ndarray):
        return picture.crop((left, top, left + width, top + height))
    inside = picture[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    result = np.zeros((height, width, picture.shape[2]), np.float32)
    result[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return result


def _center_crop(picture: Picture, size: Size) -> Picture:
    margins = (has - wanted for has, wanted in zip(size_of(picture), size, strict=True))
    top, left = (round(m / 2) if m > 0 else -(-m // 2) for m in margins)  # As torchvision halves.
    return _cropped(picture, top, left, *size)


def _random_crop(picture: Picture, size: Size, padding: int) -> Picture:
    height, width = size_of(picture)
    spare = height + 2 * padding - size[0], width + 2 * padding - size[1]
    if min(spare) < 0:
        raise ValueError(
            f"Cannot cut {size} from an image of {(height, width)} with a padding of {padding}. "
            "Resize it first."
        )
    top, left = (int(batch_rng().integers(room + 1)) - padding for room in spare)
    return _cropped(picture, top, left, *size)


def _random_resized_crop(
    picture: Picture,
    size: Size,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    interpolation: str,
) -> Picture:
    box = _random_box(*size_of(picture), scale, ratio)
    return _resized(_cropped(picture, *box), size, interpolation)


def _random_box(
    height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[int, int, int, int]:
    """Its top, left, height and width. If none fits, the largest in the middle."""
    random = batch_rng()
    for _ in range(_TRIES):
        area = height * width * random.uniform(*scale)
        aspect = math.exp(random.uniform(math.log(ratio[0]), math.log(ratio[1])))
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return int(random.integers(height - h + 1)), int(random.integers(width - w + 1)), h, w
    h = min(height, max(round(width / ratio[0]), 1))
    w = min(width, max(round(height * ratio[1]), 1))
    return (height - h) // 2, (width - w) // 2, h, w


def _flip(picture: Picture, p: float, vertical: bool) -> Picture:
    if batch_rng().random() >= p:
        return picture
    if isinstance(picture, np.ndarray):
        return np.flip(picture, 0 if vertical else 1)
    ways = pillow().Transpose
    return picture.transpose(ways.FLIP_TOP_BOTTOM if vertical else ways.FLIP_LEFT_RIGHT)

"""Turning pictures into a model's input, as its own files prescribe."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fluxlet.core.types import ArrayLike
from fluxlet.data.images.pixels import as_pillow, resized_size
from fluxlet.models.pretrained import Pretrained
from fluxlet.models.vision.recipes import Recipe, recipe_of

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB"}


class ImageModel(Pretrained):
    """A model that reads normalised images, `(N, H, W, channels)`."""

    _channels: int = 3
    head: Any

    def features(self, images: ArrayLike) -> jax.Array:
        raise NotImplementedError

    def _summary(self, x: jax.Array) -> jax.Array:
        """What the head takes of the features."""
        return x

    def __call__(self, images: ArrayLike) -> jax.Array:
        x = self.features(images)
        return x if self.head is None else self.head(self._summary(x))

    def preprocess(self, examples: Iterable[Any]) -> dict[str, np.ndarray]:
        """The model's argument `images`: resized, cropped and normalised as for its evaluation.

        Args:
            examples: Pillow images of any mode and size, which are turned upright. Or arrays,
                `(H, W)` or `(H, W, channels)`, of integers from 0 to 255 or floats from 0 to 1.
        """
        if self._files is None:
            raise ValueError("Only a model from fl.models.load knows how to prepare its images.")
        recipe, channels = self._files.derived(recipe_of), self._channels
        if channels not in _MODES or max(len(recipe.mean), len(recipe.deviation)) > channels:
            raise ValueError(
                f"preprocess makes grey or RGB images, with a mean for each channel; the model "
                f"takes {channels} channels, and its files give the mean {recipe.mean}."
            )
        pixels = [
            _fitted(as_pillow(e).convert(_MODES[channels]), recipe) for e in _listed(examples)
        ]
        if len(shapes := {array.shape for array in pixels}) > 1:
            raise ValueError(f"The model's files leave images of several shapes: {sorted(shapes)}.")
        images = np.stack(pixels).reshape(len(pixels), *pixels[0].shape[:2], channels)
        mean, deviation = (np.array(m, np.float32) for m in (recipe.mean, recipe.deviation))
        return {"images": (images.astype(np.float32) * recipe.scale - mean) / deviation}


def _listed(examples: Iterable[Any]) -> list[Any]:
    shape: tuple[int, ...] = getattr(examples, "shape", ())
    is_one_image = len(shape) == 3 and shape[-1] <= 4
    if is_one_image or not isinstance(examples, Iterable) or not (examples := list(examples)):
        raise TypeError("preprocess expects a list of one or more images; write [image].")
    return examples


def _fitted(image: "Image", recipe: Recipe) -> np.ndarray:
    if recipe.size is not None:
        image = image.resize(resized_size(image, recipe.size)[::-1], recipe.resample)
    for height, width in recipe.crops:
        margins = image.width - width, image.height - height
        left, top = (round(m / 2) if recipe.rounds_to_even else m // 2 for m in margins)
        image = image.crop((left, top, left + width, top + height))  # Black, beyond the edges.
    return np.asarray(image)

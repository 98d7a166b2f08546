"""Turning pictures into a model's input, as its own files prescribe."""

import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from fluxlet.models.pretrained import Pretrained
from fluxlet.models.vision.recipes import Recipe, Size, recipe_of

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB"}
_MOST_PIXELS = 2**27  # Of a resized image. A thin strip grows long when its short side is enlarged.


class ImageModel(Pretrained):
    """A model that reads normalised images, `(N, H, W, channels)`."""

    _channels: int = 3
    head: Any

    def features(self, images: Any) -> jax.Array:
        raise NotImplementedError

    def _summary(self, x: jax.Array) -> jax.Array:
        """What the head takes of the features."""
        return x

    def __call__(self, images: Any) -> jax.Array:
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
        pixels = [_fitted(_picture(e).convert(_MODES[channels]), recipe) for e in _listed(examples)]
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


def _picture(example: Any) -> "Image":
    """An upright, opaque image of 8 bits a channel. What is transparent becomes white."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ImportError("Images need Pillow, which Fluxlet's `images` extra installs.") from None
    if not isinstance(example, Image.Image):
        image = Image.fromarray(_as_bytes(example))
    elif (image := ImageOps.exif_transpose(example)).mode.startswith("I;16"):
        image = Image.fromarray(_as_bytes(np.asarray(image) / 65_535))
    elif image.mode in ("I", "F"):  # Pillow's own conversion would clip them.
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _as_bytes(example: Any) -> np.ndarray:
    if not hasattr(example, "__array__"):
        raise TypeError(
            f"preprocess expects Pillow images or arrays; got {reprlib.repr(example)}. "
            "PIL.Image.open reads a file."
        )
    array = np.asarray(example)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(
            f"Expected an image of shape (H, W), or (H, W, 1, 3 or 4 channels); got {array.shape}."
        )
    white = 255 if array.dtype.kind in "iu" else 1
    shades = array.astype(np.float32) * (255 / white)
    # Half a shade of slack, for floats that were rounded on their way here.
    if not (shades.min() > -0.5 and shades.max() < 255.5):
        raise ValueError(
            "Expected pixels that are integers from 0 to 255, or floats from 0 to 1; got "
            f"{array.dtype} from {array.min()} to {array.max()}."
        )
    return shades.round().astype(np.uint8).squeeze(2 if array.shape[2:] == (1,) else ())


def _fitted(image: "Image", recipe: Recipe) -> np.ndarray:
    if recipe.size is not None:
        image = image.resize(_new_size(image, recipe.size)[::-1], recipe.resample)
    for height, width in recipe.crops:
        margins = image.width - width, image.height - height
        left, top = (round(m / 2) if recipe.rounds_to_even else m // 2 for m in margins)
        image = image.crop((left, top, left + width, top + height))  # Black, beyond the edges.
    return np.asarray(image)


def _new_size(image: "Image", size: Size | int) -> Size:
    if not isinstance(size, int):
        return size
    short, long = sorted(image.size)
    if size * size * long > _MOST_PIXELS * short:
        raise ValueError(
            f"An image of {image.width}x{image.height} is too thin to resize; crop it."
        )
    return size * image.height // short, size * image.width // short

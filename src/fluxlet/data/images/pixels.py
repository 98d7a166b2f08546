"""Images as Pillow holds them and as arrays, and reading them from files."""

import reprlib
import struct
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "Image | np.ndarray"
"""An RGB Pillow image, which is the quicker to work on, or else float32 `(H, W, channels)`."""

Size: TypeAlias = tuple[int, int]
"""A height and a width."""

FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
"""Pillow's number for each."""

_ORIENTATION = 0x0112  # The EXIF tag, and what each of its values asks for.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_MOST_PIXELS = 2**27  # Of a resized image. A thin strip grows long when its short side is enlarged.


def pillow() -> ModuleType:
    """`PIL.Image`, which is optional."""
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("Images need Pillow, which Fluxlet's `images` extra installs.") from None
    return Image


def is_pillow(value: object) -> bool:
    return not isinstance(value, np.ndarray) and isinstance(value, pillow().Image)


def read(path: str) -> Picture:
    """The first frame of the file at `path`, as `as_picture` gives it."""
    library = pillow()
    with open(path, "rb") as file:
        try:
            image = library.open(file)  # Only the header.
            if (most := library.MAX_IMAGE_PIXELS) and image.width * image.height > most:
                raise library.DecompressionBombError
            return as_picture(image)
        except (library.DecompressionBombError, library.DecompressionBombWarning):
            raise ValueError(
                f"{path} has more than {library.MAX_IMAGE_PIXELS:,} pixels. Shrink it, or raise "
                "PIL.Image.MAX_IMAGE_PIXELS."
            ) from None
        except library.UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or no image. Replace or remove it.") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise ValueError(f"Cannot read the image {path}: {error}") from error


def as_picture(value: Any) -> Picture:
    """A Pillow image upright, opaque and RGB, with all of its precision; an array as floats."""
    if not is_pillow(value):
        array = _checked_array(value)
        floats = as_bytes(array) / np.float32(255) if array.dtype.kind in "iu" else array
        return floats.astype(np.float32, copy=False).reshape(*array.shape[:2], -1)
    if (grey := _deep_grey(image := _upright(value))) is not None:
        return np.repeat(grey[..., None], 3, axis=2)
    return image if (image := _opaque(image)).mode == "RGB" else image.convert("RGB")


def as_pillow(value: Any) -> "Image":
    """An upright, opaque image of 8 bits a channel, from another or from an array."""
    if not is_pillow(value):
        return _opaque(pillow().fromarray(as_bytes(value)))
    grey = _deep_grey(image := _upright(value))
    return _opaque(image) if grey is None else pillow().fromarray(as_bytes(grey))


def as_floats(picture: Picture) -> np.ndarray:
    if isinstance(picture, np.ndarray):
        return picture
    floats = np.asarray(picture).astype(np.float32)
    floats /= 255
    return floats


def as_bytes(value: Any) -> np.ndarray:
    """Pixels from 0 to 255, without an axis for a lone channel."""
    array = _checked_array(value)
    if array.dtype != np.uint8:
        array = (_shades(array) * 255).round().astype(np.uint8)
    return array.squeeze(2 if array.shape[2:] == (1,) else ())


def size_of(picture: Picture) -> Size:
    if isinstance(picture, np.ndarray):
        return picture.shape[0], picture.shape[1]
    return picture.height, picture.width


def resized_size(picture: Picture, size: Size | int) -> Size:
    """`size`, where one number is the shorter side and keeps the proportions."""
    if not isinstance(size, int):
        return size
    height, width = size_of(picture)
    short, long = sorted((height, width))
    if size * size * long > _MOST_PIXELS * short:
        raise ValueError(f"An image of {width}x{height} is too thin to resize; crop it.")
    return size * height // short, size * width // short


def _upright(image: "Image") -> "Image":
    """Not `ImageOps.exif_transpose`, which fails on any odd tag that it cannot write back."""
    image.load()  # This turns a TIFF file upright, and drops its tag.
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # Viewers too show such a file as it is stored.
        return image
    if turn is None:
        return image
    turned = image.transpose(pillow().Transpose[turn])
    # Without the tag, or it would be turned again.
    turned.info = {key: value for key, value in image.info.items() if key == "transparency"}
    return turned


def _opaque(image: "Image") -> "Image":
    """What is transparent becomes white."""
    if not image.has_transparency_data:
        return image
    white = pillow().new("RGBA", image.size, "white")
    return pillow().alpha_composite(white, image.convert("RGBA"))


def _deep_grey(image: "Image") -> np.ndarray | None:
    """The shades of an image of more than 8 bits, which Pillow's own conversion would clip."""
    # Pillow widens the 16 bits of a PGM file.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        return np.asarray(image).astype(np.float32) / 65_535
    return _shades(np.asarray(image)) if image.mode in ("I", "F") else None


def _shades(array: np.ndarray) -> np.ndarray:
    """The pixels as float32 from 0 to 1."""
    shades = array.astype(np.float32) / (255 if array.dtype.kind in "iu" else 1)
    slack = 0.5 / 255  # For floats that were rounded on their way here.
    if not (shades.min() > -slack and shades.max() < 1 + slack):
        raise ValueError(
            "Expected pixels that are integers from 0 to 255, or floats from 0 to 1; got "
            f"{array.dtype} from {array.min()} to {array.max()}."
        )
    return shades


def _checked_array(value: Any) -> np.ndarray:
    if not hasattr(value, "__array__"):
        raise TypeError(
            f"Expected a Pillow image or an array; got {reprlib.repr(value)}. "
            "PIL.Image.open reads a file."
        )
    array = np.asarray(value)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(
            f"Expected an image of shape (H, W), or (H, W, 1, 3 or 4 channels); got {array.shape}."
        )
    return array

"""How a model's files say that its images are to be resized, cropped and normalised."""

import math
from typing import NamedTuple

from fluxlet.data.images.pixels import FILTERS, Size
from fluxlet.models.config import Config, processor_config
from fluxlet.models.hub import CONFIG, PREPROCESSOR, Files, Settings

_LARGEST_SIDE = 8192
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
# What each of transformers' processors does unless its file says otherwise.
_DEFAULTS: dict[str, Settings] = {
    "ViT": _HALVES | {"size": 224, "resample": 2},
    "DeiT": _HALVES | {"size": 256, "crop_size": 224, "do_center_crop": True},
    "ConvNext": _HALVES | {"size": 384, "crop_pct": 0.875},
    "Bit": {
        "size": 224,
        "crop_size": 224,
        "do_center_crop": True,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
_ENDINGS = ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
_KINDS = {kind + ending: kind for kind in _DEFAULTS for ending in _ENDINGS}
_KIND_OF_MODEL = {"vit": "ViT", "dinov2": "Bit", "convnext": "ConvNext", "resnet": "ConvNext"}


class Recipe(NamedTuple):
    """Resize, cut each of `crops` from the centre, then `(scale * pixels - mean) / deviation`."""

    size: Size | int | None
    """An integer is the shorter side, and keeps the proportions."""
    resample: int
    """Pillow's number for the filter."""
    crops: tuple[Size, ...]
    scale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    rounds_to_even: bool = False
    """How an odd margin is halved. timm rounds to even, and transformers down."""


def recipe_of(files: Files) -> Recipe:
    config = Config.read(files, CONFIG)
    if config.has("pretrained_cfg"):
        return _timms(config.section("pretrained_cfg"))
    if (processor := processor_config(files, "image_processor")) is None:
        raise FileNotFoundError(
            f"{files.folder} has no {PREPROCESSOR}, and no pretrained_cfg in its {CONFIG}, to say "
            "how images are prepared. Copy the one of the model that it was trained from."
        )
    return _transformers(processor, _kind(processor, config))


def _kind(processor: Config, config: Config) -> str:
    for key in ("image_processor_type", "feature_extractor_type"):
        if processor.has(key):
            return processor.choice(key, "", _KINDS)
    return config.choice("model_type", "", _KIND_OF_MODEL)


def _transformers(config: Config, kind: str) -> Recipe:
    given = {key: value for key, value in config.settings.items() if value is not None}
    config.settings = _DEFAULTS[kind] | given
    is_square = kind in ("ViT", "DeiT")
    config.require(do_pad=False, do_rescale=True, max_size=None, default_to_square=is_square)
    size: Size | int | None = None
    crops: list[Size] = []
    if config.flag("do_resize", True):
        size = _size(config, "size", is_square=is_square)
    if kind == "ConvNext" and size is not None:
        size, crops = _with_margin(config, size)
    if config.flag("do_center_crop", False):
        crop = _size(config, "crop_size", is_square=True)
        if isinstance(crop, int):
            config.refuse("crop_size", "a crop_size with a height and a width")
        crops.append(crop)
    resample = config.settings.get("resample", 3)
    if type(resample) is not int or resample not in FILTERS.values():
        config.refuse("resample", f"one of Pillow's filters, {FILTERS}, as resample")
    moments: tuple[tuple[float, ...], tuple[float, ...]] = (0.0,), (1.0,)
    if config.flag("do_normalize", True):
        moments = _moments(config, "image_mean", "image_std")
    return Recipe(size, resample, tuple(crops), config.number("rescale_factor", 1 / 255), *moments)


def _with_margin(config: Config, side: Size | int) -> tuple[Size | int, list[Size]]:
    """ConvNeXt crops a small image from a larger one, but squashes a large one whole."""
    if not isinstance(side, int):
        config.refuse("size", "a size with a shortest_edge")
    if side >= 384:
        return (side, side), []
    return _before_crop(config, side), [(side, side)]


def _timms(config: Config) -> Recipe:
    shape = config.settings.get("input_size")
    if not (isinstance(shape, list) and len(shape) == 3 and shape[1] == shape[2]):
        config.refuse("input_size", "an input_size of channels and two equal sides")
    side = _side(config, "input_size", shape[1])
    larger = _before_crop(config, side)
    sizes: dict[str, Size | int] = {"center": larger, "squash": (larger, larger)}
    return Recipe(
        config.choice("crop_mode", "center", sizes),
        config.choice("interpolation", "bicubic", FILTERS),
        ((side, side),),
        1 / 255,
        *_moments(config, "mean", "std"),
        rounds_to_even=True,
    )


def _before_crop(config: Config, side: int) -> int:
    share = config.number("crop_pct", 0.875)
    if not side / _LARGEST_SIDE <= share <= 1:
        config.refuse("crop_pct", f"a crop_pct from {side / _LARGEST_SIDE:.3f} to 1")
    return math.floor(side / share)


def _size(config: Config, key: str, *, is_square: bool) -> Size | int:
    """`is_square` says whether a lone number is both sides, or the shorter."""
    value = config.settings.get(key)
    if isinstance(value, dict):
        value = {name: side for name, side in value.items() if side is not None}
        if value.keys() == {"shortest_edge"}:
            return _side(config, key, value["shortest_edge"])
        if value.keys() != {"height", "width"}:
            config.refuse(key, f"a {key} with a height and a width, or only a shortest_edge")
        value = [value["height"], value["width"]]
    if isinstance(value, list) and len(value) == 2:
        return _side(config, key, value[0]), _side(config, key, value[1])
    side = _side(config, key, value)
    return (side, side) if is_square else side


def _side(config: Config, key: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= _LARGEST_SIDE:
        config.refuse(key, f"sides of 1 to {_LARGEST_SIDE} pixels in {key}")
    return value


def _moments(
    config: Config, mean: str, deviation: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return _per_channel(config, mean, -math.inf), _per_channel(config, deviation, 0)


def _per_channel(config: Config, key: str, above: float) -> tuple[float, ...]:
    value = config.settings.get(key)
    values = tuple(value) if isinstance(value, list) else (value,)
    are_numbers = all(type(v) in (int, float) and above < v < math.inf for v in values)  # type: ignore[operator]
    if len(values) not in (1, 3) or not are_numbers:
        config.refuse(key, f"one or three finite numbers above {above} as {key}")
    return values  # type: ignore[return-value]

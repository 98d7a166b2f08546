"""Norms with a weight for each entry of an image, which PyTorch keeps with the channels first."""

import warnings
from collections.abc import Mapping

import numpy as np

from fluxlet import nn
from fluxlet.core import Module
from fluxlet.io.torch.flatten_order import CONVOLUTIONS, FEATURE_NORMS, reordered
from fluxlet.io.torch.layouts import Arrays


def reorder_norms(
    arrays: Arrays,
    layers: Mapping[str, Module],
    seen: Mapping[str, int],
    named: Mapping[str, int] | None,
) -> None:
    """Put the channels last in `arrays`, for the norms that are `seen` or `named` to need it."""
    has_images = any(isinstance(layer, CONVOLUTIONS) for layer in layers.values())
    for path, layer in layers.items():
        if not isinstance(layer, FEATURE_NORMS):
            continue
        names = [f"{path}.{name}".lstrip(".") for name in ("weight", "bias", "mean", "var")]
        if not (names := [name for name in names if name in arrays]):
            continue
        channels, rank = (named or {}).get(path), arrays[names[0]].ndim
        if channels is None and (rank > 1 or named is None):
            channels = seen.get(path)
        if channels is not None:
            arrays |= {name: _channels_last(arrays[name], channels, path) for name in names}
        elif rank > 1 and has_images and not isinstance(layer, nn.BatchNorm):
            raise ValueError(f"Cannot load the state dict. {_doubt(layer, path, 'channels')}")
        elif named and path in seen:
            warnings.warn(_doubt(layer, path, str(seen[path])), stacklevel=3)


def _channels_last(array: np.ndarray, channels: int, path: str) -> np.ndarray:
    if array.ndim > 1 and len(array) == channels:
        return np.moveaxis(array, 0, -1)
    if channels == 1:
        return array
    if array.ndim == 1 and channels > 0 and len(array) % channels == 0:
        return reordered(array, channels)
    raise ValueError(
        f"The norm at {path!r} has the shape {array.shape} in the state dict, which is not that "
        f"of an image with {channels} channels first. Give its channels in flattened."
    )


def _doubt(layer: Module, path: str, channels: str) -> str:
    return (
        f"The {type(layer).__name__} at {path!r} may have a weight for each entry of an image, "
        "which PyTorch keeps with the channels first. If it has, pass "
        f"flattened={{{path!r}: {channels}}} to load_torch; if not, flattened={{{path!r}: 1}}."
    )

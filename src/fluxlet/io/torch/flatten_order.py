"""The Dense layer after a flatten, whose inputs come in another order than in PyTorch.

PyTorch flattens `(C, H, W)` and Fluxlet `(H, W, C)`. The weight has one shape either way, so only
the model's structure can show that its rows need reordering.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from fluxlet import nn
from fluxlet.core import Module
from fluxlet.core.model.paths import check_sized
from fluxlet.ops import activations
from fluxlet.tree import walk

_CONVOLUTIONS = (nn.Conv, nn.ConvTranspose)
_POOLS = (nn.MaxPool, nn.MeanPool, nn.AdaptiveMaxPool, nn.AdaptiveMeanPool, nn.Upsample)
_NORMS = (nn.BatchNorm, nn.InstanceNorm, nn.GroupNorm)


def reordered(weight: np.ndarray, channels: int) -> np.ndarray:
    """An `(in, out)` weight, with its rows from channel-first to channel-last order."""
    return weight.reshape(channels, -1, weight.shape[1]).swapaxes(0, 1).reshape(weight.shape)


def flattened_inputs(tree: Any) -> dict[str, int]:
    """The channels of the image that each Dense, by path, is seen to take flattened.

    Warns of a Dense that may take one: where the layers meet in a `__call__`, not in a Chain.
    """
    visits = [visit for visit in walk(tree) if visit.first and isinstance(visit.node, Module)]
    check_sized(visits)
    chains = [visit.node for visit in visits if isinstance(visit.node, nn.Chain)]
    inner = {id(layer) for chain in chains for layer in chain}
    seen = {
        id(dense): channels
        for chain in chains
        if id(chain) not in inner
        for dense, channels in _after_flatten(chain)
    }
    found, channels = {}, None
    for visit in visits:
        if isinstance(layer := visit.node, _CONVOLUTIONS):
            channels = layer.out_channels
        elif isinstance(layer, nn.Dense):
            if id(layer) in seen:
                found[visit.path] = seen[id(layer)]
            elif channels and _order_matters(layer, channels):
                _warn(visit.path, layer, channels)
            channels = None
    return found


def _after_flatten(chain: nn.Chain) -> Iterator[tuple[nn.Dense, int]]:
    channels, flat = None, False
    for layer in _in_sequence(chain):
        if isinstance(layer, _CONVOLUTIONS):
            channels, flat = layer.out_channels, False
        elif layer is nn.flatten:
            flat = True
        elif not (_is_entrywise(layer) or (not flat and isinstance(layer, _POOLS + _NORMS))):
            if (
                isinstance(layer, nn.Dense)
                and flat
                and channels
                and _order_matters(layer, channels)
            ):
                yield layer, channels
            channels = None


def _in_sequence(chain: nn.Chain) -> Iterator[Any]:
    for layer in chain:
        yield from _in_sequence(layer) if isinstance(layer, nn.Chain) else [layer]


def _is_entrywise(layer: Any) -> bool:
    function = getattr(layer, "func", layer)  # A partial, as of leaky_relu with its slope.
    is_activation = any(function is known for known in vars(activations).values())
    is_dropout = isinstance(layer, nn.Dropout | nn.AlphaDropout)
    return is_dropout or (is_activation and function is not activations.glu)


def _order_matters(dense: nn.Dense, channels: int) -> bool:
    return 1 < channels < dense.in_features and dense.in_features % channels == 0


def _warn(path: str, dense: nn.Dense, channels: int) -> None:
    warnings.warn(
        f"The Dense at {path!r} takes {dense.in_features} features after a convolution with "
        f"{channels} channels. If they are a flattened image, PyTorch has them in another order: "
        f"pass flattened={{{path!r}: {channels}}} to load_torch. If not, pass flattened={{}}.",
        stacklevel=4,
    )

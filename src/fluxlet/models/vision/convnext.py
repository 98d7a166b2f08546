"""ConvNeXt: stages of depthwise 7x7 convolutions, each followed by a Transformer's network."""

from typing import Any, ClassVar

import jax
import numpy as np

from fluxlet import nn, ops
from fluxlet.core import Module
from fluxlet.core.types import ArrayLike
from fluxlet.models.config import Config
from fluxlet.models.pretrained import Head, blank
from fluxlet.models.vision.images import ImageModel
from fluxlet.models.vision.stages import stages_of

_EPS = 1e-6  # The configuration's layer_norm_eps is for the last norm only.


class Block(Module):
    """Adds to its input a branch that training drops for a share `rate` of the images."""

    def __init__(self, config: Config, width: int, rate: float) -> None:
        self.conv = nn.Conv((7, 7), width, width, padding=3, groups=width, init=blank)
        self.norm = nn.LayerNorm(width, eps=_EPS)
        self.up = nn.Dense(width, 4 * width, config.activation("hidden_act", "gelu"), init=blank)
        self.down = nn.Dense(4 * width, width, init=blank)
        is_scaled = config.number("layer_scale_init_value", 1e-6) > 0
        self.scale = nn.Scale(width, bias=False, init=blank) if is_scaled else ops.identity
        self.drop = nn.Dropout(rate, shared_axes=(1, 2, 3))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.drop(self.scale(self.down(self.up(self.norm(self.conv(x))))))


def _halving(before: int, after: int) -> nn.Chain:
    conv = nn.Conv((2, 2), before, after, stride=2, init=blank)
    return nn.Chain(nn.LayerNorm(before, eps=_EPS), conv)


class Stage(Module):
    """Blocks of one width, after the layer that brings the image to their size."""

    def __init__(self, downsample: Any, blocks: list[Block]) -> None:
        self.downsample, self.layers = downsample, blocks

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.downsample(x)
        for layer in self.layers:
            x = layer(x)
        return x


class ConvNext(ImageModel):
    """Normalised images, `(N, H, W, channels)`, to logits, or with no head to pooled features."""

    _model_types: ClassVar = ("convnext",)
    _heads: ClassVar = {None: "ConvNextModel", "image": "ConvNextForImageClassification"}
    _prefix: ClassVar = "convnext"
    _spellings: ClassVar = {
        "patches": "embeddings.patch_embeddings",
        "patch_norm": "embeddings.layernorm",
        "stages": "encoder.stages",
        "downsample.layers": "downsampling_layer",
        "conv": "dwconv",
        "norm": "layernorm",
        "up": "pwconv1",
        "down": "pwconv2",
        "scale.weight": "layer_scale_parameter",
        "head": "classifier",
    }

    def __init__(self, config: Config, head: Head) -> None:
        stages = stages_of(config, (96, 192, 384, 768), (3, 3, 9, 3))
        if config.integer("num_stages", 4) != len(stages):
            config.refuse("num_stages", f"num_stages={len(stages)}, the number of hidden_sizes")
        patch, before = config.pair("patch_size", 4), stages[0][0]
        self._channels = config.size("num_channels", 3)
        self.patches = nn.Conv(patch, self._channels, before, stride=patch, init=blank)
        self.patch_norm = nn.LayerNorm(before, eps=_EPS)
        total = sum(depth for _, depth in stages)
        rates = iter(np.linspace(0, config.rate("drop_path_rate", 0), total).tolist())
        self.stages: list[Stage] = []
        for width, depth in stages:
            downsample = _halving(before, width) if self.stages else ops.identity
            blocks = [Block(config, width, next(rates)) for _ in range(depth)]
            self.stages.append(Stage(downsample, blocks))
            before = width
        self.pool = nn.GlobalMeanPool()
        self.norm = nn.LayerNorm(before, eps=config.number("layer_norm_eps", 1e-12))
        self.head = head.kind and nn.Dense(before, head.classes, init=blank)

    def features(self, images: ArrayLike) -> jax.Array:
        """What the head sees, `(N, size)`."""
        x = self.patch_norm(self.patches(images))
        for stage in self.stages:
            x = stage(x)
        return self.norm(self.pool(x))

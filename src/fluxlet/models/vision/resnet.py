"""ResNet, with the attribute names and arithmetic of timm's and torchvision's."""

from typing import Any

import jax

from fluxlet import nn, ops
from fluxlet.core import Module
from fluxlet.io import load_torch
from fluxlet.io.atomic_write import FilePath
from fluxlet.models import hub

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


def _conv(size: int, before: int, after: int, stride: int, init: Any) -> nn.Conv:
    # Not "same", which would pad a strided convolution on one side only.
    options = {"stride": stride, "padding": size // 2, "bias": False, "init": init}
    return nn.Conv((size, size), before, after, **options)


def _shortcut(before: int, after: int, stride: int, init: Any) -> Any:
    if before == after and stride == 1:
        return ops.identity
    return nn.Chain(_conv(1, before, after, stride, init), nn.BatchNorm(after))


class BasicBlock(Module):
    """Two 3x3 convolutions beside a shortcut."""

    expansion = 1

    def __init__(self, before: int, width: int, stride: int, init: Any) -> None:
        self.conv1, self.bn1 = _conv(3, before, width, stride, init), nn.BatchNorm(width, ops.relu)
        self.conv2, self.bn2 = _conv(3, width, width, 1, init), nn.BatchNorm(width)
        self.downsample = _shortcut(before, width, stride, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn1(self.conv1(x))
        return ops.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(Module):
    """A 3x3 convolution between a narrowing and a widening 1x1, beside a shortcut."""

    expansion = 4

    def __init__(self, before: int, width: int, stride: int, init: Any) -> None:
        after = width * self.expansion
        self.conv1, self.bn1 = _conv(1, before, width, 1, init), nn.BatchNorm(width, ops.relu)
        self.conv2, self.bn2 = _conv(3, width, width, stride, init), nn.BatchNorm(width, ops.relu)
        self.conv3, self.bn3 = _conv(1, width, after, 1, init), nn.BatchNorm(after)
        self.downsample = _shortcut(before, after, stride, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn1(self.conv1(x))
        y = self.bn2(self.conv2(y))
        return ops.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(Module):
    """Normalised images, `(N, H, W, channels)`, to logits. `fl.models.resnet` gives a trained one.

    Args:
        depth: 18, 34 or 50.
        classes: The outputs of the head, `fc`. With 0, the pooled features are the result.
        channels: Those of the images.
        init: The filters' initialiser.
    """

    def __init__(
        self,
        depth: int,
        classes: int = 1000,
        *,
        channels: int = 3,
        init: Any = nn.init.kaiming_normal,
    ) -> None:
        if depth not in _BLOCKS:
            raise ValueError(f"ResNet expects a depth among {list(_BLOCKS)}; got {depth!r}.")
        block = Bottleneck if depth == 50 else BasicBlock
        self.conv1, self.bn1 = _conv(7, channels, 64, 2, init), nn.BatchNorm(64, ops.relu)
        self.maxpool = nn.MaxPool((3, 3), stride=2, padding=1)
        stages, before = [], 64
        for width, stride, count in zip(
            (64, 128, 256, 512), (1, 2, 2, 2), _BLOCKS[depth], strict=True
        ):
            first, before = block(before, width, stride, init), width * block.expansion
            stages.append(
                nn.Chain(first, *(block(before, width, 1, init) for _ in range(count - 1)))
            )
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.global_pool = nn.GlobalMeanPool()
        self.fc: Any = nn.Dense(before, classes) if classes else ops.identity

    def features(self, images: Any) -> jax.Array:
        """What the head sees: `(N, 512)`, or `(N, 2048)` at depth 50."""
        x = self.maxpool(self.bn1(self.conv1(images)))
        return self.global_pool(self.layer4(self.layer3(self.layer2(self.layer1(x)))))

    def __call__(self, images: Any) -> jax.Array:
        return self.fc(self.features(images))


def resnet(name: FilePath) -> ResNet:
    """A pretrained ResNet-18, -34 or -50 in timm's layout.

    `name` is a Hugging Face id, such as `"timm/resnet50.a1_in1k"`, or a folder that holds its
    `config.json` and `model.safetensors`.
    """
    config = hub.read_config(name)
    depths = {f"resnet{depth}": depth for depth in _BLOCKS}
    architecture = str(config.get("architecture", config.get("model_type")))
    if architecture not in depths:
        raise ValueError(
            f"Expected one of timm's architectures {list(depths)}; {name} has {architecture!r}."
        )
    hub.require(name, config, global_pool="avg")
    arguments = config.get("model_args") or {}
    hub.require(name, arguments, global_pool="avg", act_layer="relu", output_stride=32)
    weights = hub.read_weights(name)
    classes = len(weights.get("fc.weight", ()))
    stem = weights.get("conv1.weight")
    channels = stem.shape[1] if stem is not None and stem.ndim == 4 else 3
    model = ResNet(depths[architecture], classes, channels=channels, init=nn.init.zeros)
    return load_torch(model, weights)

"""ResNet, with the attribute names of timm's and torchvision's, and in transformers' layout."""

from typing import Any, ClassVar, Self

import jax

from fluxlet import nn, ops
from fluxlet.core import Module
from fluxlet.core.types import ArrayLike
from fluxlet.io.atomic_write import FilePath
from fluxlet.models.config import Config
from fluxlet.models.hub import CONFIG, Settings
from fluxlet.models.loading import load_as
from fluxlet.models.pretrained import Head, blank
from fluxlet.models.vision.images import ImageModel
from fluxlet.models.vision.stages import stages_of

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
    """A 3x3 convolution between a narrowing and a widening 1x1, beside a shortcut.

    The stride is the 3x3's, unless it is `early`, as in the first paper.
    """

    expansion = 4

    def __init__(
        self, before: int, width: int, stride: int, init: Any, early: bool = False
    ) -> None:
        after, (first, second) = width * self.expansion, (stride, 1) if early else (1, stride)
        self.conv1, self.bn1 = _conv(1, before, width, first, init), nn.BatchNorm(width, ops.relu)
        self.conv2, self.bn2 = _conv(3, width, width, second, init), nn.BatchNorm(width, ops.relu)
        self.conv3, self.bn3 = _conv(1, width, after, 1, init), nn.BatchNorm(after)
        self.downsample = _shortcut(before, after, stride, init)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn1(self.conv1(x))
        y = self.bn2(self.conv2(y))
        return ops.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(ImageModel):
    """Normalised images, `(N, H, W, channels)`, to logits. `fl.models.resnet` gives a trained one.

    Args:
        depth: 18, 34 or 50.
        classes: The outputs of the head, `fc`. With 0, the pooled features are the result.
        channels: Those of the images.
        init: The filters' initialiser.
    """

    _model_types: ClassVar = tuple(f"resnet{depth}" for depth in _BLOCKS)
    _heads: ClassVar = {"image": "TimmWrapperForImageClassification", None: "TimmWrapperModel"}
    _spellings: ClassVar = {"layers": ""}
    _unused: ClassVar = ("*.num_batches_tracked",)
    _head_path = "fc"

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
        block, self._channels = Bottleneck if depth == 50 else BasicBlock, channels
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

    @classmethod
    def _review(cls, config: Config) -> None:
        super()._review(config)
        _refuse_dropout(config)
        config.require(global_pool="avg")
        config.section("model_args").require(global_pool="avg", act_layer="relu", output_stride=32)
        classes = (*config.shapes.get("fc.weight", ()), 0)[0]
        head = cls._heads["image" if classes else None]
        config.settings |= {"architectures": [head], "num_labels": classes, "num_classes": classes}
        names = config.settings.get("label_names")
        if isinstance(names, list) and len(names) == classes:
            config.settings["id2label"] = {str(index): name for index, name in enumerate(names)}

    @classmethod
    def _from_config(cls, config: Config, head: Head) -> Self:
        depth = config.choice("architecture", "", {f"resnet{depth}": depth for depth in _BLOCKS})
        stem = config.shapes.get("conv1.weight", ())
        return cls(depth, head.classes, channels=stem[1] if len(stem) == 4 else 3, init=blank)

    def _changed_settings(self) -> Settings:
        """timm has keys of its own for the classes."""
        assert self._files
        settings, names = self._files.settings(CONFIG), list(map(str, self.labels or ()))
        changed: Settings = {"num_classes": len(names), "label_names": names or None}
        if "label_descriptions" in settings and settings.get("label_names") != names:
            changed["label_descriptions"] = None
        return changed

    def features(self, images: ArrayLike) -> jax.Array:
        """What the head sees: `(N, 512)`, or `(N, 2048)` at depth 50."""
        x = self.maxpool(self.bn1(self.conv1(images)))
        return self.global_pool(self.layer4(self.layer3(self.layer2(self.layer1(x)))))

    def __call__(self, images: ArrayLike) -> jax.Array:
        return self.fc(self.features(images))


def _refuse_dropout(config: Config) -> None:
    if config.dropout:
        raise ValueError("A ResNet has no dropout to replace; leave dropout= out.")


class StagedResNet(ImageModel):
    """A ResNet of any widths and depths, as transformers configures and stores it."""

    _model_types: ClassVar = ("resnet",)
    _heads: ClassVar = {None: "ResNetModel", "image": "ResNetForImageClassification"}
    _prefix: ClassVar = "resnet"
    _unused: ClassVar = ("*.num_batches_tracked",)
    _spellings: ClassVar = {
        "stem": "embedder.embedder.convolution",
        "stem_norm": "embedder.embedder.normalization",
        "stages": "encoder.stages",
        **{f"conv{index + 1}": f"layer.{index}.convolution" for index in range(3)},
        **{f"bn{index + 1}": f"layer.{index}.normalization" for index in range(3)},
        "downsample.layers.0": "shortcut.convolution",
        "downsample.layers.1": "shortcut.normalization",
        "head": "classifier.1",
    }

    def __init__(self, config: Config, head: Head) -> None:
        self._channels, before = config.size("num_channels", 3), config.size("embedding_size", 64)
        self.stem = _conv(7, self._channels, before, 2, blank)
        self.stem_norm = nn.BatchNorm(before, ops.relu)
        self.maxpool = nn.MaxPool((3, 3), stride=2, padding=1)
        self.stages: list[nn.Chain] = []
        for after, depth in stages_of(config, (256, 512, 1024, 2048), (3, 4, 6, 3)):
            stride = 2 if self.stages or config.flag("downsample_in_first_stage", False) else 1
            rest = (_block(config, after, after, 1) for _ in range(depth - 1))
            self.stages.append(nn.Chain(_block(config, before, after, stride), *rest))
            before = after
        self.pool = nn.GlobalMeanPool()
        self.head = head.kind and nn.Dense(before, head.classes, init=blank)

    @classmethod
    def _review(cls, config: Config) -> None:
        super()._review(config)
        _refuse_dropout(config)
        config.require(hidden_act="relu")

    def features(self, images: ArrayLike) -> jax.Array:
        """What the head sees, `(N, size)`."""
        x = self.maxpool(self.stem_norm(self.stem(images)))
        for stage in self.stages:
            x = stage(x)
        return self.pool(x)


def _block(config: Config, before: int, after: int, stride: int) -> Module:
    if config.choice("layer_type", "bottleneck", {"basic": True, "bottleneck": False}):
        return BasicBlock(before, after, stride, blank)
    early = config.flag("downsample_in_bottleneck", False)
    return Bottleneck(before, after // Bottleneck.expansion, stride, blank, early)


def resnet(name: FilePath) -> ResNet:
    """A pretrained ResNet-18, -34 or -50 in timm's layout.

    `name` is a Hugging Face id, such as `"timm/resnet50.a1_in1k"`, or a folder that holds its
    `config.json` and `model.safetensors`.
    """
    return load_as(ResNet, name)

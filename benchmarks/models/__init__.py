"""The training benchmark's rows. Each module here writes all of them in one framework."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 1e-3
CLASSES = 10

TINY_SIZES = (16, 32, 32, CLASSES)
MLP_SIZES = (784, 512, 512, CLASSES)
MOBILENET_STEM = 32
MOBILENET_BLOCKS = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2))
GPT_VOCABULARY, GPT_LENGTH, GPT_WIDTH, GPT_HEADS, GPT_BLOCKS = 96, 256, 128, 4, 4
LSTM_FEATURES, LSTM_HIDDEN = 64, 256


def _resnet_blocks(widths: tuple[int, ...], depth: int) -> Iterator[tuple[int, int]]:
    for stage, width in enumerate(widths):
        for block in range(depth):
            yield width, 2 if stage > 0 and block == 0 else 1


# Like MobileNet's, a block is its (channels, stride). The stem is as wide as the first block.
RESNET20_BLOCKS = tuple(_resnet_blocks((16, 32, 64), 3))
RESNET18_BLOCKS = tuple(_resnet_blocks((64, 128, 256, 512), 2))


@dataclass(frozen=True)
class Row:
    """The shape of a batch, channels last, and the lead over the fastest peer that we aim for."""

    shape: tuple[int, ...]
    target: float
    vocabulary: int | None = None
    bf16_target: float | None = None

    @property
    def has_images(self) -> bool:
        return len(self.shape) == 4

    def batch(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.vocabulary:
            tokens, following = rng.integers(self.vocabulary, size=(2, *self.shape), dtype=np.int32)
            return tokens, following
        labels = rng.integers(CLASSES, size=self.shape[0], dtype=np.int32)
        return rng.standard_normal(self.shape, np.float32), labels


ROWS = {
    "tiny": Row((32, TINY_SIZES[0]), 0.7),
    "mlp": Row((128, MLP_SIZES[0]), 1.1, bf16_target=1.15),
    "lenet": Row((128, 28, 28, 1), 2.0),
    "resnet20": Row((64, 32, 32, 3), 2.0, bf16_target=1.6),
    "resnet18": Row((32, 32, 32, 3), 2.0, bf16_target=1.8),
    "mobilenet": Row((32, 32, 32, 3), 1.3),
    "gpt": Row((8, GPT_LENGTH), 1.4, GPT_VOCABULARY, bf16_target=2.3),
    "lstm": Row((32, 64, LSTM_FEATURES), 1.1, bf16_target=1.25),
}

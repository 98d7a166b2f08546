"""ResNet in PyTorch under timm's names: the peer of the benchmark and the oracle of the tests."""

import itertools

from torch import Tensor, nn

COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


class Block(nn.Module):
    """`widths` are the channels before, between and after convolutions of the given `sizes`."""

    def __init__(self, widths: list[int], sizes: list[int], stride: int) -> None:
        super().__init__()
        self.stages = []
        for index, (size, pair) in enumerate(zip(sizes, itertools.pairwise(widths), strict=True)):
            step = stride if index == sizes.index(3) else 1
            conv, norm = (
                nn.Conv2d(*pair, size, step, size // 2, bias=False),
                nn.BatchNorm2d(pair[1]),
            )
            self.add_module(f"conv{index + 1}", conv)
            self.add_module(f"bn{index + 1}", norm)
            self.stages.append((conv, norm))
        self.downsample = nn.Sequential()
        if widths[0] != widths[-1]:
            self.downsample.append(nn.Conv2d(widths[0], widths[-1], 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(widths[-1]))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for conv, norm in self.stages[:-1]:
            y = norm(conv(y)).relu_()
        conv, norm = self.stages[-1]
        return norm(conv(y)).add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, depth: int, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        before = 64
        for stage, count in enumerate(COUNTS[depth]):
            width, blocks = 64 << stage, nn.Sequential()
            for index in range(count):
                widths = [before, width, width, *([4 * width] if depth == 50 else [])]
                sizes = [1, 3, 1] if depth == 50 else [3, 3]
                blocks.append(Block(widths, sizes, 2 if stage and not index else 1))
                before = widths[-1]
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(before, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))

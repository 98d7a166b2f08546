"""The rows in PyTorch, with its fused Adam and fused attention."""

import contextlib
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import models as spec
from benchmarks.worker import Case

Blocks = Sequence[tuple[int, int]]


def mlp(sizes: Sequence[int]) -> nn.Module:
    pairs = itertools.pairwise(sizes)
    layers = [layer for a, b in pairs for layer in (nn.Linear(a, b), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def lenet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        mlp((400, 120, 84, spec.CLASSES)),
    )


def conv_norm(
    size: int, before: int, after: int, stride: int = 1, *, groups: int = 1, relu: bool = True
) -> nn.Module:
    conv = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), *([nn.ReLU(inplace=True)] if relu else []))


def classifier(width: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, spec.CLASSES))


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(3, before, after, stride), conv_norm(3, after, after, relu=False)
        )
        projects = stride > 1
        self.skip = conv_norm(1, before, after, stride, relu=False) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.skip(x)).relu_()


def resnet(blocks: Blocks) -> nn.Module:
    widths = [blocks[0][0], *(width for width, _ in blocks)]
    body = [Residual(before, *block) for before, block in zip(widths, blocks, strict=False)]
    return nn.Sequential(conv_norm(3, 3, widths[0]), *body, classifier(widths[-1]))


def mobilenet() -> nn.Module:
    model = nn.Sequential(conv_norm(3, 3, width := spec.MOBILENET_STEM))
    for after, stride in spec.MOBILENET_BLOCKS:
        model.append(conv_norm(3, width, width, stride, groups=width))
        model.append(conv_norm(1, width, width := after))
    return model.append(classifier(width))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (spec.GPT_HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = spec.GPT_WIDTH
        self.tokens = nn.Embedding(spec.GPT_VOCABULARY, width)
        self.positions = nn.Embedding(spec.GPT_LENGTH, width)
        blocks = [Block(width) for _ in range(spec.GPT_BLOCKS)]
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return F.linear(self.body(x), self.tokens.weight)


class LastStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(spec.LSTM_FEATURES, spec.LSTM_HIDDEN, batch_first=True)
        # PyTorch's LSTM has two biases where the others have one.
        self.lstm.bias_hh_l0.requires_grad_(False)
        self.head = nn.Linear(spec.LSTM_HIDDEN, spec.CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


MODELS = {
    "tiny": lambda: mlp(spec.TINY_SIZES),
    "mlp": lambda: mlp(spec.MLP_SIZES),
    "lenet": lenet,
    "resnet20": lambda: resnet(spec.RESNET20_BLOCKS),
    "resnet18": lambda: resnet(spec.RESNET18_BLOCKS),
    "mobilenet": mobilenet,
    "gpt": GPT,
    "lstm": LastStep,
}


def training(
    row: str,
    device: str,
    channels_last: bool = False,
    compiled: bool = False,
    precision: str | None = None,
) -> Case:
    # XLA flushes denormal numbers and uses TF32 on a GPU, so PyTorch gets to do the same.
    torch.set_flush_denormal(True)
    if device == "gpu":
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    target = "cuda" if device == "gpu" else "cpu"
    model = MODELS[row]().to(target)
    x, y = (torch.from_numpy(array).to(target) for array in spec.ROWS[row].batch())
    y = y.long().flatten()
    if spec.ROWS[row].has_images:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        x = x.permute(0, 3, 1, 2).clone(memory_format=layout)
        model = model.to(memory_format=layout)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, spec.LEARNING_RATE, fused=True)

    autocast = torch.autocast(target, torch.bfloat16) if precision else contextlib.nullcontext()

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with autocast:
            return F.cross_entropy(model(x).flatten(0, -2), y)

    forward = torch.compile(loss) if compiled else loss

    def step() -> Tensor:
        optimizer.zero_grad()
        value = forward(x, y)
        value.backward()
        optimizer.step()
        return value

    case = Case(step, Tensor.item, sum(p.numel() for p in trained))
    if device == "gpu":
        case.peak_bytes = torch.cuda.max_memory_allocated
    return case

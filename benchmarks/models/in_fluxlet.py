"""The rows in Fluxlet, through the public interface with default settings."""

import itertools
from collections.abc import Sequence

import jax

import fluxlet as fl
from benchmarks import models as spec
from benchmarks.models.jax_case import jax_case
from benchmarks.worker import Case
from fluxlet import losses, nn, ops, optim

Blocks = Sequence[tuple[int, int]]


def mlp(sizes: Sequence[int]) -> nn.Chain:
    hidden = [nn.Dense(a, b, ops.relu) for a, b in itertools.pairwise(sizes[:-1])]
    return nn.Chain(*hidden, nn.Dense(*sizes[-2:]))


def lenet() -> nn.Chain:
    return nn.Chain(
        nn.Conv((5, 5), 1, 6, ops.relu, padding=2),
        nn.MaxPool((2, 2)),
        nn.Conv((5, 5), 6, 16, ops.relu),
        nn.MaxPool((2, 2)),
        nn.flatten,
        mlp((400, 120, 84, spec.CLASSES)),
    )


def conv_norm(
    size: int, before: int, after: int, stride: int = 1, *, groups: int = 1, relu: bool = True
) -> nn.Chain:
    options = {"stride": stride, "padding": size // 2, "groups": groups, "bias": False}
    conv = nn.Conv((size, size), before, after, **options)
    return nn.Chain(conv, nn.BatchNorm(after, ops.relu if relu else None))


class Residual(fl.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        self.body = nn.Chain(
            conv_norm(3, before, after, stride), conv_norm(3, after, after, relu=False)
        )
        self.shortcut = ops.identity
        if stride > 1:
            self.shortcut = conv_norm(1, before, after, stride, relu=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.relu(self.body(x) + self.shortcut(x))


def resnet(blocks: Blocks) -> nn.Chain:
    width = blocks[0][0]
    layers = [conv_norm(3, 3, width)]
    for after, stride in blocks:
        layers.append(Residual(width, after, stride))
        width = after
    return nn.Chain(*layers, nn.GlobalMeanPool(), nn.Dense(width, spec.CLASSES))


def mobilenet() -> nn.Chain:
    width = spec.MOBILENET_STEM
    layers = [conv_norm(3, 3, width)]
    for after, stride in spec.MOBILENET_BLOCKS:
        layers += [conv_norm(3, width, width, stride, groups=width), conv_norm(1, width, after)]
        width = after
    return nn.Chain(*layers, nn.GlobalMeanPool(), nn.Dense(width, spec.CLASSES))


class Block(fl.Module):
    def __init__(self, width: int) -> None:
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiHeadAttention(width, spec.GPT_HEADS)
        self.mlp = nn.Chain(
            nn.LayerNorm(width),
            nn.Dense(width, 4 * width, ops.gelu_tanh),
            nn.Dense(4 * width, width),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm(x), causal=True)
        return x + self.mlp(x)


class GPT(fl.Module):
    def __init__(self) -> None:
        width, vocabulary = spec.GPT_WIDTH, spec.GPT_VOCABULARY
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(spec.GPT_LENGTH, width)
        self.body = nn.Chain(*(Block(width) for _ in range(spec.GPT_BLOCKS)), nn.LayerNorm(width))
        self.head = nn.Dense(width, vocabulary, bias=False, init=self.tokens.weight.T)

    def __call__(self, ids: jax.Array) -> jax.Array:
        x = self.tokens(ids) + self.positions(jax.numpy.arange(ids.shape[1]))
        return self.head(self.body(x))


def lstm() -> nn.Chain:
    return nn.Chain(
        nn.LSTM(spec.LSTM_FEATURES, spec.LSTM_HIDDEN),
        lambda outputs: outputs[:, -1],
        nn.Dense(spec.LSTM_HIDDEN, spec.CLASSES),
    )


MODELS = {
    "tiny": lambda: mlp(spec.TINY_SIZES),
    "mlp": lambda: mlp(spec.MLP_SIZES),
    "lenet": lenet,
    "resnet20": lambda: resnet(spec.RESNET20_BLOCKS),
    "resnet18": lambda: resnet(spec.RESNET18_BLOCKS),
    "mobilenet": mobilenet,
    "gpt": GPT,
    "lstm": lstm,
}


def loss(model: fl.Module, x: jax.Array, y: jax.Array) -> jax.Array:
    return losses.cross_entropy(model(x), y)


def training(row: str, device: str, precision: str | None = None) -> Case:
    target = jax.devices(device)[0]
    model = fl.to_device(MODELS[row](), target)
    trainer = fl.Trainer(model, loss, optim.Adam(spec.LEARNING_RATE), precision=precision)
    x, y = jax.device_put(spec.ROWS[row].batch(), target)
    return jax_case(lambda: trainer.step(x, y), sum(p.size for p in fl.params(model)), target)

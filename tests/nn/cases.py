"""Every layer, as the code that builds it, with the shapes that it is called on.

A size in braces is one that `fl.autosize` can infer.
"""

import operator
import re
from typing import NamedTuple

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from tests.oracle import normal

NAMES = vars(operator) | vars(ops) | vars(nn)
ROWS, SEQUENCES, IMAGES = (3, 4), (2, 5, 4), (2, 5, 6, 4)
IDS = np.array([[1, 6, 1], [0, 2, 0], [0, 0, 0]])


class Case(NamedTuple):
    template: str
    input: tuple | np.ndarray
    random: bool = False

    @property
    def code(self):
        return re.sub(r"[{}]", "", self.template)

    @property
    def x(self):
        return self.input if isinstance(self.input, np.ndarray) else normal(*self.input)

    def unsized(self):
        return eval(re.sub(r"{\d+}", "...", self.template), dict(NAMES))

    def build(self):
        return build(self.code)


def build(code):
    """The layer, with no weight left at a value, such as 0 or 1, that could hide a mistake."""
    layer = eval(code, dict(NAMES))
    for seed, param in enumerate(fl.params(layer)):
        param.set_value(normal(*param.shape, seed=seed) / 2)
    if isinstance(layer, nn.SpectralNorm):
        return nn.SpectralNorm(layer.layer)  # Its vectors are to suit the new weight.
    return layer


class Wrapper(fl.Module):
    """A user's layer that passes its keywords on."""

    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x, **options):
        return self.layer(x, **options)


CASES = [
    Case("Chain(Dense({4}, 3), tanh, head=Dense({3}, 2))", ROWS),
    Case("Chain(flatten)", IMAGES),
    Case("Parallel(mul, Dense({4}, 4), identity, tanh)", ROWS),
    Case("PairwiseFusion(mul, Dense({4}, 4), Dense({4}, 4))", ROWS),
    Case("SkipConnection(Dense({4}, 4))", ROWS),
    Case("Maxout(Dense({4}, 3), Dense({4}, 3))", ROWS),
    Case("Dense({4}, 3, relu)", SEQUENCES),
    Case("Dense({4}, 3, bias=False)", ROWS),
    Case("Bilinear({4}, {4}, 3, tanh)", ROWS),
    Case("Scale({4}, tanh)", SEQUENCES),
    Case("PReLU({4})", SEQUENCES),
    Case("Embedding(7, 4, padding_idx=0)", IDS),
    Case("EmbeddingBag(7, 4, padding_idx=0)", IDS),
    Case("EmbeddingBag(7, 4, mode='max')", IDS),
    Case("Conv((3,), {4}, 3, padding='causal', dilation=2)", SEQUENCES),
    Case("Conv((3, 2), {4}, 6, relu, stride=(2, 1), padding=1, groups=2)", IMAGES),
    Case("Conv((2, 2, 2), {2}, 3, flip=True, bias=False)", (2, 3, 3, 3, 2)),
    Case("DepthwiseConv((3, 3), {4}, 8, padding='same')", IMAGES),
    Case("ConvTranspose((3, 2), {4}, 6, tanh, stride=2, output_padding=1, groups=2)", IMAGES),
    Case("MaxPool((3, 2), stride=2, padding=1)", IMAGES),
    Case("MeanPool((3, 2), padding=1, count_include_pad=False)", IMAGES),
    Case("MaxPool((2, 2), dilation=(1, 2), ceil_mode=True)", IMAGES),
    Case("MeanPool((3, 3), stride=2, padding=1, ceil_mode=True)", IMAGES),
    Case("AdaptiveMaxPool((3, 2))", IMAGES),
    Case("AdaptiveMeanPool((3, 8))", IMAGES),
    Case("GlobalMaxPool()", IMAGES),
    Case("GlobalMeanPool()", IMAGES),
    Case("Upsample(2, mode='bilinear')", IMAGES),
    Case("PixelShuffle(2)", IMAGES),
    Case("BatchNorm({4}, relu)", IMAGES),
    Case("BatchNorm({4}, affine=False, track_stats=False)", ROWS),
    Case("InstanceNorm({4}, affine=True, track_stats=True)", IMAGES),
    Case("GroupNorm(2, {4}, tanh)", IMAGES),
    Case("LayerNorm({4}, eps=0.01)", SEQUENCES),
    Case("LayerNorm((5, 4), bias=False)", SEQUENCES),
    Case("RMSNorm({4})", SEQUENCES),
    Case("WeightNorm(Conv((3,), {4}, 3))", SEQUENCES),
    Case("SpectralNorm(Conv((3,), {4}, 3))", SEQUENCES),
    Case("DropPath(0.25)", SEQUENCES, random=True),
    Case("Dropout(0.25)", ROWS, random=True),
    Case("AlphaDropout(0.25)", ROWS, random=True),
    Case("RNN({4}, 3, relu)", SEQUENCES),
    Case("LSTM({4}, 3)", SEQUENCES),
    Case("GRU({4}, 3)", SEQUENCES),
    Case("LSTM({4}, 3, layers=2, proj_size=2)", SEQUENCES),
    Case("RNNCell({4}, 3)", ROWS),
    Case("LSTMCell({4}, 3, bias=False)", ROWS),
    Case("GRUCell({4}, 3)", ROWS),
    Case("Bidirectional(GRU({4}, 3), GRU({4}, 3))", SEQUENCES),
    Case("MultiHeadAttention({4}, 2)", SEQUENCES),
    Case("TransformerBlock({4}, 2, causal=True)", SEQUENCES),
    Case("TransformerBlock({4}, 2, 6, relu, norm_first=False, eps=0.01)", SEQUENCES),
    Case("SinusoidalPositions(100)", SEQUENCES),
    Case("RotaryPositions(100)", IMAGES),
    Case("RotaryPositions(100, interleaved=True)", IMAGES),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.code)


def output(layer, x):
    """The layer's result, the `h` of an `(h, c)`, or the last result of a fusion."""
    y = layer(x)
    return y[-isinstance(layer, nn.PairwiseFusion)] if isinstance(y, tuple) else y

"""The keywords of a container's call reach the layers that take them."""

import functools
import operator

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from tests.nn.cases import Wrapper
from tests.oracle import assert_close, normal

X = normal(2, 3, 4)
LENGTHS = np.array([3, 1])
MASK = (np.arange(3) < LENGTHS[:, None])[:, None, None]


class AddsMask(fl.Module):
    def __call__(self, x, mask=0):
        return x + mask


class PreNorm(fl.Module):
    def __init__(self, layer):
        self.norm, self.layer = ops.identity, layer

    def __call__(self, x, **options):
        return self.layer(self.norm(x), **options)


class ReadsOptions(Wrapper):
    def __call__(self, x, **options):
        return self.layer(x) + options.get("mask", 0)


class Subclass(AddsMask):
    def __call__(self, x, **options):
        return super().__call__(x, **options)


WRAPPERS = {
    "bare": lambda layer: layer,
    "remat": fl.remat,
    "jit": fl.jit,
    "partial": functools.partial,
    "module": Wrapper,
    "nested": lambda layer: fl.remat(Wrapper(nn.Chain(ops.identity, fl.remat(layer)))),
    "skip": lambda layer: nn.SkipConnection(layer, lambda y, x: y),
    "parallel": lambda layer: nn.Parallel(lambda x, y: y, ops.identity, layer),
    "maxout": lambda layer: nn.Maxout(ops.identity, layer),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_mask_passes_through_wrappers_to_the_layers_that_take_it(wrap):
    model = nn.Chain(*map(wrap, [ops.relu, AddsMask(), ops.relu, AddsMask()]))
    assert model(np.float32(1), mask=np.float32(10)) == 21


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, mask: x + mask,
        lambda x, **options: AddsMask()(x, **options),
        PreNorm(AddsMask()),
        ReadsOptions(ops.identity),
        Subclass(),
    ],
)
def test_every_way_of_taking_a_mask_gets_it(layer):
    assert nn.Chain(AddsMask(), layer)(1, mask=10) == 21


def test_rematerialised_blocks_are_all_masked():
    a, b = nn.TransformerBlock(4, 2), nn.TransformerBlock(4, 2)
    model = nn.Chain(fl.remat(a), fl.remat(b))
    assert_close(*fl.jit(lambda: (model(X, mask=MASK), b(a(X, mask=MASK), mask=MASK)))())


def test_lengths_causal_and_positions_reach_their_layers():
    layers = [nn.Dense(4, 4), nn.SinusoidalPositions(), nn.GRU(4, 4)]
    dense, table, gru, block = *layers, nn.TransformerBlock(4, 2, rotary=True)
    model, positions = nn.Chain(*layers, Wrapper(block)), np.array([[0, 2, 7], [5, 1, 1]])

    def both():
        x = gru(table(dense(X), positions=positions), lengths=LENGTHS)
        expected = block(x, mask=MASK, causal=True, positions=positions)
        return model(X, lengths=LENGTHS, causal=True, positions=positions), expected

    assert_close(*fl.jit(both)())


def test_a_keyword_that_no_layer_takes_is_an_error():
    with pytest.raises(TypeError, match="mask"):
        nn.Chain(ops.relu, Wrapper(ops.relu))(X, mask=MASK)
    with pytest.raises(TypeError, match="mask"):
        nn.Parallel(operator.add, ops.relu, ops.relu)(X, mask=MASK)


def test_a_cache_that_a_later_layer_would_miss_is_refused():
    block = nn.TransformerBlock(4, 2)
    with pytest.raises(ValueError, match=r"first layer gets cache=.*layer 2"):
        nn.Chain(block, ops.relu, fl.remat(block))(X, cache=nn.KVCache())


def test_a_layer_that_might_use_its_options_itself_is_named():
    with pytest.warns(UserWarning, match="PreNorm does not get mask="):
        assert nn.Chain(AddsMask(), nn.Chain(PreNorm(ops.identity)))(1, mask=10) == 11

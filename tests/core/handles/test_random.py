import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from fluxlet.core import RandomStream, using_stream


def words():
    return jax.random.key_data(fl.next_key())


def mask_of(layer):
    return lambda: layer(jnp.ones(64)) > 0


def repeated(draw):
    """Many draws, through each transform and through a nest of them."""

    def in_scan():
        return fl.scan(lambda *_: (None, draw()), None, length=3)[1]

    def in_vmap(f):
        return fl.vmap(lambda _: f())(jnp.arange(3))

    return [
        draw(),
        *in_scan(),
        *in_vmap(draw),
        *in_vmap(in_scan).reshape(9, -1),
        *in_vmap(lambda: in_vmap(draw)).reshape(9, -1),
        fl.remat(draw)(),
        fl.cond(True, draw, draw),
        draw(),
    ]


@pytest.mark.parametrize("source", ["next_key", "dropout"])
def test_every_step_call_iteration_and_example_draws_afresh(source):
    draw = words if source == "next_key" else mask_of(fl.trainmode(nn.Dropout(0.5)))
    step = fl.jit(lambda: repeated(draw))
    drawn = [draw(), *step(), *step(), *fl.vmap(lambda _: draw())(jnp.arange(3)), draw()]
    assert len({np.asarray(each).tobytes() for each in drawn}) == len(drawn) == 61


@pytest.mark.parametrize("transform", [lambda f: f, fl.jit, fl.remat, fl.vmap])
def test_the_backward_pass_uses_the_same_mask(transform):
    dropout, x = transform(nn.Dropout(0.5)), jnp.ones((2, 32))

    def loss(x):
        y = dropout(x)
        return (y**2).sum(), y

    (_, y), grad = fl.value_and_gradient(loss, x, has_aux=True, training=True)
    assert 0 < (y == 0).sum() < 64
    np.testing.assert_array_equal(grad, 4 * y)


def test_a_seed_repeats_a_program_whether_or_not_it_compiles():
    compiled = fl.jit(words)

    def program(seed):
        fl.seed(seed)
        return np.array([words(), compiled(), compiled(), nn.Dense(1, 2).weight.value[0]])

    assert (program(1) == program(1)).all()
    assert (program(1) != program(2)).all()


@pytest.mark.parametrize(("seed", "error"), [(-1, ValueError), (1.5, TypeError), (None, TypeError)])
def test_bad_seeds(seed, error):
    with pytest.raises(error, match="seed"):
        fl.seed(seed)


def test_random_state_is_state():
    layer = fl.trainmode(nn.Dropout(0.5))
    saved, draw = fl.state(layer), mask_of(layer)
    first = draw()
    fl.load_state(layer, saved)
    assert (draw() == first).all()


def test_cloned_layers_do_not_share_their_masks():
    layer = fl.trainmode(nn.Dropout(0.5))
    masks = [mask_of(each)() for each in (copy.deepcopy(layer), copy.deepcopy(layer), layer)]
    assert len({np.asarray(mask).tobytes() for mask in masks}) == 3


def test_a_stream_gives_the_same_keys_compiled_or_not_and_they_look_uniform():
    stream = RandomStream()
    start = stream.value
    with using_stream(stream):
        eager = [words(), words()]
        stream.set_value(start)
        keys = np.asarray(fl.scan(lambda *_: (None, words()), None, length=4096)[1])
    np.testing.assert_array_equal(keys[:2], eager)
    bits = np.unpackbits(keys.view(np.uint8), axis=1)
    # Six standard deviations, for the bits and for how they change from one key to the next.
    for sample in (bits, bits[1:] ^ bits[:-1]):
        assert abs(sample.mean(axis=0) - 0.5).max() < 6 * 0.5 / 64

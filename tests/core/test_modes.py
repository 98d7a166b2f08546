import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from fluxlet.core import RandomStream, flags, load_flags, using_stream
from tests.core.models import Counter, Linear, Stack, X, total


def test_the_automatic_mode_is_training_inside_a_gradient():
    model = Stack(Counter(), Linear())
    compiled = fl.jit(model)
    model(X), compiled(X), fl.gradient(total, model, X, training=False)
    assert int(model.layers[0].calls) == 0
    fl.gradient(total, model, X), fl.gradient(lambda x: compiled(x).sum(), X)
    assert int(model.layers[0].calls) == 2
    assert not model.training


@pytest.mark.parametrize(
    ("pin", "mode", "inside", "outside"),
    [
        (fl.testmode, True, False, False),
        (fl.testmode, False, True, True),
        (fl.trainmode, True, True, True),
        (fl.trainmode, False, False, False),
        (fl.testmode, "auto", True, False),
        (fl.trainmode, None, True, False),
    ],
)
def test_pins(pin, mode, inside, outside):
    layer = fl.trainmode(Counter())
    tree = {"a": [layer]}
    assert pin(tree, mode) is tree
    assert layer.training is outside
    assert fl.gradient(lambda x: x * layer.training, 1.0) == inside


@pytest.mark.parametrize("mode", ["train", 1, 0.0, [], np.ones(2)])
def test_other_modes_are_refused(mode):
    with pytest.raises(ValueError, match="auto"):
        fl.testmode(Counter(), mode)


def test_the_mode_is_not_an_attribute_to_set():
    with pytest.raises(AttributeError, match=r"fl\.trainmode"):
        Counter().training = True


def test_a_subtree_in_test_mode_keeps_its_statistics_while_the_rest_trains():
    model = nn.Chain(fl.testmode(nn.BatchNorm(1)), nn.BatchNorm(1, eps=0.0))
    model[0].eps = 0.0
    grads = fl.gradient(total, model, np.array([[4.0], [6.0]]))
    assert (model[0].mean.item(), model[0].var.item()) == (0, 1)
    assert (model[1].mean.item(), model[1].var.item()) == pytest.approx((0.5, 1.1))
    assert len(grads) == 4


@pytest.mark.parametrize("affine", [True, False])
def test_a_frozen_normalisation_layer_keeps_its_statistics_unless_pinned(affine):
    model = Stack(fl.freeze(nn.BatchNorm(3, affine=affine)), Linear())
    step = fl.jit(lambda: fl.gradient(total, model, X))
    step()
    assert not model.layers[0].mean.value.any()
    fl.trainmode(model)
    step()
    assert model.layers[0].mean.value.all()


def test_flags_can_be_saved_and_restored():
    source, target = Stack(Linear(), Counter()), fl.freeze(fl.trainmode(Stack(Linear(), Counter())))
    source.layers[0].bias.freeze()
    fl.testmode(source.layers[1])
    load_flags(target, json.loads(json.dumps(flags(source))))
    assert flags(target) == {"frozen": ["layers.0.bias"], "modes": {"layers.1": False}}
    with pytest.raises(ValueError, match="elsewhere"):
        load_flags(target, {"frozen": ["elsewhere"], "modes": {}})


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

    (_, y), grad = fl.value_and_gradient(loss, x, has_aux=True)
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

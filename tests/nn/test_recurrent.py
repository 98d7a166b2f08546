import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.nn.cases import SEQUENCES, build
from tests.nn.comparison import assert_matches_pytorch
from tests.oracle import assert_close, normal

X, LENGTHS = normal(*SEQUENCES), np.array([3, 5])
KINDS = ["RNN", "LSTM", "GRU"]


def on_packed(layer, w, x, state):
    """PyTorch's outputs and last state, for sequences of `LENGTHS`."""
    from torch.nn.utils import rnn

    from tests.nn.in_torch import recurrent_call

    packed = rnn.pack_padded_sequence(x, LENGTHS, True, enforce_sorted=False)
    y, state = recurrent_call(layer, w, packed, state)
    return rnn.pad_packed_sequence(y, True)[0], state


def as_state(kind, parts):
    return tuple(parts) if kind == "LSTM" else parts[0]


@pytest.mark.parametrize("kind", KINDS)
def test_lengths_and_states_in_both_directions_match_packed_sequences(kind):
    def ours(layer, x, start):
        padded = jnp.where((np.arange(5) < LENGTHS[:, None])[..., None], x, np.nan)
        state = [as_state(kind, start[:, direction]) for direction in (0, 1)]
        y, states = layer(padded, state, lengths=LENGTHS, return_state=True)
        return y, jax.tree.map(lambda *parts: jnp.stack(parts), *states)

    def theirs(layer, w, x, start):
        return on_packed(layer, w, x, as_state(kind, start))

    layer = build(f"Bidirectional({kind}(4, 3))")
    assert_matches_pytorch(layer, ours, theirs, X, normal(2, 2, 2, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cell_scanned_over_time_is_the_layer(kind):
    layer, cell = (build(f"{kind}{end}(4, 3)") for end in ("", "Cell"))

    def run(x):
        first = cell(x[:, 0])
        last, _ = fl.scan(lambda state, x: (cell(x, state), None), first, x.swapaxes(0, 1)[1:])
        return last, layer(x, return_state=True)[1]

    assert_close(*fl.jit(run)(X))


@pytest.mark.parametrize("kind", KINDS)
def test_the_program_does_not_grow_with_the_length(kind):
    params, state, apply = fl.functional(getattr(nn, kind)(4, 3))
    gradient = jax.jit(jax.grad(lambda params, x: apply(params, state, x)[0].sum()))
    short, long = (gradient.lower(params, np.ones((2, n, 4))).as_text() for n in (20, 2000))
    assert short.count("\n") == long.count("\n")


@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_sums_the_gradient_of_every_step(kind):
    layer = getattr(nn, kind)(1, 1, init=nn.init.ones, hidden_init=nn.init.zeros)

    def gradient(model):
        grads = fl.gradient(lambda m: m(np.ones((1, 2048, 1))).astype(np.float32).sum(), model)
        return grads["hidden_weight"]

    half = fl.bf16(layer)
    assert_close(*fl.jit(lambda: (gradient(half), gradient(layer)))(), 3e-2)


def test_a_learnt_state_serves_every_example():
    layer, start = nn.GRU(4, 3), fl.Param(normal(3))
    assert_close(*fl.jit(lambda: (layer(X, start), layer(X, jnp.stack([start.value] * 2))))())


@pytest.mark.parametrize("closed_over", [False, True])
def test_an_activation_with_weights_gets_its_gradient(closed_over):
    eye, scale = nn.init.identity, nn.Scale(1, bias=False)
    layer = nn.RNN(1, 1, (lambda x: scale(x)) if closed_over else scale, init=eye, hidden_init=eye)
    # The two outputs are a and a * (1 + a), at a scale a of 1.
    grads = fl.jit(lambda: fl.gradient(lambda _: layer(np.ones((1, 2, 1))).sum(), scale))()
    assert grads["weight"].item() == 4


def test_an_activation_sees_a_change_to_what_it_closes_over():
    settings = {"gain": 1}
    layer = nn.RNN(1, 1, lambda x: settings["gain"] * x, init=nn.init.ones)
    for gain in (2, 3):
        settings["gain"] = gain
        assert layer(np.ones((1, 1, 1))).item() == gain


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_given_weight_decides_the_type_of_the_others(kind, gates):
    layer = getattr(nn, kind)(1, 1, init=np.ones((1, gates), jnp.bfloat16))
    assert {param.dtype for param in fl.params(layer)} == {jnp.dtype(jnp.bfloat16)}


def test_a_length_out_of_range_is_an_error_or_nan():
    layer = nn.RNN(4, 3)
    compiled = fl.jit(lambda lengths: layer(X, lengths=lengths))
    for length in (-1, 6):
        with pytest.raises(ValueError, match=f"0 to 5; got {length}"):
            layer(X, lengths=[0, length])
        empty, wrong = np.asarray(compiled(np.array([0, length])))
        assert not empty.any()
        assert np.isnan(wrong).all()


def test_a_wrong_state_is_named():
    with pytest.raises(TypeError, match=r"pair \(h, c\)"):
        nn.LSTM(4, 3)(X, np.zeros((2, 3)))
    with pytest.raises(ValueError, match=r"state of shape \(2, 3\).*got \(1, 2, 3\)"):
        nn.GRU(4, 3)(X, np.zeros((1, 2, 3)))


@pytest.mark.parametrize(
    "code", ["RNN(4, 3, relu, layers=3)", "Bidirectional(LSTM(4, 3, layers=2, proj_size=2))"]
)
def test_a_stack_has_pytorchs_states(code):
    def ours(layer, x, h, c=None):
        if c is None:
            return layer(x, h, lengths=LENGTHS, return_state=True)
        start = [(h[direction::2], c[direction::2]) for direction in (0, 1)]
        y, states = layer(x, start, lengths=LENGTHS, return_state=True)
        return y, jax.tree.map(lambda *parts: jnp.stack(parts, 1).reshape(4, 2, -1), *states)

    def theirs(layer, w, x, h, c=None):
        return on_packed(layer, w, x, h if c is None else (h, c))

    start = [normal(4, 2, 2), normal(4, 2, 3)] if "LSTM" in code else [normal(3, 2, 3)]
    assert_matches_pytorch(build(code), ours, theirs, X, *start)


def test_dropout_acts_between_the_layers_and_only_in_training():
    layer = build("GRU(4, 3, layers=2, dropout=1.0)")
    (lower, upper), training = layer.stack, fl.trainmode(fl.f32(layer))
    results = fl.jit(lambda: (layer(X), upper(lower(X)), training(X), upper(0 * lower(X))))()
    assert_close(*results[:2])
    assert_close(*results[2:])
    with pytest.warns(UserWarning, match="with one it does nothing") as caught:
        nn.GRU(4, 3, dropout=0.5)
    assert caught[0].filename == __file__


def test_both_directions_of_a_stack_leave_the_given_layer_as_it_was():
    given = nn.GRU(..., 3, layers=2)
    both = fl.autosize(nn.Bidirectional(given), SEQUENCES)
    assert [m.stack[1].weight.shape for m in (given, both.forward)] == [(3, 9), (6, 9)]
    assert repr(both).count("GRU(4, 3, layers=2)") == 2
    assert nn.Bidirectional(both.forward).forward.stack[1].weight is both.forward.stack[1].weight
    with pytest.raises(ValueError, match="got 2 and 1"):
        nn.Bidirectional(given, nn.GRU(4, 3))


def test_both_directions_of_a_frozen_stack_are_frozen():
    both = nn.Bidirectional(fl.freeze(nn.GRU(4, 3, layers=2)))
    assert both.forward.stack[1].weight.frozen
    assert both.backward.stack[1].weight.frozen


def test_a_stack_says_where_its_weights_are():
    with pytest.raises(AttributeError, match=r"\.stack\[0\]\.weight"):
        _ = nn.GRU(4, 3, layers=2).weight


def test_a_state_for_one_layer_is_not_taken_for_a_stacks():
    with pytest.raises(ValueError, match=r"\(2, N, features\).*got \(2, 3\)"):
        nn.GRU(4, 3, layers=2)(X, np.zeros((2, 3)))


def test_default_layers_keep_their_paths():
    assert set(fl.state(nn.LSTM(4, 3))) == {"weight", "bias", "hidden_weight"}
    assert set(fl.state(nn.BatchNorm(4))) == {"weight", "bias", "mean", "var"}


@pytest.mark.parametrize("name", ["activation", "weight", "bias"])
def test_a_stack_refuses_an_edit_that_none_of_its_layers_would_see(name):
    with pytest.raises(AttributeError, match=rf"its own {name}, as in \.stack\[0\]"):
        setattr(nn.RNN(3, 4, layers=2), name, None)

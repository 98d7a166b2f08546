import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet.ops.recurrent import gru, lstm
from tests.oracle import assert_close, normal, value_and_gradients

GATES = {"LSTM": 4, "GRU": 3}


def arguments(kind, examples, steps, hidden):
    """x, h, an LSTM's c or a GRU's hidden bias, both weights and the bias."""
    width = GATES[kind] * hidden
    third = (examples, hidden) if kind == "LSTM" else (width,)
    shapes = [
        (examples, steps, 5),
        (examples, hidden),
        third,
        (5, width),
        (hidden, width),
        (width,),
    ]
    arrays = [normal(*shape, seed=2 + i) for i, shape in enumerate(shapes)]
    arrays[4] /= np.sqrt(hidden)
    return arrays


def joined(kind, lengths):
    """The op with the outputs and then the last state along axis 1."""

    def run(x, h, third, *weights):
        if kind == "LSTM":
            y, state = lstm(x, (h, third), *weights, lengths)
        else:
            y, *state = gru(x, h, *weights, third, lengths)
        return jnp.concatenate([y, jnp.stack(state, 1)], 1)

    return run


def in_pytorch(kind, lengths, arrays):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    x, h, third, weight, hidden_weight, bias = tensors
    weights = {"weight_ih_l0": weight.T, "weight_hh_l0": hidden_weight.T, "bias_ih_l0": bias}
    weights["bias_hh_l0"] = 0 * bias if kind == "LSTM" else third
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    state = (h[None], third[None]) if kind == "LSTM" else h[None]
    layer = getattr(torch.nn, kind)(5, h.shape[1])
    y, state = torch.func.functional_call(layer, weights, (packed, state))
    y = torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.shape[1])[0]
    y = torch.cat([y, torch.cat(list(state)).reshape(-1, *h.shape).transpose(0, 1)], 1)
    return y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(normal(*y.shape, seed=1)))


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    ("sizes", "ragged", "dtype"),
    [
        ((2, 1, 3), False, np.float32),
        ((1, 2, 1), False, np.float32),
        ((53, 9, 21), True, np.float32),
        ((5, 30, 200), False, np.float32),
        ((4, 6, 3), True, np.float64),
    ],
)
def test_matches_pytorch_in_float64(kind, sizes, ragged, dtype):
    arrays, (examples, steps, _) = arguments(kind, *sizes), sizes
    lengths = np.random.default_rng(0).integers(1 if ragged else steps, steps + 1, examples)
    run = joined(kind, lengths if ragged else None)
    results = value_and_gradients(run, *(jnp.asarray(a, dtype) for a in arrays))
    for ours, theirs in zip(results, in_pytorch(kind, lengths, arrays), strict=True):
        assert ours.dtype == dtype
        assert_close(ours, theirs.numpy(), 2e-5 if dtype is np.float32 else 1e-12)


@pytest.mark.parametrize("kind", GATES)
def test_padding_is_never_read_and_an_empty_example_keeps_its_state(kind):
    x, h, *others = arguments(kind, 3, 4, 6)
    x[0], x[1, 2:] = np.nan, np.inf
    y, dx, dh, *rest = value_and_gradients(joined(kind, np.array([0, 2, 4])), x, h, *others)
    assert all(np.isfinite(result).all() for result in (y, dx, dh, *rest))
    assert not np.any([y[0, :4], y[1, 2:4].repeat(2, 0)])
    np.testing.assert_array_equal(y[0, 4], h[0])
    np.testing.assert_array_equal(dh[0], normal(*y.shape, seed=1)[0, 4])


@pytest.mark.parametrize("kind", GATES)
def test_nan_spreads_forward_in_its_own_example(kind):
    x, *others = arguments(kind, 2, 4, 19)
    x[1, 2, 0], x[0, 1, 0] = np.nan, 1e30
    y = joined(kind, None)(x, *others)
    expected = np.zeros(y.shape, bool)
    expected[1, 2:] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


def test_small_signals_keep_their_digits():
    x, h, c, weight, hidden_weight, bias = arguments("LSTM", 2, 3, 8)
    arrays = (1e-6 * x, 0 * h, 0 * c, weight, hidden_weight, 0 * bias)
    run = jax.jit(joined("LSTM", None))
    assert_close(run(*arrays), run(*(jnp.asarray(a, np.float64) for a in arrays)))


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4)])
def test_empty_arrays(sizes):
    arrays = arguments("LSTM", *sizes)
    y, *gradients = value_and_gradients(joined("LSTM", None), *arrays)
    np.testing.assert_array_equal(y[:, -2], arrays[1])
    assert not np.any(gradients[4])


@pytest.mark.parametrize(
    ("index", "shape", "message"),
    [
        (0, (2, 3, 4), r"input of shape \(N, T, 5\)"),
        (1, (3, 4), r"state with the shapes \[\(2, 4\)\]"),
        (2, (4,), r"hidden bias of shape \(12,\)"),
        (3, (5, 16), r"input weight of shape \(in, 12\)"),
        (4, (4, 16), r"\(hidden, 3 \* hidden\)"),
    ],
)
def test_wrong_shapes_are_named(index, shape, message):
    arrays = arguments("GRU", 2, 3, 4)
    arrays[index] = np.zeros(shape)
    with pytest.raises(ValueError, match=message):
        joined("GRU", None)(*arrays)

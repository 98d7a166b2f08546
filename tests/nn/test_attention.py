import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.nn.cases import build
from tests.nn.comparison import assert_matches_pytorch
from tests.oracle import assert_close, normal

X = normal(2, 6, 8)


def test_masked_cross_attention_matches_pytorch():
    torch = pytest.importorskip("torch")
    from tests.nn.in_torch import attention

    real = np.arange(4) < np.array([[4], [2]])
    assert_matches_pytorch(
        build("MultiHeadAttention(8, 2)"),
        lambda layer, *qkv: layer(*qkv, mask=real[:, None, None]),
        lambda *args: attention(*args, key_padding_mask=torch.tensor(~real)),
        *(X, normal(2, 4, 8), normal(2, 4, 8, seed=1)),
    )


def test_a_fully_masked_row_gives_zeros_and_finite_gradients():
    layer, mask = nn.MultiHeadAttention(8, 2), np.tri(6, 6, -1, bool)

    def loss(layer):
        y = layer(X, mask=mask)
        return y.sum(), y

    (_, y), grads = fl.jit(lambda: fl.value_and_gradient(loss, layer, has_aux=True))()
    assert not np.asarray(y)[:, 0].any()
    assert all(np.isfinite(g).all() for g in grads.values())


def test_dropout_acts_only_in_training():
    layer = nn.MultiHeadAttention(8, 2, dropout=0.5)
    compiled = fl.jit(layer)
    np.testing.assert_array_equal(compiled(X), compiled(X))
    fl.trainmode(layer)
    assert (np.asarray(compiled(X)) != np.asarray(compiled(X))).any()


def test_autosize_finds_the_size_of_the_keys():
    layer = nn.MultiHeadAttention(..., 2, key_heads=1)
    fl.autosize(Decoder(layer), X.shape)
    assert (layer.query.weight.shape, layer.value.weight.shape) == ((8, 8), (3, 4))


class Decoder(fl.Module):
    def __init__(self, attention):
        self.attention = attention

    def __call__(self, x):
        return self.attention(x, x[..., :3])


def test_cached_tokens_match_the_whole_sequence_and_compile_once():
    block = build("TransformerBlock(8, 2, causal=True, key_heads=1, rotary=True)")
    step, cache = fl.jit(lambda x, cache: block(x, cache=cache)), block.new_cache(2, 6)
    expected = fl.jit(block)(X)
    for _ in range(2):
        parts = [step(x, cache) for x in np.split(X, [3, 4, 5], 1)]
        assert_close(np.concatenate(parts, 1), expected)
        assert np.isnan(step(X[:, :1], cache)).all()
        cache.reset()
    assert step.compilations == 2


def test_an_empty_cache_grows_and_takes_a_padding_mask():
    layer, cache, x = build("MultiHeadAttention(8, 2)"), nn.KVCache(), X[:, :4]
    real = (np.arange(4) != np.array([[1], [2]]))[:, None, None]
    parts = [
        layer(x[:, end - 2 : end], mask=real[..., :end], causal=True, cache=cache) for end in (2, 4)
    ]
    expected = fl.jit(lambda: layer(x, mask=real, causal=True))()
    assert_close(np.concatenate(parts, 1), expected)


def test_an_empty_cache_takes_the_layers_precision():
    cache = nn.KVCache()
    fl.f64(nn.MultiHeadAttention(8, 2))(X, cache=cache)
    assert cache.keys.dtype == cache.values.dtype == np.float64


def test_unused_slots_are_hidden_without_causal():
    layer = build("MultiHeadAttention(8, 2)")
    cache = layer.new_cache(2, 9)
    assert_close(*fl.jit(lambda: (layer(X, cache=cache), layer(X)))())


def test_a_cache_of_the_wrong_shape_is_named_and_left_alone():
    layer = nn.MultiHeadAttention(8, 2)
    for cache in (nn.KVCache(), layer.new_cache(1, 8), layer.new_cache(2, 5)):
        with pytest.raises(ValueError, match=r"cannot hold.*new_cache"):
            fl.jit(layer)(X, cache=cache)
        assert cache.length.value == 0


def test_a_failed_call_adds_nothing_to_the_cache():
    layer, cache = nn.MultiHeadAttention(8, 2), nn.KVCache()
    with pytest.raises(ValueError, match="mask"):
        layer(X[:, :2], mask=np.ones((5, 1, 1, 2), bool), cache=cache)
    assert cache.length.value == 0


def test_a_mask_must_be_unambiguous():
    layer = fl.jit(nn.MultiHeadAttention(8, 2))
    with pytest.raises(ValueError, match=r"\(2, 6, 6\) is ambiguous"):
        layer(X, mask=np.ones((2, 6, 6), bool))
    with pytest.raises(TypeError, match="boolean mask"):
        layer(X, mask=np.zeros((6, 6)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.SinusoidalPositions(), (2, 6, 5)), (nn.RotaryPositions(), (2, 6, 1, 4))],
)
def test_each_example_may_start_at_its_own_position(layer, shape):
    def run(x):
        whole, parts = layer(x), jnp.stack([x[0, 1:4], x[1, 3:]])
        return layer(parts, np.array([1, 3])), jnp.stack([whole[0, 1:4], whole[1, 3:]])

    assert_close(*fl.jit(run)(normal(*shape)))

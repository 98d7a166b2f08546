"""What pretrained architectures ask of attention: its options, wrappers and caches."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.nn.cases import Wrapper, build
from tests.nn.comparison import assert_matches_pytorch
from tests.oracle import assert_close, normal

X, MEMORY = normal(2, 6, 8), normal(2, 5, 8)
LENGTHS = np.array([5, 2])


def qwen():
    layer = build(
        "MultiHeadAttention(8, 4, key_heads=2, head_size=6, window=3, query_norm=RMSNorm(6), "
        "key_norm=RMSNorm(6), rotary=RotaryPositions(frequencies=[1, 0.3, 0.02]))"
    )
    layer.output.bias = None
    return layer


def test_lengths_a_bias_and_the_weights_match_pytorch():
    torch = pytest.importorskip("torch")
    from tests.nn.in_torch import attention_weights

    def ours(layer, q, k, bias):
        y, weights = layer(q, k, key_lengths=LENGTHS, bias=bias, return_weights=True)
        return jnp.concatenate([y.ravel(), weights.ravel()])

    def theirs(layer, w, q, k, bias):
        hidden = torch.tensor(np.where(np.arange(5) < LENGTHS[:, None], 0, -np.inf)).to(q.dtype)
        options = {"key_padding_mask": hidden, "attn_mask": bias, "average_attn_weights": False}
        module = torch.nn.MultiheadAttention(8, 2, batch_first=True)
        results = torch.func.functional_call(module, attention_weights(w), (q, k, k), options)
        return torch.cat([result.flatten() for result in results])

    assert_matches_pytorch(build("MultiHeadAttention(8, 2)"), ours, theirs, X, MEMORY, normal(6, 5))


def test_norms_frequencies_positions_a_scale_and_a_window_match_pytorch():
    torch = pytest.importorskip("torch")
    layer, positions = qwen(), np.array([[0, 1, 2, 3, 4, 5], [9, 4, 4, 0, 1, 30]])
    layer.scale = 0.7
    turns = torch.tensor(np.exp(1j * positions[:, None, :, None] * np.array([1, 0.3, 0.02])))

    def theirs(layer, w, x):
        def heads(name):
            return (
                (x @ w[f"{name}.weight"] + w[f"{name}.bias"]).unflatten(-1, (-1, 6)).transpose(1, 2)
            )

        def turned(name):
            y = torch.nn.functional.rms_norm(heads(name), (6,), w[f"{name}_norm.weight"], 1e-6)
            y = torch.complex(*y.chunk(2, -1)) * turns
            return torch.cat([y.real, y.imag], -1).to(x.dtype)

        band = torch.ones(6, 6, dtype=torch.bool).tril().triu(-2)
        y = torch.nn.functional.scaled_dot_product_attention(
            turned("query"), turned("key"), heads("value"), band, scale=0.7, enable_gqa=True
        )
        return y.transpose(1, 2).flatten(2) @ w["output.weight"]

    assert_matches_pytorch(layer, lambda m, x: m(x, causal=True, positions=positions), theirs, X)


def test_ragged_prompts_and_a_compiled_loop_equal_each_row_alone():
    layer, prompts, new = qwen(), normal(3, 4, 8), normal(3, 3, 8)
    real = np.array([[1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0]], bool)

    def decode(cache):
        mask = np.pad(real, ((0, 0), (0, 5)), constant_values=True)[:, None, None]
        options = {"mask": mask, "causal": True, "cache": cache}
        first = layer(prompts, positions=real.cumsum(1) - 1, **options)

        def step(position, x):
            return position + 1, layer(x[:, None], positions=position[:, None], **options)[:, 0]

        return first, fl.scan(step, jnp.asarray(real.sum(1)), new.swapaxes(0, 1))[1]

    first, later = map(np.asarray, fl.jit(decode)(layer.new_cache(3, 9)))
    alone = fl.jit(lambda x: layer(x[None], causal=True)[0])
    for row, kept in enumerate(real):
        expected = alone(np.concatenate([prompts[row, kept], new[row]]))
        assert_close(np.concatenate([first[row, kept], later[:, row]]), expected)


def test_a_bias_and_the_weights_cover_the_cached_tokens():
    layer, bias = build("MultiHeadAttention(8, 2, scale=1, head_size=3)"), normal(1, 2, 6, 8)
    cache, step = layer.new_cache(2, 8), fl.jit(layer)
    options = {"causal": True, "return_weights": True}
    y, weights = map(np.asarray, step(X, bias=bias[..., :6], **options))
    for part in (slice(0, 3), slice(3, 6)):
        ours = step(X[:, part], bias=bias[:, :, part], cache=cache, **options)
        assert_close(ours[0], y[:, part])
        assert_close(ours[1], np.pad(weights[:, :, part], [(0, 0)] * 3 + [(0, 2)]))


@pytest.mark.parametrize("kind", ["growing", "fixed", "cross_cache"])
def test_cross_attention_stores_its_keys_once(kind):
    layer = build("MultiHeadAttention(8, 2)")
    expected = fl.jit(layer)(X, MEMORY, key_lengths=LENGTHS)
    step, cache, memory = fl.jit(layer), layer.new_cache(2, 7), MEMORY
    if kind == "growing":
        step, cache = layer, nn.KVCache()
    elif kind == "cross_cache":
        cache, memory = fl.jit(layer.cross_cache)(MEMORY), None
    parts = []
    for x in np.split(X, 3, 1):
        parts.append(step(x, memory, key_lengths=LENGTHS, cache=cache))
        layer.key.weight.set_value(np.zeros((8, 8)))  # Only stored keys are still right.
    assert_close(np.concatenate(parts, 1), expected)
    assert cache.length.value == 5


def test_keys_that_could_be_new_tokens_are_added_with_a_warning():
    layer = nn.MultiHeadAttention(8, 2)
    cache = layer.new_cache(2, 12)
    fl.jit(layer)(X, X, X, causal=True, cache=cache)
    with pytest.warns(UserWarning, match="cross_cache"):
        fl.jit(layer)(X, X, X, cache=cache)
    assert cache.length.value == 12


@pytest.mark.parametrize("cached", [False, True])
def test_a_padding_mask_that_could_be_a_mask_of_queries_warns(cached):
    layer = nn.MultiHeadAttention(8, 2)
    cache = layer.new_cache(2, 2) if cached else None
    with pytest.warns(UserWarning, match=r"read as \(T, S\).*key_lengths"):
        fl.jit(layer).lower(X[:, :2], mask=np.tri(2, dtype=bool), cache=cache)


@pytest.mark.parametrize("wrap", [Wrapper, fl.remat])
def test_every_part_of_a_block_can_be_wrapped(wrap):
    block = fl.f64(build("TransformerBlock(8, 2, causal=True, dropout=0.1)"))
    expected, attention = fl.jit(block)(X), block.attention
    parts = {attention: "query key value output", block: "linear1 linear2 norm1 norm2 attention"}
    for owner, names in parts.items():
        for name in names.split():
            plain = getattr(owner, name)
            setattr(owner, name, wrap(plain))
            assert f"{name}={type(wrap(plain)).__name__}(" in repr(block)
            setattr(owner, name, plain)
    for owner, names in parts.items():
        for name in names.split():
            setattr(owner, name, wrap(getattr(owner, name)))
    cache = block.new_cache(2, 6)
    assert cache.keys.dtype == np.float64
    assert_close(fl.jit(block)(X, cache=cache), expected)


def test_head_size_scale_window_and_a_removed_bias_are_printed():
    code = "TransformerBlock(8, 2, head_size=3, scale=1, window=4)"
    assert repr(build(code)).startswith(code)
    assert "output=Dense(24, 8, bias=False)" in repr(qwen())


def test_a_pickle_without_the_newer_attributes_runs():
    block = build("TransformerBlock(8, 2, rotary=True)")
    old = pickle.loads(pickle.dumps(block))
    del old.attention.rotary.frequencies
    for name in ("head_size", "scale", "window", "query_norm", "key_norm"):
        delattr(old.attention, name)
    assert repr(old) == repr(block)
    assert_close(*fl.jit(lambda: (old(X), block(X)))())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X, key_lengths=LENGTHS, cache=nn.KVCache()), "mask of its slots"),
        (lambda m: m(X, MEMORY, cache=nn.KVCache()), "does not count the queries"),
        (lambda m: m(X, positions=np.arange(2)), r"positions of shape \(2, 6\)"),
        (lambda m: m.rotary(np.ones((1, 1, 1, 4))), "each of the 3 frequencies"),
        (lambda m: m.cross_cache(MEMORY).reset(), "make another"),
    ],
)
def test_mistakes_are_named(call, message):
    layer = qwen()
    with pytest.raises(ValueError, match=message):
        fl.jit(lambda: call(layer))()


@pytest.mark.parametrize("positions", [np.arange(128), np.arange(512).reshape(4, 128) % 100])
def test_a_large_input_is_turned_through_stored_tables_as_its_rows_are(positions):
    rotary, x = nn.RotaryPositions(), normal(4, 128, 4, 16)

    def there_and_back(x, positions):
        y, pull_back = jax.vjp(lambda x: rotary(x, positions=positions), x)
        return y, *pull_back(y)

    turn = jax.jit(there_and_back)
    y, back = turn(x, positions)
    assert_close(y[3:], turn(x[3:], np.atleast_2d(positions)[-1])[0], 1e-5)
    assert_close(back, x, 1e-5)

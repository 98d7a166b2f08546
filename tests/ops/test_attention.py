import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from tests.oracle import assert_close, assert_matches_float64, normal, value_and_gradients

EACH_ROUTE = pytest.mark.parametrize(
    ("queries", "dtype"),
    [(1, np.float32), (70, np.float32), (70, np.float64)],
    ids=["decoding", "tiled", "plain"],
)


def oracle(q, k, v, bias=0, *, mask=True, causal=False):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("nthd,nshd->nhts", q, k) / np.sqrt(q.shape[-1]) + bias
    queries, keys = scores.shape[2:]
    if causal:
        mask = mask & (np.arange(keys) - keys <= np.arange(queries)[:, None] - queries)
    weights = jax.nn.softmax(scores, where=np.broadcast_to(mask, scores.shape))
    return jnp.einsum("nhts,nshd->nthd", weights, v)


def inputs(queries, keys, dtype=np.float32, examples=2):
    lengths = enumerate((queries, keys, keys))
    return [jnp.asarray(normal(examples, n, 2, 8, seed=2 + i), dtype) for i, n in lengths]


@pytest.mark.parametrize("seed", range(16))
def test_random_problems_match_float64(seed):
    rng = np.random.default_rng(seed)
    n, key_heads, group = rng.integers(1, 4, 3)
    queries, keys = rng.integers(1, [150 if seed % 3 else 4, 150])
    size, value_size = rng.integers(1, 70, 2)
    full = (n, key_heads * group, queries, keys)
    mask_shape, bias_shape = np.where(rng.random((2, 4)) < 0.6, full, 1)
    options = {"causal": bool(seed & 1)} | (
        {"mask": rng.random(mask_shape) < 0.8} if seed & 2 else {}
    )
    arrays = [
        normal(n, queries, key_heads * group, size),
        normal(n, keys, key_heads, size, seed=2),
        normal(n, keys, key_heads, value_size, seed=3),
        *([normal(*bias_shape[:3], keys)] if seed & 4 else []),
    ]
    assert_matches_float64(
        lambda q, k, v, bias=None: ops.attention(q, k, v, bias=bias, **options),
        functools.partial(oracle, **options),
        *arrays,
    )


def test_a_long_sequence_with_few_heads_and_a_sliding_window():
    distance = np.arange(700)[:, None] - np.arange(700)
    options = {"mask": distance < 150, "causal": True}
    ours, theirs = (functools.partial(f, **options) for f in (ops.attention, oracle))
    assert_matches_float64(ours, theirs, *inputs(700, 700, examples=1))


@pytest.mark.parametrize("seed", range(8))
def test_random_windows_lengths_and_scales_match_float64(seed):
    rng = np.random.default_rng(seed)
    queries, keys, window = rng.integers([1, 70, 1], [300 if seed % 3 else 3, 300, 100]).tolist()
    lengths, scale, causal = np.array([keys, rng.integers(keys)]), rng.random(), bool(seed & 1)
    near = abs(np.arange(keys - queries, keys)[:, None] - np.arange(keys)) < window
    mask = near & (np.arange(keys) < lengths[:, None, None, None])
    options = {"window": window, "key_lengths": lengths, "scale": scale, "causal": causal}
    assert_matches_float64(
        lambda q, k, v, bias: ops.attention(q, k, v, bias=bias, **options),
        lambda q, *rest: oracle(q * scale * 8**0.5, *rest, mask=mask, causal=causal),
        *inputs(queries, keys),
        normal(1, 2, queries, keys),
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((2, 5), bool)}, r"read as \(T, S\).*key_lengths"),
        ({"bias": np.ones((2, 5))}, r"read as \(T, S\)"),
        ({"mask": np.ones((2, 2, 5), bool)}, r"read as \(heads, T, S\)"),
    ],
)
def test_a_first_axis_that_could_be_the_batch_warns(options, message):
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(functools.partial(ops.attention, **options), *inputs(2, 5))


def test_matches_pytorch():
    torch = pytest.importorskip("torch")
    q, k, v = normal(2, 30, 4, 8), normal(2, 30, 2, 8), normal(2, 30, 2, 8, seed=2)
    tensors = (torch.from_numpy(x).transpose(1, 2) for x in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    assert_close(ops.attention(q, k, v, causal=True), y.transpose(1, 2))


@EACH_ROUTE
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(queries, dtype):
    mask = np.array([False, True, True]).reshape(3, 1, 1, 1)
    bias = np.array([0, -np.inf, 0], np.float32).reshape(3, 1, 1, 1) + np.zeros(80, np.float32)
    attend = functools.partial(ops.attention, mask=mask, bias=bias)
    for result in value_and_gradients(attend, *inputs(queries, 80, dtype, examples=3)):
        assert not np.asarray(result)[:2].any()
        assert np.isfinite(result).all()
        assert np.asarray(result)[2].all()


@EACH_ROUTE
def test_nan_reaches_the_queries_that_see_it(queries, dtype):
    q, k, v = (np.array(x) for x in inputs(queries, 80, examples=4))
    q[0, -1, 0, 7] = k[1, 79, 0, 0] = v[2, 0, 0] = np.nan
    y = ops.attention(*(jnp.asarray(x, dtype) for x in (q, k, v)), causal=True)
    expected = np.zeros(y.shape, bool)
    expected[:2, -1, 0] = expected[2, :, 0] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("bias", [-1e9, np.finfo(np.float32).min])
def test_a_huge_bias_on_every_key_weighs_them_equally(queries, bias):
    q, k, v = inputs(queries, 80)
    biased = functools.partial(ops.attention, q, k, bias=np.full(80, bias, np.float32))
    uniform = functools.partial(ops.attention, 0 * q, k)
    for ours, theirs in zip(*(value_and_gradients(f, v) for f in (biased, uniform)), strict=True):
        assert_close(ours, theirs)


def test_large_scores_do_not_overflow():
    q, k, v = inputs(70, 130)
    assert_matches_float64(ops.attention, oracle, 40 * q, k, v, tolerance=1e-4)


def test_dropout_drops_weights_independently_and_keeps_their_mean():
    q, v = np.zeros((2, 200, 2, 1)), np.broadcast_to(np.eye(200)[:, None], (2, 200, 2, 200))
    first, second = (200 * np.asarray(ops.attention(q, q, v, dropout=0.2)) for _ in range(2))
    np.testing.assert_allclose(np.unique(first), [0, 1.25], rtol=1e-6)
    assert abs(first.mean() - 1) < 0.01
    for other in (second, *(np.roll(first, 1, axis) for axis in range(4))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


def test_dropout_is_the_same_in_every_pass_and_on_every_route():
    def attend(q, k, v, bias):
        return ops.attention(q, k, v, bias=bias, causal=True, dropout=0.3, key=jax.random.key(3))

    def results(dtype):
        y, pull_back = jax.vjp(attend, *inputs(70, 90, dtype), jnp.asarray(normal(70, 90), dtype))
        return y, *pull_back(y)

    for native, plain in zip(results(np.float32), results(np.float64), strict=True):
        assert_close(native, plain)


@pytest.mark.parametrize("options", [{}, {"window": 100, "key_lengths": [5000], "scale": 1}])
def test_the_compiled_program_holds_no_scores(options):
    def loss(q, k, v, padding):
        return ops.attention(q, k, v, mask=padding, causal=True, **options).sum()

    x, padding = jax.ShapeDtypeStruct((1, 8192, 1, 16), np.float32), np.ones(8192, bool)
    program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x, padding).compile()
    assert "8192,8192" not in program.as_text()


@pytest.mark.parametrize(("examples", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_arrays(examples, queries, keys):
    arrays = inputs(queries, keys, examples=examples)
    results = value_and_gradients(functools.partial(ops.attention, causal=True), *arrays)
    for result, like in zip(results, (arrays[0], *arrays), strict=True):
        np.testing.assert_array_equal(result, np.zeros_like(like))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.zeros((2, 3, 8))}, ValueError, r"\(N, T, heads, d\)"),
        ({"q": np.zeros((2, 3, 3, 8))}, ValueError, "multiple of the key heads"),
        ({"v": np.zeros((2, 4, 2, 8))}, ValueError, "one value for each key"),
        ({"mask": np.ones((2, 5), bool)}, ValueError, r"\[:, None, None, :\]"),
        ({"mask": np.ones((3, 5))}, TypeError, "boolean mask"),
        ({"bias": np.ones((3, 5), bool)}, TypeError, "pass booleans as `mask`"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"key_lengths": [5]}, ValueError, r"key_lengths of shape \(2,\)"),
        ({"scale": np.ones(8)}, ValueError, "one number as its scale"),
        ({"dropout": 1}, ValueError, r"dropout in \[0, 1\)"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ops.attention(**dict(zip("qkv", inputs(3, 5), strict=True)) | change)

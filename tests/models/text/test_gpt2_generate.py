"""`GPT2.generate`, and the drawing of tokens."""

import gc

import jax
import numpy as np
import pytest
from scipy import special, stats

import fluxlet as fl
from fluxlet import nn
from fluxlet.models.text.sampling import Rules
from tests.models.text.compiling import compilations
from tests.oracle import normal


def small_model():
    return fl.models.GPT2(12, 64, 8, 2, 1, init=nn.init.normal(std=1.0))


def test_each_token_is_the_likeliest_after_those_before_it():
    model = small_model()
    ids = np.asarray(model.generate([3, 1, 4], 30))
    assert ids[:3].tolist() == [3, 1, 4]
    np.testing.assert_array_equal(ids[3:], np.argmax(fl.jit(model)(ids[None])[0, 2:-1], -1))
    assert model.generate([[3, 1, 4]], 0).tolist() == [[3, 1, 4]]


def test_tokens_lengths_and_sampling_options_compile_nothing_more():
    model = small_model()
    with compilations() as compiled:
        model.generate([[1, 2]] * 5, 2, temperature=1.0, top_k=3, top_p=0.9)
        assert compiled
        compiled.clear()
        for length in (1, 7, 16):
            model.generate(
                [[1] * length] * 5, 2 * length, temperature=length, top_k=length, top_p=0.5
            )
    assert not compiled


def test_sampling_follows_the_seed():
    model = small_model()

    def sampled(seed):
        fl.seed(seed)
        return [model.generate([3], 30, temperature=20.0).tolist() for _ in range(2)]

    first, second = sampled(1)
    assert first != second
    assert len(set(first)) > 6
    assert sampled(1) == [first, second] != sampled(2)


def probabilities(logits, temperature, top_k, top_p, min_p=0):
    order = np.argsort(-logits)[:top_k]
    kept = special.softmax(logits[order].astype(np.float64) / temperature)
    kept = kept[np.cumsum(kept) - kept < (top_p or 1)]
    kept = kept[kept >= min_p * kept[0]]
    result = np.zeros(len(logits))
    result[order[: len(kept)]] = kept / kept.sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        (1, None, None),
        (2.5, 4, None),
        (1, 99, 1),
        (0.7, None, 0.8),
        (2, 5, 0.7),
        (1, 3, 1e-9),
        (1e-40, 2, 0.5),
        (2, None, None, 0.5),
    ],
)
def test_draws_have_the_right_distribution(options):
    logits, draws = normal(12), 20_000
    tokens = Rules(*options).choose(np.tile(logits, (draws, 1)), None, 0)
    counts, expected = np.bincount(tokens, minlength=12), draws * probabilities(logits, *options)
    possible = expected > 0
    np.testing.assert_array_equal(counts > 0, possible)
    assert (
        possible.sum() == 1 or stats.chisquare(counts[possible], expected[possible]).pvalue > 1e-4
    )


@pytest.mark.parametrize(
    ("ids", "count", "options", "error", "cause"),
    [
        ([[1] * 60], 5, {}, ValueError, "context of 64"),
        ([[1, 12]], 1, {}, ValueError, "0 to 11; got 12"),
        ([[-1]], 1, {}, ValueError, "got -1"),
        ([[]], 1, {}, ValueError, "not empty"),
        ([[1], [1, 2]], 1, {}, ValueError, "one length"),
        ([[1.0]], 1, {}, TypeError, "integer"),
        ("Hello", 1, {}, TypeError, "tokenizer"),
        ([[1]], -1, {}, ValueError, "max_new_tokens"),
        ([[1]], 1, {"temperature": -1}, ValueError, "temperature"),
        ([[1]], 1, {"temperature": np.nan}, ValueError, "temperature"),
        ([[1]], 1, {"top_k": 0}, ValueError, "top_k"),
        ([[1]], 1, {"top_k": 0.9}, TypeError, "top_k"),
        ([[1]], 1, {"top_p": 50}, ValueError, "top_p"),
    ],
)
def test_a_wrong_argument_is_named(ids, count, options, error, cause):
    with pytest.raises(error, match=cause):
        small_model().generate(ids, count, **options)


def test_a_broken_model_gives_an_error_and_not_token_0():
    model = small_model()
    model.ln_f.bias.set_value(np.full(8, np.nan))
    with pytest.raises(ValueError, match="not finite"):
        model.generate([3], 1)


def test_generation_keeps_neither_its_caches_nor_the_model_alive():
    def held():
        gc.collect()
        return sum(array.shape in [(8, 256, 2, 4), (13, 8)] for array in jax.live_arrays())

    model = fl.models.GPT2(13, 64, 8, 2, 1)
    model.generate([[1]] * 7, 3)
    assert held() == 1
    del model
    assert held() == 0


def test_a_model_generates_on_another_device_and_in_another_precision():
    model = fl.f32(fl.bf16(small_model()))
    expected = model.generate([3, 1, 4], 8).tolist()
    assert fl.to_device(model, jax.devices()[1]).generate([3, 1, 4], 8).tolist() == expected
    assert fl.bf16(model).generate([3, 1, 4], 8).tolist()[:4] == expected[:4]


def test_generating_inside_a_compiled_function_is_refused():
    model = small_model()
    with pytest.raises(ValueError, match=r"outside fl\.jit"):
        fl.jit(lambda: model.generate([3], 1))()

"""`fl.generate` beside transformers, and on a decoder of one's own."""

import json
import pickle

import jax
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from fluxlet.models.text import decoding, spare_caches
from fluxlet.models.text.sampling import Plans, Rules
from tests.models.comparison import greedy_alone
from tests.models.folders import edit_config, save_gpt2, save_llama
from tests.models.text.compiling import compilations

pytestmark = pytest.mark.usefixtures("quick_compilation")


def prompts_of(*lengths):
    return [np.random.default_rng(n).integers(3, 40, n).tolist() for n in lengths]


PROMPTS = prompts_of(9, 1, 5)


def write_settings(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def reread(theirs, folder):
    return type(theirs).from_pretrained(folder)


class Own(fl.Module):
    def __init__(self):
        self.embed = nn.Embedding(40, 8)
        self.block = nn.TransformerBlock(8, 2, causal=True, rotary=True)
        self.head = nn.Dense(8, 40)

    def __call__(self, ids):
        return self.head(self.block(self.embed(ids)))

    def new_caches(self, batch, capacity):
        return {"block": self.block.new_cache(batch, capacity)}

    def next_logits(self, ids, caches, mask, positions):
        options = {"cache": caches["block"], "mask": mask[:, None, None], "positions": positions}
        return self.head(self.block(self.embed(ids), **options)[:, -1])


@pytest.mark.parametrize(
    ("class_name", "settings", "lengths"),
    [
        ("GPT2LMHeadModel", {}, (9, 1, 36)),
        ("LlamaForCausalLM", {"max_position_embeddings": 512}, (260, 2, 129)),
        ("MistralForCausalLM", {"sliding_window": 4}, (9, 1, 3)),
    ],
)
def test_ragged_prompts_give_transformers_tokens_for_each_alone(
    tmp_path, class_name, settings, lengths
):
    save = save_gpt2 if class_name.startswith("GPT2") else save_llama
    theirs, prompts = save(tmp_path, class_name, **settings), prompts_of(*lengths)
    expected = greedy_alone(theirs, prompts, 12)
    assert len(np.unique(expected)) > 4
    assert fl.generate(fl.models.load(tmp_path), prompts, 12) == expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    return save_gpt2(folder, n_layer=1), folder, fl.models.load(folder)


@pytest.fixture
def model(saved):
    yield saved[2]
    saved[2].generation_config.clear()


def test_each_setting_changes_the_tokens_as_in_transformers(saved, model):
    plain = fl.generate(model, PROMPTS, 12)
    firsts, ends = [row[0] for row in plain], [plain[0][3], plain[2][1]]
    for settings in [
        {"eos_token_id": ends},
        {"eos_token_id": ends, "min_new_tokens": 5},
        {"repetition_penalty": 3.0},
        {"suppress_tokens": ends},
        {"begin_suppress_tokens": firsts},
    ]:
        model.generation_config.clear()
        model.generation_config.update(settings)
        expected = greedy_alone(saved[0], PROMPTS, 12, **settings)
        assert fl.generate(model, PROMPTS, 12) == expected != plain, settings


def test_arguments_come_before_the_models_settings(model):
    plain = fl.generate(model, PROMPTS, 12)
    model.generation_config.update(temperature=50.0, top_k=2)
    assert fl.generate(model, PROMPTS, 12) == plain
    model.generation_config.update(do_sample=True, repetition_penalty=3, eos_token_id=plain[0][0])
    idle = {"repetition_penalty": 1, "end_tokens": []}
    assert fl.generate(model, PROMPTS, 12, temperature=0, **idle) == plain
    assert fl.generate(model, PROMPTS, 12, top_k=1, **idle) == plain

    def first_tokens(**options):
        return {fl.generate(model, PROMPTS, 1, **options)[0][0] for _ in range(40)}

    assert len(first_tokens()) == 2
    assert len(first_tokens(top_k=0)) > 10


def test_a_pretrained_model_draws_from_50_tokens_by_default(tmp_path):
    save_gpt2(tmp_path, vocab_size=99, n_layer=1)
    replies = fl.generate(fl.models.load(tmp_path), [[1]] * 768, 1, temperature=1e6)
    assert len(np.unique(replies)) == 50


@pytest.mark.parametrize("place", ["config.json", "generation_config.json"])
def test_gpt2_stops_at_any_end_token_of_its_files(saved, model, tmp_path, place):
    prompts = [PROMPTS[0][:5], PROMPTS[2]]
    plain = fl.generate(model, prompts, 12)
    ends = [plain[0][2], plain[1][5]]
    theirs = save_gpt2(tmp_path, n_layer=1)
    (tmp_path / "generation_config.json").unlink()
    (edit_config if place == "config.json" else write_settings)(tmp_path, eos_token_id=ends)
    ours, expected = fl.models.gpt2(tmp_path), greedy_alone(reread(theirs, tmp_path), prompts, 12)
    assert {row[-1] for row in expected} == set(ends)
    assert fl.generate(ours, prompts, 12) == expected
    longest = max(map(len, expected))
    repeated = [(row + row[-1:] * 12)[:longest] for row in expected]
    assert ours.generate(prompts, 12)[:, 5:].tolist() == repeated
    ours.end_token = 99
    assert ours.generate(prompts, 12)[:, 5:].tolist() == plain


@pytest.mark.parametrize(
    "setting",
    [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"bad_words_ids": [[1]]}, {"typical_p": 0.5}],
)
def test_a_setting_that_is_not_implemented_is_named(model, setting):
    model.generation_config.update(setting)
    with pytest.raises(ValueError, match=rf"del model.generation_config\['{next(iter(setting))}"):
        fl.generate(model, PROMPTS, 1, temperature=1)
    with pytest.warns(UserWarning, match=next(iter(setting))):
        model.generate([1], 0, temperature=1)


def test_edited_settings_are_saved_and_pickled(model, tmp_path):
    model.generation_config["eos_token_id"] = [7, 8]
    for _ in range(2):
        fl.models.save(tmp_path, model)
    for copy in (fl.models.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert copy.generation_config["eos_token_id"] == [7, 8]


def test_a_padded_batch_is_read_through_its_mask(model):
    ids, mask = np.zeros((3, 9), int), np.zeros((3, 9), int)
    for row, place in enumerate([slice(9), slice(1), slice(4, 9)]):
        ids[row, place], mask[row, place] = PROMPTS[row], 1
    assert fl.generate(model, {"ids": ids, "mask": mask}, 4) == fl.generate(model, PROMPTS, 4)


def test_each_token_is_reported_as_it_is_chosen(model):
    plain, heard = fl.generate(model, PROMPTS, 3), []
    ends = {plain[1][0]}
    replies = fl.generate(model, PROMPTS, 3, end_tokens=ends, on_token=lambda *a: heard.append(a))
    assert replies[1] == plain[1][:1]
    assert heard == [(i, r[t]) for t in range(3) for i, r in enumerate(replies) if t < len(r)]
    assert (fl.generate(model, [], 3), fl.generate(model, PROMPTS, 0)) == ([], [[], [], []])


def test_ones_own_decoder_continues_any_number_of_prompts():
    own, prompts = Own(), prompts_of(*range(1, 17)) * 5
    replies = fl.generate(own, prompts, 6)
    rows = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    likeliest = fl.jit(own)(np.array([np.pad(row, (0, 22 - len(row))) for row in rows])).argmax(-1)
    for prompt, reply, row in zip(prompts, replies, likeliest.tolist(), strict=True):
        assert reply == row[len(prompt) - 1 :][:6]


def test_other_batches_lengths_and_options_compile_nothing_more():
    own = Own()

    def run(n):
        options = {"temperature": n, "top_k": n, "top_p": n / 10, "repetition_penalty": n / 3}
        fl.generate(own, prompts_of(*range(n, 2 * n)), n, end_tokens=range(n - 5), **options)

    with compilations() as compiled:
        run(5)
        assert compiled
        compiled.clear()
        for n in (6, 7, 8):
            run(n)
    assert not compiled


def test_a_step_writes_into_its_caches_without_copying_them():
    own, capacity = Own(), 4096
    ids, slot, starts = np.zeros((1, 1), np.int32), np.array(0, np.int32), np.zeros(1, np.int32)
    state = decoding._State(np.zeros((1, capacity), np.int32), slot, np.ones(1, bool))
    caches, (plan, _) = own.new_caches(1, capacity), Plans(Rules(), 40).at(1, 1)
    for step in (
        decoding.feed.lower(own, caches, ids, slot, starts, capacity),
        decoding.advance.lower(own, caches, state, slot, starts, plan),
    ):
        memory, keys = step.compile().memory_analysis(), capacity * 8 * 4
        assert memory.alias_size_in_bytes >= 2 * keys
        assert memory.temp_size_in_bytes < keys


def test_the_loop_does_not_widen_a_half_precision_table():
    own, slot = Own(), np.array(0, np.int32)
    own.embed = nn.Embedding(8192, 8)
    own, (plan, _) = fl.bf16(own), Plans(Rules(), 40).at(1, 1)
    state = decoding._State(np.zeros((1, 16), np.int32), slot, np.ones(1, bool))
    loop = decoding.advance.lower(own, own.new_caches(1, 16), state, slot, slot[None], plan)
    assert loop.compile().memory_analysis().temp_size_in_bytes < own.embed.weight.nbytes


def test_the_tokens_do_not_depend_on_how_many_are_computed_at_a_time():
    own, replies = Own(), []
    own.generation_config = {"min_new_tokens": 11}
    for on_token in (None, lambda *_: None):
        fl.seed(1)
        options = {"temperature": 2, "repetition_penalty": 2, "end_tokens": range(8)}
        replies.append(fl.generate(own, PROMPTS, 60, on_token=on_token, **options))
    assert replies[0] == replies[1]
    assert all(11 < len(row) < 60 and row[-1] < 8 <= min(row[:-1]) for row in replies[0])
    assert len(set(replies[0][0])) > 6


def test_a_call_from_within_another_has_caches_of_its_own():
    own, inner = Own(), []
    expected = fl.generate(own, PROMPTS, 4)

    def interrupt(row, token):
        inner.append(fl.generate(own, PROMPTS[::-1], 4))

    assert fl.generate(own, PROMPTS, 4, on_token=interrupt) == expected
    assert inner == [expected[::-1]] * 12
    kept = [cache.keys._stored() for spares in spare_caches._spares for cache in spares]
    assert kept
    assert not any(isinstance(array, jax.Array) for array in kept)


@pytest.mark.parametrize("refer", [lambda length: length, lambda length: lambda: length])
def test_the_caches_may_refer_to_a_caches_buffer(refer):
    class Counting(Own):
        def new_caches(self, batch, capacity):
            caches = super().new_caches(batch, capacity)
            return caches | {"length": refer(caches["block"].length)}

        def next_logits(self, ids, caches, *places):
            super().next_logits(ids, caches, *places)
            length = caches["length"]() if callable(caches["length"]) else caches["length"]
            return jax.nn.one_hot(length.value[None], 40)

    assert fl.generate(Counting(), [[1] * 16], 3) == [[16, 17, 18]]


def test_weights_that_a_cache_refers_to_are_left_alone():
    class Labelled(Own):
        def new_caches(self, batch, capacity):
            caches = super().new_caches(batch, capacity)
            caches["block"].layer = self.head
            return caches

    own = Labelled()
    before = np.array(own.head.weight)
    fl.generate(own, [[1]], 1)
    np.testing.assert_array_equal(own.head.weight, before)


def test_an_error_in_on_token_releases_the_caches_while_its_traceback_lives(monkeypatch):
    monkeypatch.setattr(spare_caches, "_spares", [])
    with pytest.raises(ZeroDivisionError) as caught:
        fl.generate(Own(), [[1]], 2, on_token=lambda *_: 1 / 0)
    assert caught.tb
    assert len(spare_caches._spares) == 1


def test_logits_that_fail_at_a_later_token_raise():
    own = Own()
    sound = own.next_logits
    own.next_logits = lambda *a: sound(*a) / (a[-1][:, -1:] != 3)
    assert len(fl.generate(own, [[1]], 3)[0]) == 3
    with pytest.raises(ValueError, match="not finite"):
        fl.generate(own, [[1]], 9)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "cause"),
    [
        ([1, 2], {}, ValueError, r"write \[ids\]"),
        ([[1], []], {}, ValueError, "not empty"),
        (["Hello"], {}, TypeError, "preprocess"),
        ("Hello", {}, TypeError, "preprocess"),
        ([[1], [40]], {}, ValueError, "0 to 39; got 40"),
        ([[1], [1] * 47], {}, ValueError, "context of 48"),
        ({"input_ids": [[1]]}, {}, ValueError, "input_ids"),
        ({"ids": [[1]], "mask": [1]}, {}, ValueError, "mask of shape"),
        ([[1]], {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ([[1]], {"repetition_penalty": "2"}, TypeError, "repetition_penalty"),
        ([[1]], {"temperature": "0.7"}, TypeError, "temperature"),
        ([[1]], {"temperature": 1, "top_p": [0.9]}, TypeError, "top_p"),
        ([[1]], {"end_tokens": "</s>"}, TypeError, "end_tokens"),
        ([[1]], {"end_tokens": [None]}, TypeError, "end_tokens"),
        ([[1]], {"on_token": []}, TypeError, "on_token"),
        ([[1]], {"top_p": 0.5}, UserWarning, "temperature"),
    ],
)
def test_a_wrong_argument_is_named(model, prompts, options, error, cause):
    with pytest.raises(error, match=cause):
        fl.generate(model, prompts, 2, **options)


def test_a_model_that_cannot_generate_is_named(saved):
    with pytest.raises(TypeError, match="new_caches"):
        fl.generate(nn.Dense(2, 2), [[1]], 1)
    with pytest.raises(TypeError, match="language-model head"):
        fl.generate(fl.models.load(saved[1], classes=2), [[1]], 1)
    own = Own()
    own.next_logits = lambda ids, *_: own(ids)
    with pytest.raises(ValueError, match=r"\(1, vocab\)"):
        fl.generate(own, [[1]], 1)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_raise_unless_they_only_rule_tokens_out(temperature):
    own = Own()
    for bias in ([np.nan] + [0] * 39, [0] * 39 + [np.inf], [-np.inf] * 40):
        own.head.bias.set_value(np.float32(bias))
        with pytest.raises(ValueError, match="not finite"):
            fl.generate(own, [[1]], 2, temperature=temperature)
    own.head.bias.set_value(np.where(np.arange(40) == 7, 0, -np.inf))
    assert fl.generate(own, [[1]], 2, temperature=temperature) == [[7, 7]]

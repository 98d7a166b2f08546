"""`preprocess` beside transformers' tokenisers."""

import json
import pickle

import numpy as np
import pytest

import fluxlet as fl
from fluxlet.models import hub
from fluxlet.models.text.tokens import TextModel
from tests.models.folders import from_hub, save_gpt2

transformers = pytest.importorskip("transformers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "sea", "##s", "é", "e", "海"]
TEXTS = ["The seas", "", "é 海海 the unknown sea"]
CHAT = [{"role": "user", "content": "<b>é {{ 7 * 7 }}"}, {"role": "assistant", "content": "sea"}]


class Reader(TextModel):
    _takes_types = True

    def __init__(self, folder):
        self._files = hub.Files.read(folder)


def write_vocabulary(folder, newline="\n", **settings):
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", "utf-8", newline=newline)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text('{"model_type": "bert"}')


def assert_same(ours, theirs):
    names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs.get(names[name], 0), err_msg=name)


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False, "padding_side": "left"}])
def test_a_vocabulary_and_a_saved_tokeniser_give_transformers_ids(tmp_path, settings):
    write_vocabulary(tmp_path, "\r\n", **settings)
    theirs, models = transformers.AutoTokenizer.from_pretrained(tmp_path), [Reader(tmp_path)]
    theirs(TEXTS, padding="max_length", truncation=True, max_length=3)  # The file remembers these.
    theirs.save_pretrained(tmp_path)
    for model in (*models, Reader(tmp_path)):
        pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
        cut = theirs(TEXTS, TEXTS[::-1], padding=True, truncation=True, max_length=7)
        assert_same(model.preprocess(pairs, max_length=7), cut)
        assert_same(model.preprocess(iter(TEXTS)), theirs(TEXTS, padding=True))


def test_a_model_takes_what_it_preprocesses_and_refuses_what_is_too_long(tmp_path):
    save_gpt2(tmp_path)
    write_vocabulary(tmp_path)
    model = fl.models.load(tmp_path)
    model.preprocess(TEXTS)
    model = pickle.loads(pickle.dumps(model))
    assert fl.jit(model)(**model.preprocess(TEXTS)).shape == (3, 8, 40)
    with pytest.raises(ValueError, match=r"52 tokens.*max_length=48"):
        model.preprocess(["sea " * 50])


@pytest.mark.parametrize("examples", ["The sea", [], ["sea", None], [float("nan")], CHAT, [[1, 2]]])
def test_what_is_not_a_list_of_examples_is_refused(tmp_path, examples):
    write_vocabulary(tmp_path)
    with pytest.raises(TypeError, match="preprocess expects"):
        Reader(tmp_path).preprocess(examples)


def test_a_chat_is_written_as_transformers_writes_it(tmp_path):
    template = (
        "{{ cls_token }}{% for m in messages %}\n  {% generation %}{{ m | tojson }}"
        "{% endgeneration %}{% endfor %}{% if add_generation_prompt %} The{% endif %}"
    )
    write_vocabulary(tmp_path, chat_template=template, cls_token="[CLS]")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for chat, is_open in ((CHAT, False), (CHAT[:1], True)):
        expected = theirs.apply_chat_template([chat], add_generation_prompt=is_open)
        assert_same(Reader(tmp_path).preprocess([chat]), expected)


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", CHAT, "Roles must alternate"),
        ("{{ messages }}", [{"from": "human", "value": "Hello"}], "a role and a content"),
        ("{{ messages.append(1) }}", CHAT, "unsafe"),
    ],
)
def test_a_chat_that_cannot_be_written_is_refused(tmp_path, template, chat, cause):
    write_vocabulary(tmp_path, chat_template=template)
    with pytest.raises(Exception, match=cause):
        Reader(tmp_path).preprocess([chat])


def test_a_missing_or_damaged_tokeniser_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        Reader(tmp_path).preprocess(TEXTS)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json"):
        Reader(tmp_path).preprocess(TEXTS)


@pytest.mark.hub
def test_smollm2s_chats_are_transformers():
    folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same(Reader(folder).preprocess([CHAT]), theirs.apply_chat_template([CHAT]))

"""What `fl.models.load` and `fl.models.save` do for every architecture."""

import copy
import json
import pickle

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.io.trees import bits
from tests.models.comparison import padded_batch, reopened, result_of
from tests.models.folders import edit_config, edit_weights, save_gpt2, save_llama
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("quick_compilation")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_shards_in_half_precision_load_as_float32_or_as_asked(tmp_path):
    save_llama(tmp_path / "whole").bfloat16().save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    rounded = fl.bf16(fl.models.load(tmp_path / "whole"))
    assert bits(fl.models.load(tmp_path)) == bits(fl.f32(rounded))
    assert bits(fl.models.load(tmp_path, dtype="bf16")) == bits(rounded)
    assert str(reopened(rounded, tmp_path / "saved").dtype) == "torch.bfloat16"


def test_loading_draws_no_weights(tmp_path):
    save_llama(tmp_path)
    expected = fl.next_key()
    fl.seed(0)
    fl.models.load(tmp_path)
    assert fl.next_key() == expected


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"n_layer": 1_000_000}, "n_layer=2, the number of layers"),
        *(({"n_layer": value}, "positive integer n_layer") for value in ("2", None, 2.0, 0, True)),
        ({"n_embd": 10**12}, "n_embd that fits the weights"),
        ({"n_head": 3}, "n_head that divides 16"),
        ({"layer_norm_epsilon": True}, "number of 0 or more as layer_norm_epsilon"),
        ({"attn_pdrop": None}, "probability as attn_pdrop"),
        ({"tie_word_embeddings": "false"}, "true or false as tie_word_embeddings"),
        ({"add_cross_attention": True}, "add_cross_attention=False"),
        ({"quantization_config": {"bits": 4}}, "quantization_config=None"),
        ({"architectures": ["GPT2ForQuestionAnswering"]}, "or classes="),
        ({"model_type": "mamba"}, "'llama'"),
    ],
)
def test_a_bad_setting_is_refused_by_file_and_key(tmp_path, setting, cause):
    save_gpt2(tmp_path)
    edit_config(tmp_path, **setting)
    with pytest.raises(ValueError, match=rf"{cause}.*config\.json"):
        fl.models.load(tmp_path)


@pytest.mark.parametrize(
    "setting",
    [
        {"rope_scaling": {"type": "yarn", "factor": 2}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2}},
        {"partial_rotary_factor": 0.5},
        {"is_causal": False},
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, setting):
    save_llama(tmp_path)
    edit_config(tmp_path, **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        fl.models.load(tmp_path)


def test_the_common_names_of_gpt2s_sizes_are_understood(tmp_path):
    save_gpt2(tmp_path)
    edit_config(tmp_path, num_attention_heads=4)
    assert fl.models.gpt2(tmp_path).h[0].attn.heads == 4


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"model.norm.weight": None}, "norm.weight is missing"),
        ({"model.norm.weight": np.ones(24, np.float32)}, r"shape \(24,\), not \(16,\)"),
        ({"model.norm.bias": np.ones(16, np.float32)}, "norm.bias has no place"),
        ({"model.norm.weight": np.ones(16, np.int8)}, "quantised"),
        ({"model.norm.weight": np.full(16, 1e5, np.float32)}, "do not fit in float16"),
        ({"lm_head.weight": np.ones((40, 16), np.float32)}, "values differ"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, arrays, cause):
    save_llama(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda old: {k: a for k, a in (old | arrays).items() if a is not None})
    with pytest.raises(ValueError, match=cause):
        fl.models.load(tmp_path, dtype="f16")


def test_an_index_cannot_name_a_file_in_another_folder(tmp_path):
    save_llama(tmp_path / "other")
    (tmp_path / "config.json").write_bytes((tmp_path / "other/config.json").read_bytes())
    index = {"weight_map": {"model.norm.weight": "other/model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="same folder"):
        fl.models.load(tmp_path)


@pytest.mark.parametrize(
    "option", [{"classes": 0}, {"dtype": "int8"}, {"dropout": 2}, {"revision": "a"}]
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        fl.models.load(tmp_path, **option)


def test_a_new_head_and_its_labels_reach_transformers(tmp_path):
    save_llama(tmp_path, pad_token_id=0)
    model, (ids, mask) = fl.models.load(tmp_path, classes=3, dropout=0.25), padded_batch()
    assert bits(model.layers[0].mlp) == bits(fl.models.load(tmp_path).layers[0].mlp)
    assert 0.01 < model.head.weight.value.std() < 0.03
    model.labels = ["bad", "so-so", "très bien"]
    theirs = reopened(model, tmp_path / "saved")
    assert (theirs.config.id2label[2], theirs.config.attention_dropout) == ("très bien", 0.25)
    expected = result_of(theirs, input_ids=ids, attention_mask=mask).detach()
    assert_close(fl.jit(model)(ids, mask), expected, 1e-4)
    assert fl.models.load(tmp_path / "saved").labels == tuple(model.labels)


def test_a_copy_saves_whole_over_the_folder_that_it_came_from(tmp_path):
    save_llama(tmp_path, tie_word_embeddings=True)
    model = pickle.loads(pickle.dumps(copy.deepcopy(fl.models.load(tmp_path))))
    model.head.weight = fl.Param(model.head.weight * 2)
    (tmp_path / "generation_config.json").unlink()
    fl.models.save(tmp_path, model)
    assert (tmp_path / "generation_config.json").exists()
    assert bits(fl.models.load(tmp_path)) == bits(model)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda model: setattr(model, "head", nn.Dense(16, 3, bias=False)), "lm_head.weight has"),
        (lambda model: setattr(model, "norm", nn.LayerNorm(16, bias=False)), "norm is a LayerNorm"),
        (lambda model: setattr(model, "extra", fl.Param(1.0)), "extra has no place"),
    ],
)
def test_an_edit_that_the_files_cannot_hold_is_refused(tmp_path, edit, cause):
    save_llama(tmp_path)
    model, before = fl.models.load(tmp_path), contents(tmp_path)
    edit(model)
    with pytest.raises(ValueError, match=cause):
        fl.models.save(tmp_path, model)
    assert contents(tmp_path) == before


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    def fail(file, groups):
        raise OSError(28, "No space left on device")

    save_llama(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("fluxlet.models.weights.write", fail)
    with pytest.raises(OSError, match="No space"):
        fl.models.save(tmp_path, fl.models.load(tmp_path, classes=2))
    assert contents(tmp_path) == before


def test_another_models_tokeniser_is_not_left_beside_the_weights(tmp_path):
    save_llama(tmp_path / "llama")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(FileExistsError, match=r"tokenizer\.json"):
        fl.models.save(tmp_path, fl.models.load(tmp_path / "llama"))


def test_only_a_loaded_model_can_be_saved_as_a_folder(tmp_path):
    with pytest.raises(TypeError, match=r"Use fl\.save"):
        fl.models.save(tmp_path, nn.Dense(2, 2))


@pytest.mark.parametrize(
    ("path", "option", "value"),
    [
        ("layers.0.mlp.gate", "activation", fl.ops.relu),
        ("norm", "eps", 0.5),
        ("layers.1.attention", "window", 2),
        ("layers.1.attention", "scale", 1.0),
        ("layers.1.attention.rotary", "base", 5.0),
        ("layers.1.attention.rotary", "interleaved", True),
    ],
)
def test_an_edited_option_that_the_folder_would_lose_is_refused(tmp_path, path, option, value):
    save_llama(tmp_path)
    model = fl.models.load(tmp_path)
    assert hasattr(fl.modules(model)[path], option)
    setattr(fl.modules(model)[path], option, value)
    with pytest.raises(ValueError, match=f"{path}.{option} is "):
        fl.models.save(tmp_path / "saved", model)
    assert not (tmp_path / "saved").exists()


def test_a_loaded_model_prints_its_layers_and_not_the_loader_s_records(tmp_path):
    save_llama(tmp_path)
    text = repr(fl.models.load(tmp_path, classes=3))
    assert "head=Dense(16, 3, bias=False)" in text
    assert "  _" not in text

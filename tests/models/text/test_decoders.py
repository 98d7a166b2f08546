"""Llama, its cousins and GPT-2 beside transformers."""

import numpy as np
import pytest

import fluxlet as fl
from tests.models.comparison import assert_matches, padded_batch, reopened, result_of
from tests.models.folders import edit_config, from_hub, save_gpt2, save_llama
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("quick_compilation")

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 50.0}
LLAMA3 |= {"rope_type": "llama3", "original_max_position_embeddings": 32}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
CASES = [
    ("LlamaForCausalLM", {"tie_word_embeddings": True, "head_dim": 16, "rope_parameters": LLAMA3}),
    (
        "LlamaModel",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu",
            "num_key_value_heads": 4,
            "rms_norm_eps": 0.1,
            "pad_token_id": 5,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
        },
    ),
    ("MistralForSequenceClassification", {"sliding_window": 3, "pad_token_id": 0, "num_labels": 3}),
    ("Qwen2ForTokenClassification", QWEN_WINDOW),
    ("Qwen3ForCausalLM", {"head_dim": 8, "num_key_value_heads": 1} | QWEN_WINDOW),
    ("GPT2LMHeadModel", {}),
    ("GPT2ForSequenceClassification", {"pad_token_id": 0}),
    ("GPT2ForTokenClassification", {"num_labels": 3}),
]


def on_padded(theirs, ids, mask):
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    return result_of(theirs, input_ids=ids, attention_mask=mask, position_ids=positions)


@pytest.mark.parametrize(("class_name", "settings"), CASES, ids=[name for name, _ in CASES])
def test_outputs_and_gradients_are_transformers_and_survive_saving(tmp_path, class_name, settings):
    save = save_gpt2 if class_name.startswith("GPT2") else save_llama
    theirs, (ids, mask) = save(tmp_path, class_name, **settings), padded_batch()
    ours, expected = fl.models.load(tmp_path), on_padded(theirs, ids, mask)
    assert_matches(ours, (ids, mask), theirs, expected, mask)
    assert on_padded(reopened(ours, tmp_path / "saved"), ids, mask).equal(expected)


@pytest.mark.parametrize("save", [save_gpt2, save_llama])
def test_a_padded_row_equals_the_row_alone(tmp_path, save):
    save(tmp_path)
    model, (ids, mask) = fl.models.load(tmp_path), padded_batch()
    padded, alone = fl.jit(lambda: (model.features(ids, mask), model.features(ids[2:, 4:])))()
    assert_close(padded[2:, 4:], alone)


@pytest.mark.parametrize(("save", "family"), [(save_gpt2, "GPT2"), (save_llama, "Llama")])
def test_a_text_is_classified_at_its_last_token_that_does_not_pad(tmp_path, save, family):
    theirs = save(tmp_path, f"{family}ForSequenceClassification", pad_token_id=2)
    model = fl.models.load(tmp_path)
    ids = np.array([[5, 6, 7, 2], [5, 2, 2, 2], [5, 2, 6, 7], [2, 2, 2, 2]])
    expected = result_of(theirs, input_ids=ids).detach()
    for actual in fl.jit(lambda: (model(ids), model(ids, np.ones_like(ids))))():
        assert_close(actual, expected, 1e-4)


def test_a_new_head_does_not_keep_the_old_one_s_kind_of_loss(tmp_path):
    save_llama(tmp_path, "LlamaForSequenceClassification", num_labels=1, problem_type="regression")
    assert reopened(fl.models.load(tmp_path), tmp_path / "old").config.problem_type == "regression"
    model = fl.models.load(tmp_path, classes=3)
    assert reopened(model, tmp_path / "new").config.problem_type is None


@pytest.mark.parametrize("change", [{"rope_scaling": {}}, {"original_max_position_embeddings": 8}])
def test_rotary_settings_outside_their_section_are_read_as_in_transformers(tmp_path, change):
    build = type(save_llama(tmp_path, head_dim=16, rope_parameters=dict(LLAMA3)))
    edit_config(tmp_path, **change)
    expected = build.from_pretrained(tmp_path).model.rotary_emb.inv_freq
    actual = fl.models.load(tmp_path).layers[0].attention.rotary.frequencies
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_older_keys_for_rotary_positions_mean_the_same(tmp_path):
    save_llama(tmp_path, rope_parameters=LLAMA3)
    expected = fl.models.load(tmp_path).layers[0].attention.rotary.frequencies
    scaling = {key.removeprefix("rope_"): value for key, value in LLAMA3.items()}
    edit_config(tmp_path, rope_parameters=None, rope_theta=50, rope_scaling=scaling)
    assert fl.models.load(tmp_path).layers[0].attention.rotary.frequencies == expected


@pytest.mark.hub
def test_smollm2_gives_transformers_logits():
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    # With AVX2, transformers' own float32 logits are over 1e-4 from these at the second token.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(from_hub(name), dtype="float64")
    (ids, mask), real = padded_batch(49_152), padded_batch()[1].astype(bool)
    expected = on_padded(theirs, ids, mask).detach()
    assert_close(fl.jit(fl.models.load(name))(ids, mask)[real], expected[real], 1e-4)

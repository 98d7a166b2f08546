"""T5 beside transformers."""

import numpy as np
import pytest

import fluxlet as fl
from tests.models.comparison import assert_matches, greedy_alone, padded_batch, reopened, result_of
from tests.models.folders import edit_config, from_hub, save_t5
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("quick_compilation")

FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
DECODER_IDS = np.random.default_rng(1).integers(40, size=(3, 7))


def on(theirs, ids, mask, decoder_ids=DECODER_IDS):
    return result_of(theirs, input_ids=ids, attention_mask=mask, decoder_input_ids=decoder_ids)


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("T5ForConditionalGeneration", {"num_decoder_layers": 2}),
        ("T5ForConditionalGeneration", FLAN),
        ("T5Model", {"feed_forward_proj": "gelu", "layer_norm_epsilon": 0.1}),
    ],
)
def test_outputs_and_gradients_are_transformers_and_survive_saving(tmp_path, class_name, settings):
    theirs, (ids, mask) = save_t5(tmp_path, class_name, **settings), padded_batch()
    if settings is FLAN:
        theirs.lm_head.weight = type(theirs.shared.weight)(theirs.shared.weight.detach().flip(0))
        theirs.save_pretrained(tmp_path)
    ours, expected = fl.models.load(tmp_path), on(theirs, ids, mask)
    assert_matches(ours, (ids, DECODER_IDS, mask), theirs, expected)
    assert on(reopened(ours, tmp_path / "saved"), ids, mask).equal(expected)


def test_an_encoder_alone_loads_and_saves(tmp_path):
    theirs, (ids, mask) = save_t5(tmp_path, "T5EncoderModel", num_layers=2), padded_batch()
    ours, expected = fl.models.load(tmp_path), result_of(theirs, input_ids=ids, attention_mask=mask)
    assert_close(fl.jit(ours)(ids, mask), expected.detach(), 1e-4)
    again = reopened(ours, tmp_path / "saved")
    assert result_of(again, input_ids=ids, attention_mask=mask).equal(expected)


def test_every_distance_has_transformers_row_of_the_table(tmp_path):
    torch = pytest.importorskip("torch")
    usual = {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128}
    theirs, ours, ahead = save_t5(tmp_path, **usual), fl.models.load(tmp_path), np.arange(-300, 300)
    rows_of = theirs.encoder.block[0].layer[0].SelfAttention._relative_position_bucket
    for stack in (ours.encoder, ours.decoder):
        expected = rows_of(torch.from_numpy(ahead), stack is ours.encoder)
        np.testing.assert_array_equal(stack.distances._rows(ahead), expected)


def test_ragged_prompts_give_transformers_tokens_for_each_alone(tmp_path):
    theirs = save_t5(tmp_path, num_layers=2, **FLAN)
    prompts = [np.random.default_rng(n).integers(2, 40, n).tolist() for n in (19, 1, 6)]
    expected = greedy_alone(theirs, prompts, 12, repetition_penalty=2.0)
    assert len({token for row in expected for token in row}) > 4
    assert fl.generate(fl.models.load(tmp_path), prompts, 12, repetition_penalty=2.0) == expected


@pytest.mark.parametrize("setting", [{"feed_forward_proj": "gated-prelu"}, {"num_layers": 2}])
def test_a_setting_that_cannot_be_built_is_named(tmp_path, setting):
    save_t5(tmp_path)
    edit_config(tmp_path, **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        fl.models.load(tmp_path)


@pytest.mark.hub
def test_flan_t5_gives_transformers_logits():
    transformers, name = pytest.importorskip("transformers"), "google/flan-t5-small"
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(from_hub(name))
    ours = fl.models.load(name)
    batch = ours.preprocess(["translate English to German: The house is small.", "Hello"])
    expected = on(theirs, batch["inputs"], batch["mask"], DECODER_IDS[:2]).detach()
    assert_close(fl.jit(ours)(**batch, decoder_ids=DECODER_IDS[:2]), expected, 1e-4)

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from fluxlet.models.pretrained import ARCHITECTURES
from tests.io.export.onnx.runtime import assert_agrees, exported, operators_in, run
from tests.models import folders
from tests.models.comparison import padded_batch
from tests.models.folders import save_t5, save_vision
from tests.oracle import normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

ONE = {"num_hidden_layers": 1}
TEXT = {
    "bert": (folders.save_bert, "BertForSequenceClassification", {}),
    "roberta": (folders.save_bert, "RobertaForMaskedLM", ONE),
    "xlm-roberta": (folders.save_bert, "XLMRobertaModel", ONE),
    "distilbert": (folders.save_bert, "DistilBertForTokenClassification", ONE),
    "gpt2": (folders.save_gpt2, "GPT2LMHeadModel", {"n_layer": 1}),
    "llama": (folders.save_llama, "LlamaForSequenceClassification", ONE),
    "mistral": (folders.save_llama, "MistralForCausalLM", ONE | {"sliding_window": 6}),
    "qwen2": (folders.save_llama, "Qwen2ForCausalLM", ONE),
    "qwen3": (folders.save_llama, "Qwen3ForCausalLM", ONE | {"head_dim": 4}),
}
VISION = {
    "vit": "ViTForImageClassification",
    "dinov2": "Dinov2Model",
    "convnext": "ConvNextForImageClassification",
    "resnet": "ResNetForImageClassification",
}


def test_no_family_is_left_out():
    families = {name.rstrip("0123456789") if "resnet" in name else name for name in ARCHITECTURES}
    assert families == {*TEXT, *VISION, "t5", "whisper"}


@pytest.mark.parametrize("family", TEXT)
def test_text_of_any_length_with_padding_on_either_side(family, tmp_path):
    save, class_name, settings = TEXT[family]
    save(tmp_path, class_name, **settings)
    model, (ids, mask) = fl.models.load(tmp_path), padded_batch()
    assert_agrees(exported(tmp_path, model, ids[:2, :5], mask[:2, :5]), model, ids, mask)


def test_t5_takes_two_lengths_though_its_example_has_one(tmp_path):
    save_t5(tmp_path)
    model, (ids, mask) = fl.models.load(tmp_path), padded_batch(vocab=20)
    session = exported(tmp_path, model, ids[:1, :5], ids[:1, :5], mask[:1, :5])
    assert_agrees(session, model, ids, ids[:, 2:], mask)


def test_whisper_takes_any_length_of_text(tmp_path):
    folders.save_whisper(tmp_path)
    model, audio, (ids, _) = fl.models.load(tmp_path), normal(3, 20, 6), padded_batch()
    assert_agrees(exported(tmp_path, model, audio[:1], ids[:1, :2]), model, audio, ids)


@pytest.mark.parametrize("family", VISION)
def test_images_in_any_number(family, tmp_path):
    save_vision(tmp_path, VISION[family])
    model, images = fl.models.load(tmp_path), normal(3, 16, 24, 3)
    assert_agrees(session := exported(tmp_path, model, images[:1]), model, images)
    if family == "resnet":  # The layout changes on the way in and out, and not between layers.
        assert operators_in(tmp_path).count("Transpose") == 2
        images[1, 5, 5] = np.nan
        assert np.isnan(run(session, images)[0]).any(1).tolist() == [False, True, False]


def test_adapters_on_a_quantized_model(tmp_path):
    folders.save_llama(tmp_path, tie_word_embeddings=True, **ONE)
    model, (ids, _) = nn.lora(nn.quantize(fl.models.load(tmp_path))), padded_batch()
    for seed, param in enumerate(p for p in fl.params(model) if p.trainable):
        param.set_value(normal(*param.shape, seed=seed) / 8)
    assert_agrees(exported(tmp_path, model, ids[:1, :4]), model, ids)


def test_text_beyond_the_table_of_positions_gives_no_numbers(tmp_path):
    folders.save_gpt2(tmp_path, n_positions=8, n_layer=1)
    session = exported(tmp_path, fl.models.load(tmp_path), np.ones((1, 4), int))
    assert np.isnan(session.run(None, {"ids": np.ones((1, 9), int)})[0][0, -1]).all()

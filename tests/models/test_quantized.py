"""Quantized pretrained models, beside transformers on the folders that they save."""

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.models.comparison import greedy_alone, reopened, result_of
from tests.models.folders import (
    save_bert,
    save_gpt2,
    save_llama,
    save_t5,
    save_vision,
    save_whisper,
)
from tests.nn.adapters import moved, training
from tests.oracle import assert_close, kernels_in, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")
IDS, MELS, IMAGES = np.arange(3, 17).reshape(2, 7), normal(2, 20, 6), normal(2, 16, 24, 3)


def test_an_adapted_decoder_generates_what_its_saved_copy_does(tmp_path):
    save_llama(tmp_path, tie_word_embeddings=True, num_hidden_layers=1)
    model = moved(nn.lora(nn.quantize(fl.models.load(tmp_path)), rank=2))
    with pytest.raises(ValueError, match="merge_lora"):
        fl.models.save(tmp_path / "tuned", model)
    theirs = reopened(nn.merge_lora(model), tmp_path / "tuned")
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    prompts = [[5, 6, 7], [8]]
    assert fl.generate(model, prompts, 12) == greedy_alone(theirs, prompts, 12)


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5", "whisper", "vit"])
def test_each_family_computes_what_transformers_does_with_its_floats(tmp_path, family):
    text, decoding = {"input_ids": IDS}, {"decoder_input_ids": IDS}
    save, arguments, inputs = {
        "gpt2": (lambda folder: save_gpt2(folder, n_layer=1), [IDS], text),
        "bert": (lambda folder: save_bert(folder, "BertForMaskedLM"), [IDS], text),
        "t5": (save_t5, [IDS, IDS], text | decoding),
        "whisper": (save_whisper, [MELS, IDS], {"input_features": MELS.swapaxes(1, 2)} | decoding),
        "vit": (
            lambda folder: save_vision(folder, "ViTForImageClassification"),
            [IMAGES],
            {"pixel_values": IMAGES.transpose(0, 3, 1, 2)},
        ),
    }[family]
    save(tmp_path)
    model = nn.quantize(fl.models.load(tmp_path))
    predict = fl.jit(model)
    kernels = kernels_in(predict.lower(*arguments))
    assert "quantized_dense" in kernels
    assert "dense" not in kernels
    expected = result_of(reopened(model, tmp_path / "int8"), **inputs)
    assert_close(predict(*arguments), expected.detach(), 1e-4)


def test_a_new_head_stays_in_floats_and_trains(tmp_path):
    save_llama(tmp_path, num_hidden_layers=1)
    paths = training(nn.lora(nn.quantize(fl.models.load(tmp_path, classes=3))))
    assert [path for path in paths if ".lora." not in path] == ["head.weight"]

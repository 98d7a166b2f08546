"""Whisper beside transformers."""

import numpy as np
import pytest

import fluxlet as fl
from tests.models.comparison import assert_matches, reopened, result_of, tensors
from tests.models.folders import edit_config, from_hub, save_whisper
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

INPUTS = normal(3, 20, 6) * np.float32([0.1, 1, 5])[:, None, None]
DECODER_IDS = np.random.default_rng(1).integers(40, size=(3, 7))
MULTILINGUAL = {
    "lang_to_id": {f"<|{code}|>": 28 + n for n, code in enumerate(["en", "fr", "de", "es", "it"])},
    "task_to_id": {"transcribe": 37, "translate": 38},
    "no_timestamps_token_id": 39,
    "suppress_tokens": [3, 4, 5],
    "begin_suppress_tokens": list(range(6, 20)),
}


def on(theirs, inputs):
    return result_of(theirs, input_features=inputs.swapaxes(1, 2), decoder_input_ids=DECODER_IDS)


def generated(theirs, inputs, count):
    """transformers' new tokens for each input alone, with the tokens that it put before them."""
    results = []
    for features in inputs:
        options = {"max_new_tokens": count, "return_dict_in_generate": True, "output_scores": True}
        out = theirs.generate(
            **tensors(input_features=features.T[None]), force_unique_generate_call=True, **options
        )
        ids, new = out.sequences[0].tolist(), len(out.scores)
        results.append((ids[:-new], ids[-new:]))
    return zip(*results, strict=True)


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("WhisperForConditionalGeneration", {"decoder_layers": 2, "scale_embedding": True}),
        ("WhisperModel", {"activation_function": "relu", "encoder_attention_heads": 4}),
    ],
)
def test_outputs_and_gradients_are_transformers_and_survive_saving(tmp_path, class_name, settings):
    theirs = save_whisper(tmp_path, class_name, **settings)
    ours, expected = fl.models.load(tmp_path), on(theirs, INPUTS)
    assert_matches(ours, (INPUTS, DECODER_IDS), theirs, expected)
    assert_close(on(reopened(ours, tmp_path / "saved"), INPUTS).detach(), expected.detach())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


def test_the_generation_settings_give_transformers_tokens(folder):
    transformers, ours = pytest.importorskip("transformers"), fl.models.load(folder)
    stored, openings = dict(ours.generation_config), set()
    for settings in [
        {"no_timestamps_token_id": 39, "forced_decoder_ids": [[1, 39]]},
        MULTILINGUAL,
        MULTILINGUAL | {"forced_decoder_ids": [[1, None], [2, 37]]},
        MULTILINGUAL | {"forced_decoder_ids": [[1, 29], [2, 38], [3, 39]]},
        MULTILINGUAL | {"language": "fr", "forced_decoder_ids": [[1, 28], [2, 38]]},
        MULTILINGUAL | {"task": "translate"},
    ]:
        theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
        theirs.generation_config.update(**settings, allow_custom_entries=True)
        ours.generation_config.clear()
        ours.generation_config.update(stored | settings)
        before, expected = generated(theirs, INPUTS, 10)
        assert [row.tolist() for row in ours._start(INPUTS[[0, 1, 2, 2]]).prompts[:3]] == [*before]
        assert fl.generate(ours, INPUTS, 10) == list(expected), settings
        openings |= set(map(tuple, before))
    assert len(openings) > 6  # So the rows' languages differ.


@pytest.mark.parametrize("settings", [{}, {"feature_size": 128, "hop_length": 100, "n_fft": 512}])
def test_waveforms_become_transformers_features(tmp_path, settings):
    save_whisper(tmp_path)
    theirs = pytest.importorskip("transformers").WhisperFeatureExtractor(chunk_length=1, **settings)
    theirs.save_pretrained(tmp_path)
    waveforms = [normal(16_000) / 4, np.sin(np.arange(5_001) / 9, dtype="f"), np.zeros(1, "f")]
    expected = theirs(waveforms, sampling_rate=16_000).input_features
    actual = fl.models.load(tmp_path).preprocess(waveforms)["inputs"]
    np.testing.assert_allclose(actual, np.swapaxes(expected, 1, 2), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda m: m.preprocess([np.zeros(480_001)]), ValueError, "at most 30 s"),
        (lambda m: m.preprocess([np.zeros((9, 2))]), ValueError, "stereo"),
        (lambda m: m.preprocess(np.zeros(9)), ValueError, r"\[waveform\]"),
        (lambda m: m.preprocess([np.zeros(9, np.int16)]), TypeError, "32768"),
        (lambda m: m.preprocess([[np.nan]]), ValueError, "finite"),
        (lambda m: m(INPUTS.swapaxes(1, 2), DECODER_IDS), ValueError, r"\(frames, mels\)"),
        (lambda m: m(INPUTS, DECODER_IDS, np.ones((3, 20))), ValueError, "no mask"),
        (lambda m: m(INPUTS, np.zeros((3, 25), int)), ValueError, "context of 24"),
        (lambda m: fl.generate(m, [np.zeros(99)], 1), ValueError, "preprocess"),
        (lambda m: fl.generate(m, INPUTS, 24), ValueError, "context of 24"),
    ],
)
def test_a_wrong_input_is_named(folder, call, error, cause):
    with pytest.raises(error, match=cause):
        call(fl.models.load(folder))


@pytest.mark.parametrize(
    "setting",
    [
        {"return_timestamps": True},
        {"language": "xx"},
        {"task": "sing"},
        {"forced_decoder_ids": [[2, 5]]},
    ],
)
def test_a_generation_setting_that_cannot_be_followed_is_named(folder, setting):
    model = fl.models.load(folder)
    model.generation_config.update(MULTILINGUAL | setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        fl.generate(model, INPUTS, 1)


def test_augmentation_is_refused_only_in_training(tmp_path):
    save_whisper(tmp_path)
    edit_config(tmp_path, apply_spec_augment=True)
    model = fl.models.load(tmp_path)
    assert fl.jit(model).lower(INPUTS, DECODER_IDS).as_text()
    with pytest.raises(ValueError, match="apply_spec_augment"):
        fl.gradient(lambda model: model(INPUTS, DECODER_IDS).sum(), model)


@pytest.mark.hub
def test_whisper_tiny_gives_transformers_tokens():
    transformers, name = pytest.importorskip("transformers"), "openai/whisper-tiny"
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(from_hub(name))
    ours, seconds = fl.models.load(name), np.arange(32_000) / 16_000
    batch = ours.preprocess([np.sin(900 * seconds**2) * np.sin(9 * seconds)])
    assert fl.generate(ours, batch, 8) == list(list(generated(theirs, batch["inputs"], 8))[1])

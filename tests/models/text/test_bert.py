"""BERT and its cousins beside transformers."""

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.models.comparison import assert_matches, padded_batch, reopened, result_of
from tests.models.folders import edit_config, edit_weights, from_hub, save_bert
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("quick_compilation")

ONE = {"num_hidden_layers": 1}
CASES = [
    ("BertModel", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "type_vocab_size": 3}),
    ("BertForMaskedLM", ONE | {"hidden_act": "relu"}),
    ("BertForSequenceClassification", ONE | {"num_labels": 3}),
    ("RobertaForMaskedLM", ONE | {"hidden_act": "relu"}),
    ("RobertaForTokenClassification", ONE | {"pad_token_id": 2}),
    ("XLMRobertaForSequenceClassification", ONE),
    ("DistilBertForMaskedLM", {"activation": "relu", "tie_word_embeddings": False}),
    ("DistilBertForSequenceClassification", ONE),
]


def on_padded(theirs, ids, mask, types=None):
    """transformers reads a text's class at index 0, so it gets that batch padded on the right."""
    inputs = {"input_ids": ids, "attention_mask": mask}
    inputs |= {} if types is None else {"token_type_ids": types}
    if "Roberta" not in type(theirs).__name__:
        inputs["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)
    if "Sequence" in type(theirs).__name__:
        order = np.argsort(1 - mask, axis=1, kind="stable")
        inputs = {name: np.take_along_axis(array, order, 1) for name, array in inputs.items()}
    return result_of(theirs, **inputs)


@pytest.mark.parametrize(("class_name", "settings"), CASES, ids=[name for name, _ in CASES])
def test_outputs_and_gradients_are_transformers_and_survive_saving(tmp_path, class_name, settings):
    theirs = save_bert(tmp_path, class_name, **settings)
    ids, mask = padded_batch(padding=theirs.config.pad_token_id)
    ids[0, 4] = theirs.config.pad_token_id  # RoBERTa gives it no position, even unmasked.
    batch = (ids, mask, ids % 2) if class_name.startswith("Bert") else (ids, mask)
    ours, expected = fl.models.load(tmp_path), on_padded(theirs, *batch)
    assert_matches(ours, batch, theirs, expected, mask)
    assert on_padded(reopened(ours, tmp_path / "saved"), *batch).equal(expected)


@pytest.mark.parametrize("class_name", ["BertModel", "RobertaModel"])
def test_a_row_padded_with_any_token_equals_the_row_alone(tmp_path, class_name):
    save_bert(tmp_path, class_name, **ONE)
    model, (ids, mask) = fl.models.load(tmp_path), padded_batch(padding=7)
    padded, alone = fl.jit(lambda: (model.features(ids, mask), model(ids[2:, 4:])))()
    assert_close(padded[2:, 4:], alone)


@pytest.mark.parametrize(
    ("class_name", "shape"),
    [
        ("BertForMaskedLM", (3, 5)),
        ("BertForQuestionAnswering", (3, 5)),
        ("RobertaModel", (3, 5)),
        ("DistilBertForTokenClassification", (3, 9, 5)),
    ],
)
def test_a_new_head_is_saved_for_transformers(tmp_path, class_name, shape):
    batch = padded_batch(padding=save_bert(tmp_path, class_name, **ONE).config.pad_token_id)
    ours = fl.models.load(tmp_path, classes=5)
    expected = on_padded(reopened(ours, tmp_path / "saved"), *batch).detach().numpy()
    assert expected.shape == shape
    assert_close(fl.jit(ours)(*batch)[0], expected[0], 1e-4)


def test_a_class_is_the_same_whether_or_not_the_last_block_computes_every_token(tmp_path):
    save_bert(tmp_path, "BertForSequenceClassification")
    model, batch = fl.models.load(tmp_path), padded_batch()
    expected, last = fl.jit(model)(*batch), model.layers[-1]
    model.layers[-1] = fl.remat(lambda x, mask: last(x, mask=mask))
    assert_close(fl.jit(model)(*batch), expected)


def test_lora_trains_with_a_new_head_and_pooler_and_merges_for_transformers(tmp_path):
    save_bert(tmp_path, "BertForMaskedLM", **ONE)
    model, batch = nn.lora(fl.models.load(tmp_path, classes=2), 2), padded_batch()
    pooler = np.array(model.pooler.weight.value)
    fl.Trainer(model, lambda m, *batch: m(*batch).sum(), fl.optim.Adam(0.05)).step(*batch)
    assert (model.pooler.weight.value != pooler).any()
    expected = on_padded(reopened(nn.merge_lora(model), tmp_path / "saved"), *batch)
    assert_close(fl.jit(model)(*batch), expected.detach(), 1e-4)


def test_a_new_head_keeps_the_files_pooler(tmp_path):
    expected = save_bert(tmp_path).pooler.dense.weight.detach().T
    assert_close(fl.models.load(tmp_path, classes=2).pooler.weight.value, expected)


@pytest.mark.parametrize("biases", [["bias"], ["decoder.bias"], ["bias", "decoder.bias"]])
def test_an_old_file_gives_the_same_model(tmp_path, biases):
    save_bert(tmp_path, "BertForPreTraining")
    expected = fl.state(fl.models.load(tmp_path))

    def aged(arrays):
        bias = arrays.pop("cls.predictions.bias")
        arrays |= {f"cls.predictions.{name}": bias for name in biases}
        arrays["cls.predictions.decoder.weight"] = arrays["bert.embeddings.word_embeddings.weight"]
        arrays["bert.embeddings.position_ids"] = np.arange(20)[None]
        return {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): array
            for name, array in arrays.items()
        }

    edit_weights(tmp_path, aged)
    model = fl.models.load(tmp_path)
    for path, param in fl.params(model).items():
        np.testing.assert_array_equal(param.value, expected[path])
    saved = reopened(model, tmp_path / "saved").cls.predictions.decoder.bias.detach()
    assert_close(saved, expected["head.layers.decoder.bias"])


def test_an_untied_decoder_has_its_own_bias(tmp_path):
    theirs = save_bert(tmp_path, "BertForMaskedLM", tie_word_embeddings=False)
    expected = theirs.cls.predictions.decoder.bias.detach()
    assert_close(fl.models.load(tmp_path).head["decoder"].bias.value, expected)


def rates(model):
    layers = fl.modules(model).values()
    found = [layer.p for layer in layers if isinstance(layer, nn.Dropout)]
    return found + [layer.dropout for layer in layers if isinstance(layer, nn.MultiHeadAttention)]


def test_each_rate_of_dropout_is_in_its_place_unless_replaced(tmp_path):
    given = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}
    save_bert(tmp_path, "RobertaForSequenceClassification", classifier_dropout=0.4, **ONE | given)
    assert rates(fl.models.load(tmp_path)) == [0.2, 0.2, 0.2, 0.4, 0.4, 0.3]
    assert set(rates(fl.models.load(tmp_path, dropout=0))) == {0}
    save_bert(tmp_path, "DistilBertForSequenceClassification", attention_dropout=0.3, **ONE)
    assert rates(fl.models.load(tmp_path)) == [0.1, 0, 0.1, 0.2, 0.3]


def test_half_precision_stays_half(tmp_path):
    save_bert(tmp_path, **ONE)
    assert fl.jit(fl.models.load(tmp_path, dtype="bf16"))(*padded_batch()).dtype == "bfloat16"


@pytest.mark.parametrize(
    "setting",
    [{"position_embedding_type": "relative_key"}, {"is_decoder": True}, {"pad_token_id": None}],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, setting):
    save_bert(tmp_path, "RobertaModel")
    edit_config(tmp_path, **setting)
    with pytest.raises(ValueError, match=f"has {next(iter(setting))}="):
        fl.models.load(tmp_path)


@pytest.mark.parametrize(
    ("class_name", "length", "types", "cause"),
    [
        ("RobertaModel", 19, None, "context of 18"),
        ("BertModel", 4, np.zeros((1, 1), int), "types of shape"),
        ("BertModel", 4, np.full((1, 4), 2), "0 to 1"),
        ("DistilBertModel", 4, np.zeros((1, 4), int), "no token types"),
    ],
)
def test_input_that_the_tables_lack_is_refused(tmp_path, class_name, length, types, cause):
    save_bert(tmp_path, class_name, **ONE)
    with pytest.raises(ValueError, match=cause):
        fl.models.load(tmp_path)(np.full((1, length), 5), types=types)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_a_real_model_reads_text_as_in_transformers(name):
    transformers, folder = pytest.importorskip("transformers"), from_hub(name)
    firsts, seconds = ["A naïve, joyless film.", "海 Superb!"], ["Avoid it", ""]
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(firsts, seconds, padding=True)
    build = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    expected = result_of(build.from_pretrained(folder), **inputs).detach().numpy()
    ours = fl.models.load(name)
    batch = ours.preprocess(zip(firsts, seconds, strict=True))
    np.testing.assert_array_equal(batch["ids"], inputs["input_ids"])
    real = batch["mask"] if expected.ndim == 3 else ...
    assert_close(fl.jit(ours)(**batch)[real], expected[real], 1e-4)

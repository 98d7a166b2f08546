"""LoRA on pretrained models, against peft."""

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn
from tests.models.folders import save_bert, save_gpt2, save_llama
from tests.nn.adapters import moved, training

torch, peft, transformers = map(pytest.importorskip, ("torch", "peft", "transformers"))
pytestmark = pytest.mark.usefixtures("quick_compilation")
IDS = np.random.default_rng(0).integers(40, size=(2, 7))


def twins(model, theirs):
    """Each of our adapters' Params with peft's, which is its transpose."""
    stored = dict(theirs.base_model.model.named_parameters())
    for path, param in fl.params(model).items():
        stem, found, letter = path.partition(".lora.")
        if found:
            name = f"model.{model._stored_name(stem)}.lora_{letter.upper()}.default.weight"
            yield param, stored[name]


def test_the_loss_gradients_and_merged_weights_are_those_of_peft(tmp_path):
    base = save_llama(tmp_path, tie_word_embeddings=True)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear")
    theirs = peft.get_peft_model(base, config)
    model = moved(nn.lora(fl.models.load(tmp_path), rank=3, alpha=5))
    pairs = list(twins(model, theirs))
    assert len(pairs) == len(training(model)) == sum(p.requires_grad for p in theirs.parameters())
    for param, twin in pairs:
        twin.data = torch.tensor(np.asarray(param.value).T)

    def loss(model):
        return losses.cross_entropy(model(IDS)[:, :-1], IDS[:, 1:])

    value, gradients = fl.jit(lambda: fl.value_and_gradient(loss, model))()
    expected = theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
    expected.backward()
    np.testing.assert_allclose(value, expected.item(), atol=1e-4)
    for param, twin in pairs:
        np.testing.assert_allclose(gradients[param], twin.grad.T, atol=1e-4)

    fl.models.save(tmp_path / "tuned", nn.merge_lora(model))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict()
    torch.testing.assert_close(saved, theirs.merge_and_unload().state_dict(), atol=1e-5, rtol=0)


def test_adapting_a_tied_head_leaves_the_embedding_alone(tmp_path):
    save_llama(tmp_path, tie_word_embeddings=True)
    model = moved(nn.lora(fl.models.load(tmp_path), where="head"))
    with pytest.raises(ValueError, match="merge_lora"):
        fl.models.save(tmp_path / "tuned", model)
    fl.models.save(tmp_path / "tuned", nn.merge_lora(model))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    expected = theirs(torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(fl.jit(model)(IDS), expected, atol=1e-4)


@pytest.mark.parametrize("save", [save_llama, save_gpt2])
def test_an_adapted_model_generates_what_its_merged_copy_does_in_transformers(tmp_path, save):
    base = save(tmp_path)
    model = moved(nn.lora(fl.models.load(tmp_path), rank=2, alpha=20))
    fl.models.save(tmp_path / "tuned", nn.merge_lora(model))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    prompt = torch.tensor(IDS[:1])
    before, after = (
        each.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6)[
            0, 7:
        ].tolist()
        for each in (base, theirs)
    )
    assert list(fl.generate(model, IDS[:1].tolist(), 6)[0]) == after != before


def test_a_rematerialised_model_has_the_same_gradients(tmp_path):
    save_llama(tmp_path, num_hidden_layers=1)
    model = moved(nn.lora(fl.models.load(tmp_path), rank=2))
    gradient = fl.jit(lambda: fl.gradient(lambda m: losses.cross_entropy(m(IDS), IDS), model))
    expected = gradient()
    fl.replace(model, "layers", fl.remat)
    actual = gradient()
    assert gradient.compilations == 2
    for param in expected.params:
        np.testing.assert_allclose(actual[param], expected[param], atol=1e-5)


@pytest.mark.parametrize(
    ("save", "select"),
    [(save_llama, ["layers.0.attention", "layers.1", "norm"]), (save_gpt2, "h")],
)
def test_a_rematerialised_model_saves_and_generates_as_the_plain_one(tmp_path, save, select):
    save(tmp_path, tie_word_embeddings=True)
    plain, wrapped = fl.models.load(tmp_path), fl.models.load(tmp_path)
    paths = list(fl.state(fl.replace(wrapped, select, fl.remat)))
    fl.models.save(tmp_path / "plain", plain)
    fl.models.save(tmp_path / "wrapped", wrapped)
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "wrapped" / file.name).read_bytes() == file.read_bytes()
    assert list(fl.state(wrapped)) == paths
    assert fl.generate(wrapped, IDS[:1], 3) == fl.generate(plain, IDS[:1], 3)


def test_a_head_of_several_layers_is_spared_and_a_new_pooler_trains(tmp_path):
    save_bert(tmp_path, "BertForMaskedLM")

    def outside_the_blocks(**options):
        paths = training(nn.lora(fl.models.load(tmp_path, **options)))
        return {
            (path.split(".")[0], "lora" in path) for path in paths if not path.startswith("layers.")
        }

    assert outside_the_blocks() == set()
    assert outside_the_blocks(classes=3) == {("head", False), ("pooler", False)}


def test_a_new_head_trains_whole_even_inside_another_model(tmp_path):
    save_llama(tmp_path)
    paths = training(nn.lora({"text": fl.models.load(tmp_path, classes=3)}))
    assert [path for path in paths if ".layers." not in path] == ["text.head.weight"]
    assert len(paths) == 2 * 7 * 2 + 1

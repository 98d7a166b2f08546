import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fluxlet as fl
from tests.io.trees import bits
from tests.models.folders import edit_config, from_hub, save_gpt2
from tests.oracle import assert_close

torch = pytest.importorskip("torch")

IDS = np.random.default_rng(0).integers(40, size=(3, 9))


def assert_same_logits(ours, theirs, ids):
    assert_close(fl.jit(ours)(ids), theirs(torch.from_numpy(ids)).logits.detach(), 1e-4)


def greedy(theirs, ids, count):
    ids = torch.from_numpy(ids)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return theirs.generate(ids, max_new_tokens=count, **options).numpy()


UNUSUAL = {"n_inner": 16, "activation_function": "relu", "layer_norm_epsilon": 0.1}


@pytest.mark.parametrize("settings", [{}, UNUSUAL | {"tie_word_embeddings": False}])
def test_a_folder_gives_transformers_logits(tmp_path, settings):
    theirs = save_gpt2(tmp_path, **settings)
    ours = fl.models.gpt2(tmp_path)
    assert sum(param.size for param in fl.params(ours)) == theirs.num_parameters()
    assert_same_logits(ours, theirs, IDS)


def test_the_original_files_names_and_causal_masks_are_understood(tmp_path):
    save_gpt2(tmp_path)
    expected = bits(fl.models.gpt2(tmp_path))
    weights = load_file(path := tmp_path / "model.safetensors")
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    masks = {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "h.0.attn.masked_bias": np.array(-1e4)}
    save_file(weights | masks | {"lm_head.weight": weights["wte.weight"]}, path)
    fl.seed(0)
    assert bits(fl.models.gpt2(tmp_path)) == expected


def test_greedy_tokens_are_transformers_up_to_the_whole_context(tmp_path):
    theirs = save_gpt2(tmp_path)
    ours, expected = fl.models.gpt2(tmp_path), greedy(theirs, IDS, 39)
    assert len(np.unique(expected[:, 9:])) > 4
    np.testing.assert_array_equal(ours.generate(IDS, 39), expected)
    np.testing.assert_array_equal(ours.generate(expected[:, :35], 13), expected)


def test_generation_ends_where_transformers_does(tmp_path):
    unended = greedy(save_gpt2(tmp_path), IDS, 39)
    for end in np.unique(unended[:, 9:]).tolist():
        theirs = save_gpt2(tmp_path, eos_token_id=end, pad_token_id=end)
        ours = fl.models.gpt2(tmp_path)
        np.testing.assert_array_equal(ours.generate(IDS, 39), expected := greedy(theirs, IDS, 39))
        if expected.shape != unended.shape:
            np.testing.assert_array_equal(ours.generate(IDS, 39, stop_at_end=False), unended)
            return
    pytest.fail("no token ends every row")


@pytest.mark.parametrize(
    "setting",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"activation_function": "quick_gelu"},
    ],
)
def test_a_setting_that_would_give_other_logits_is_refused(tmp_path, setting):
    save_gpt2(tmp_path)
    edit_config(tmp_path, **setting)
    with pytest.raises(ValueError, match=str(*setting.values())):
        fl.models.gpt2(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_real_weights_give_transformers_logits_and_tokens(name):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.GPT2LMHeadModel.from_pretrained(from_hub(name)).eval()
    ours, ids = fl.models.gpt2(name), np.array([[464, 3139, 286, 4881, 318, 257, 1748, 326]])
    assert_same_logits(ours, theirs, ids)
    np.testing.assert_array_equal(ours.generate(ids, 20), greedy(theirs, ids, 20))

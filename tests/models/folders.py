"""Pretrained models for tests: random ones in folders, and real ones from Hugging Face."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from fluxlet.models import hub

_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
VISION_SIZES = {
    "ViT": _VIT | {"image_size": [16, 24], "intermediate_size": 24},
    "Dinov2": _VIT | {"image_size": 20},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 12], "depths": [2, 1], "patch_size": 2},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
}


def from_hub(name):
    """Puts `name` in the cache, and gives its folder. A wrong id fails; only no network skips."""
    errors = pytest.importorskip("huggingface_hub.errors")
    try:
        return hub.located(name, weights=True)
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise
        pytest.skip(f"Hugging Face cannot be reached: {error}")


def save_resnet(folder, depth, classes=7):
    """Writes a random ResNet as timm would, and returns it in PyTorch."""
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file as save_tensors

    from benchmarks.torch_resnet import ResNet

    torch.manual_seed(0)
    model = ResNet(depth, classes).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    save_tensors(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": f"resnet{depth}", "num_classes": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def save_random(folder, class_name, **settings):
    """Writes a small random model with transformers, and returns it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    build = getattr(transformers, class_name)
    model = build(build.config_class(**settings)).eval()
    # Strong matrices and weak biases, so that the tokens vary and depend on those before them.
    for name, tensor in model.named_parameters():
        is_scale = tensor.ndim == 1 and name.endswith("weight")
        tensor.detach().normal_(float(is_scale), 0.1 if tensor.ndim == 1 else 0.5)
    model.save_pretrained(folder)
    return model


def save_gpt2(folder, class_name="GPT2LMHeadModel", **settings):
    sizes = {"vocab_size": 40, "n_positions": 48, "n_embd": 16, "n_head": 2, "n_layer": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": None}
    return save_random(folder, class_name, **sizes | tokens | settings)


def save_llama(folder, class_name="LlamaForCausalLM", **settings):
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    return save_random(folder, class_name, **sizes | heads | {"eos_token_id": None} | settings)


def save_bert(folder, class_name="BertModel", **settings):
    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    hidden = "hidden_dim" if class_name.startswith("Distil") else "intermediate_size"
    sizes |= {hidden: 24, "max_position_embeddings": 20}
    return save_random(folder, class_name, **sizes | settings)


def save_whisper(folder, class_name="WhisperForConditionalGeneration", **settings):
    sizes = {"vocab_size": 40, "d_model": 16, "num_mel_bins": 6}
    sizes |= {"max_source_positions": 10, "max_target_positions": 24}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 12}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    model = save_random(folder, class_name, begin_suppress_tokens=None, **sizes | tokens | settings)
    (folder / "preprocessor_config.json").write_text("{}")
    return model


def save_t5(folder, class_name="T5ForConditionalGeneration", **settings):
    sizes = {"vocab_size": 40, "d_model": 16, "d_kv": 3, "d_ff": 24, "num_heads": 2}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 7}
    others = {"num_layers": 1, "decoder_start_token_id": 0}
    return save_random(folder, class_name, **sizes | others | settings)


def save_vision(folder, class_name, **settings):
    sizes = VISION_SIZES[class_name.removesuffix("Model").removesuffix("ForImageClassification")]
    model = save_random(folder, class_name, **sizes | settings)
    for name, tensor in model.named_buffers():
        if "running" in name:
            tensor.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    """Writes one whose words are w0 to w39."""
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))


def edit_weights(folder, edit):
    """Replaces the dict of stored arrays by `edit` of it."""
    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path, {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

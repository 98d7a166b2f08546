"""Pretrained models for tests: random ones in folders, and real ones from Hugging Face."""

import json

import pytest


def from_hub(name):
    """Makes sure that `name` is in the cache, and gives its folder; skips if the hub is away."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")


def save_resnet(folder, depth, classes=7):
    """Writes a random ResNet as timm would, and returns it in PyTorch."""
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    from benchmarks.torch_resnet import ResNet

    torch.manual_seed(0)
    model = ResNet(depth, classes).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.1, 0.1)))
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": f"resnet{depth}", "num_classes": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def save_gpt2(folder, **settings):
    """Writes a small random GPT-2 with transformers, and returns it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 48, "n_embd": 16, "n_head": 2, "n_layer": 2}
    config = transformers.GPT2Config(**sizes | {"bos_token_id": 0, "eos_token_id": None} | settings)
    model = transformers.GPT2LMHeadModel(config).eval()
    # Strong matrices and weak biases, so that the tokens vary and depend on those before them.
    for name, tensor in model.named_parameters():
        is_scale = tensor.ndim == 1 and name.endswith("weight")
        tensor.detach().normal_(float(is_scale), 0.1 if tensor.ndim == 1 else 0.5)
    model.save_pretrained(folder)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

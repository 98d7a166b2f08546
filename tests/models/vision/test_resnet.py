import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fluxlet as fl
from tests.models.folders import edit_config, from_hub, save_resnet
from tests.oracle import assert_close, normal


def assert_same_logits(ours, theirs, shape):
    torch = pytest.importorskip("torch")
    images = normal(*shape)
    with torch.no_grad():
        expected = theirs(torch.from_numpy(images).permute(0, 3, 1, 2))
    assert_close(fl.jit(ours)(images), expected, 1e-4)


# The counts are those that torchvision publishes.
@pytest.mark.parametrize(("depth", "count"), [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032)])
def test_a_folder_gives_pytorchs_logits(tmp_path, depth, count):
    theirs = save_resnet(tmp_path, depth, classes=1000)
    ours = fl.models.resnet(tmp_path)
    assert sum(param.size for param in fl.params(ours)) == count
    assert_same_logits(ours, theirs, (2, 35, 40, 3))


@pytest.mark.hub
@pytest.mark.parametrize("depth", [18, 50])
def test_timms_weights_give_pytorchs_logits(depth):
    pytest.importorskip("torch")
    from safetensors.torch import load_file as load_tensors

    from benchmarks.torch_resnet import ResNet

    name = f"timm/resnet{depth}.a1_in1k"
    theirs = ResNet(depth).eval()
    theirs.load_state_dict(load_tensors(f"{from_hub(name)}/model.safetensors"))
    assert_same_logits(fl.models.resnet(name), theirs, (1, 224, 224, 3))


def test_a_file_may_lack_the_head_and_take_other_channels(tmp_path):
    save_resnet(tmp_path, 18)
    weights = load_file(path := tmp_path / "model.safetensors")
    del weights["fc.weight"], weights["fc.bias"]
    save_file(weights | {"conv1.weight": np.ones((64, 1, 7, 7), np.float32)}, path)
    assert fl.output_shape(fl.models.resnet(str(tmp_path)), (5, 32, 32, 1)) == (5, 512)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architecture": "resnet50d"}, "has 'resnet50d'"),
        ({"global_pool": "max"}, "global_pool='max'"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
    ],
)
def test_another_architecture_is_refused_before_its_weights_are_read(tmp_path, config, cause):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    edit_config(tmp_path, **config)
    with pytest.raises(ValueError, match=cause):
        fl.models.resnet(tmp_path)


def test_timms_layout_is_saved_with_a_new_head_and_its_names(tmp_path):
    theirs = save_resnet(tmp_path, 18)
    edit_config(tmp_path, label_names=list("abcdefg"), label_descriptions={"a": "an ant"})
    assert fl.models.load(tmp_path).labels == tuple("abcdefg")
    model = fl.models.load(tmp_path, classes=2)
    model.labels = ("cat", "dog")
    fl.models.save(folder := tmp_path / "saved", model)
    config = json.loads((folder / "config.json").read_text())
    assert (config["num_classes"], config["label_names"]) == (2, ["cat", "dog"])
    assert not config["label_descriptions"]
    assert fl.models.resnet(folder).labels == ("cat", "dog")
    saved = load_file(folder / "model.safetensors")
    np.testing.assert_array_equal(saved["fc.weight"], model.fc.weight.value.T)
    for name, tensor in theirs.state_dict().items():
        if not name.startswith("fc."):
            np.testing.assert_array_equal(saved[name], tensor)

"""ViT, DINOv2, ConvNeXt and transformers' ResNet beside transformers."""

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.models.comparison import assert_matches, reopened, tensors
from tests.models.folders import VISION_SIZES, edit_config, from_hub, save_vision
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

CASES = [
    ("ViTModel", {"qkv_bias": False, "hidden_act": "relu", "pooler_output_size": 5}),
    ("ViTForImageClassification", {"num_hidden_layers": 2, "layer_norm_eps": 0.1}),
    ("Dinov2Model", {"use_swiglu_ffn": True, "use_mask_token": False, "qkv_bias": False}),
    ("Dinov2ForImageClassification", {"mlp_ratio": 2, "num_labels": 3}),
    ("ConvNextModel", {"layer_scale_init_value": 0.0, "hidden_act": "silu", "depths": [1, 1]}),
    ("ConvNextForImageClassification", {"layer_norm_eps": 0.1}),
    ("ResNetModel", {"layer_type": "basic", "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", {"downsample_in_bottleneck": True, "num_channels": 1}),
]


def on_images(theirs, images):
    result = theirs(**tensors(pixel_values=images.transpose(0, 3, 1, 2).copy()))
    if "logits" in result:
        return result.logits
    states = result.last_hidden_state
    return states if states.ndim == 3 else result.pooler_output.flatten(1)


@pytest.mark.parametrize(("class_name", "settings"), CASES, ids=[name for name, _ in CASES])
def test_outputs_and_gradients_are_transformers_and_survive_saving(tmp_path, class_name, settings):
    theirs = save_vision(tmp_path, class_name, **settings)
    images = normal(2, 16, 24, theirs.config.num_channels)  # DINOv2's 5x5 positions become 4x6.
    ours, expected = fl.models.load(tmp_path), on_images(theirs, images)
    assert_matches(ours, (images,), theirs, expected)
    assert on_images(reopened(ours, tmp_path / "saved"), images).equal(expected)


@pytest.mark.parametrize("class_name", ["ViTModel", "Dinov2Model", "ResNetForImageClassification"])
def test_a_new_head_is_saved_for_transformers(tmp_path, class_name):
    save_vision(tmp_path, class_name, image_size=20)
    ours, images = fl.models.load(tmp_path, classes=5), normal(2, 20, 20, 3)
    expected = on_images(reopened(ours, tmp_path / "saved"), images).detach()
    assert expected.shape == (2, 5)
    assert_close(fl.jit(ours)(images), expected, 1e-4)


@pytest.mark.parametrize("family", VISION_SIZES)
def test_half_precision_stays_half(tmp_path, family):
    save_vision(tmp_path, f"{family}Model")
    assert fl.jit(fl.models.load(tmp_path, dtype="bf16"))(normal(1, 16, 24, 3)).dtype == "bfloat16"


def test_convnext_drops_whole_branches_more_often_with_depth(tmp_path):
    save_vision(tmp_path, "ConvNextModel", drop_path_rate=0.5)
    for dropout, rates in ((None, [0, 0.25, 0.5]), (0, [0, 0, 0])):
        layers = fl.modules(fl.models.load(tmp_path, dropout=dropout)).values()
        drops = [(layer.p, layer.shared_axes) for layer in layers if isinstance(layer, nn.Dropout)]
        assert drops == [(rate, (1, 2, 3)) for rate in rates]


@pytest.mark.parametrize(
    ("class_name", "setting"),
    [
        ("ResNetModel", {"hidden_act": "silu"}),
        ("ResNetModel", {"layer_type": "preactivation"}),
        ("ResNetModel", {"depths": [1, 10**9]}),
        ("ConvNextModel", {"hidden_sizes": [8, 10**9]}),
        ("ConvNextModel", {"num_stages": 1}),
        ("ViTModel", {"image_size": 10**6}),
        ("Dinov2Model", {"patch_size": [4, 4, 4]}),
    ],
)
def test_a_setting_that_cannot_be_built_is_refused_by_name(tmp_path, class_name, setting):
    save_vision(tmp_path, class_name)
    edit_config(tmp_path, **setting)
    with pytest.raises(ValueError, match=f"has {next(iter(setting))}="):
        fl.models.load(tmp_path)


@pytest.mark.parametrize(
    ("path", "option", "value"),
    [("stem", "dilation", 2), ("stem", "flip", True), ("maxpool", "ceil_mode", True)],
)
def test_an_edited_option_that_the_folder_would_lose_is_refused(tmp_path, path, option, value):
    save_vision(tmp_path, "ResNetModel")
    model = fl.models.load(tmp_path)
    setattr(fl.modules(model)[path], option, value)
    with pytest.raises(ValueError, match=f"{path}.{option} is "):
        fl.models.save(tmp_path / "saved", model)


def test_a_resnet_refuses_a_rate_of_dropout(tmp_path):
    save_vision(tmp_path, "ResNetModel")
    with pytest.raises(ValueError, match="no dropout"):
        fl.models.load(tmp_path, dropout=0.1)


def test_a_vit_refuses_another_shape_of_as_many_patches(tmp_path):
    save_vision(tmp_path, "ViTModel")
    with pytest.raises(ValueError, match=r"size \(16, 24\)"):
        fl.jit(fl.models.load(tmp_path))(normal(1, 24, 16, 3))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "processor"), [("facebook/dinov2-small", "Bit"), ("microsoft/resnet-50", "ConvNext")]
)
def test_a_real_model_sees_a_photograph_as_in_transformers(name, processor):
    transformers, folder = pytest.importorskip("transformers"), from_hub(name)
    photograph = pytest.importorskip("sklearn.datasets").load_sample_image("china.jpg").copy()
    prepare = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(folder)
    images = np.stack(prepare(photograph)["pixel_values"]).transpose(0, 2, 3, 1)
    build = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    ours, expected = fl.models.load(name), on_images(build.from_pretrained(folder), images)
    assert_close(fl.jit(ours)(**ours.preprocess([photograph])), expected.detach(), 1e-4)

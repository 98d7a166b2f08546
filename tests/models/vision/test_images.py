"""`preprocess` beside transformers' Pillow processors."""

import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import fluxlet as fl
from fluxlet.models import hub
from fluxlet.models.vision.images import ImageModel
from tests.oracle import assert_close

MOMENTS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
UNCHANGED = {"do_resize": False, "do_normalize": False, "rescale_factor": 1}


def viewer(folder, processor=None, channels=3, **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "vit"} | config))
    if processor is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    model = ImageModel()
    model._files, model._channels = hub.Files.read(folder), channels
    return model


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in ("ViT", "DeiT", "Bit", "ConvNext")),
        ("ViT", {"size": {"height": 9, "width": 14}, "resample": 0, "do_normalize": False}),
        ("ViT", {"do_resize": False, "do_center_crop": True, "crop_size": [25, 30]}),
        ("Bit", MOMENTS | {"size": 17, "crop_size": 20, "rescale_factor": 0.01}),
        ("ConvNext", MOMENTS | {"size": 15, "crop_pct": 0.7, "resample": 2}),
    ],
)
def test_images_of_any_size_are_prepared_as_in_transformers(tmp_path, kind, settings):
    build = getattr(pytest.importorskip("transformers"), f"{kind}ImageProcessorPil")
    sizes = np.random.default_rng(0).integers(12, 60, (8, 2))
    pictures = [Image.fromarray(noise(*size, 3)) for size in sizes]
    model = viewer(tmp_path, settings | {"feature_extractor_type": f"{kind}FeatureExtractor"})
    theirs = build.from_pretrained(tmp_path)
    expected = np.stack(theirs(pictures)["pixel_values"]).transpose(0, 2, 3, 1)
    assert_close(model.preprocess(pictures)["images"], expected)
    theirs.save_pretrained(tmp_path)  # In today's words, with every default spelt out.
    assert_close(viewer(tmp_path).preprocess(map(np.asarray, pictures))["images"], expected)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr"])
def test_any_mode_becomes_rgb_as_in_transformers(tmp_path, mode):
    theirs = pytest.importorskip("transformers").BitImageProcessorPil(size=6, crop_size=6)
    theirs.save_pretrained(tmp_path)
    file = io.BytesIO()
    Image.fromarray(noise(8, 9, 4)).convert(mode).save(file, "png" if mode == "P" else "tiff")
    picture = Image.open(file)
    expected = theirs(picture)["pixel_values"][0].transpose(1, 2, 0)
    assert_close(viewer(tmp_path).preprocess([picture])["images"][0], expected)


def test_each_form_of_a_grey_picture_gives_its_pixels(tmp_path):
    grey, exif, file = noise(6, 9), Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(grey)).save(file, "png", exif=exif)
    deep = [Image.fromarray(grey.astype(np.uint16) * 257), Image.fromarray(grey / np.float32(255))]
    forms = [grey, grey[..., None] / 255, grey.astype(int), Image.open(file), *deep]
    for channels in (1, 3):
        images = viewer(tmp_path, UNCHANGED, channels).preprocess(forms)["images"]
        assert images.dtype == np.float32
        np.testing.assert_array_equal(images, np.tile(grey[..., None], (6, 1, 1, channels)))


@pytest.mark.parametrize(
    ("crop_mode", "size", "box"),
    [("center", (15, 10), (4, 1, 12, 9)), ("squash", (10, 10), (1, 1, 9, 9))],
)
def test_timms_configuration_resizes_and_crops(tmp_path, crop_mode, size, box):
    recipe = {"input_size": [3, 8, 8], "crop_pct": 0.75, "interpolation": "bilinear"}
    recipe |= {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4], "crop_mode": crop_mode}
    picture = Image.fromarray(noise(20, 31, 3))
    pixels = np.asarray(picture.resize(size, Image.Resampling.BILINEAR).crop(box))
    images = viewer(tmp_path, pretrained_cfg=recipe).preprocess([picture])["images"]
    assert_close(images[0], (pixels / 255 - recipe["mean"]) / recipe["std"])


@pytest.mark.parametrize(
    "setting",
    [
        {"image_processor_type": "DonutImageProcessor"},
        {"do_pad": True},
        {"do_rescale": False},
        {"size": {"shortest_edge": 8, "longest_edge": 9}},
        {"size": 10**6},
        {"resample": 9},
        {"image_std": [1, 0, 1]},
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, setting):
    with pytest.raises(ValueError, match=f"has {next(iter(setting))}="):
        viewer(tmp_path, setting).preprocess([noise(8, 8)])


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        (noise(8, 8, 3), r"write \[image\]"),
        (Image.new("L", (8, 8)), r"write \[image\]"),
        ([], "one or more"),
        (["cat.jpg"], "Image.open"),
        ([noise(3, 8, 8)], r"got \(3, 8, 8\)"),
        ([noise(8, 8) * 1.0], "floats from 0 to 1"),
        ([np.full((8, 8), np.nan)], "floats from 0 to 1"),
        ([np.full((8, 8), 256)], "integers from 0 to 255"),
        ([noise(1, 10**5)], "too thin"),
        ([noise(8, 8), noise(8, 9)], "several shapes"),
    ],
)
def test_what_is_not_a_batch_of_pictures_is_refused(tmp_path, examples, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        viewer(tmp_path, {"size": {"shortest_edge": 64}}).preprocess(examples)


def test_a_model_without_a_recipe_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="no preprocessor_config"):
        viewer(tmp_path).preprocess([noise(8, 8)])
    with pytest.raises(ValueError, match=r"fl\.models\.load"):
        fl.models.ResNet(18, init=fl.nn.init.zeros).preprocess([noise(8, 8)])

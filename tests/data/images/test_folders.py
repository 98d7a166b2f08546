import os
import pickle
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image

from fluxlet import data
from fluxlet.data import DataLoader, images

RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(0, 256, (6, 9, 3), np.uint8)
GREY = COLOUR[..., 0]
DEEP = RANDOM.integers(0, 2**16, (6, 9), np.uint16)


def write(root, *names, image=COLOUR, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
        picture.save(root / name, **options)
    return root / names[0]


def read(path):
    image = data.image_files(path)[0]
    assert image.dtype == np.float32
    return image


def names(dataset, root):
    return [os.path.relpath(path, root) for path in dataset.paths]


def test_a_folder_as_people_have_it(tmp_path):
    wanted = ["a b/1.JPG", "a b/2020/x.Jpeg", "a b/z.png", "кошки/ñ.webp", "猫/猫.tif"]
    hidden = [".thumbnails/1.png", "__MACOSX/a b/1.png", "a b/.1.png", "猫/@eaDir/1.png"]
    write(tmp_path, *wanted[::-1], *hidden)
    for stray in ("README.md", "a b/Thumbs.db", "a b/._1.JPG", "猫/labels.pdf"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "猫/up").symlink_to(tmp_path)
    folder = data.image_folder(tmp_path)
    assert (folder.classes, names(folder, tmp_path)) == (["a b", "кошки", "猫"], wanted)
    [(x, y)] = DataLoader(pickle.loads(pickle.dumps(folder)), 8)
    assert (x.shape, y.tolist(), y.dtype) == ((5, 6, 9, 3), [0, 0, 0, 1, 2], np.int32)
    np.testing.assert_array_equal(x[2], COLOUR / np.float32(255))
    np.testing.assert_equal(folder[-1], (x[4], 2))


def test_labels_do_not_depend_on_how_a_system_spells_an_accent(tmp_path):
    write(tmp_path, "mac/e\u0301clair/1.png", "mac/flan/1.png")
    assert data.image_folder(tmp_path / "mac").classes == ["flan", "\u00e9clair"]


def test_given_classes_keep_their_labels_when_one_is_missing(tmp_path):
    write(tmp_path, "ant/1.png", "cat/1.png")
    (tmp_path / "logs").mkdir()
    assert data.image_folder(tmp_path, classes=["cat", "bee", "ant"]).labels.tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"\['logs'\] in .* hold no images"):
        data.image_folder(tmp_path)
    with pytest.raises(ValueError, match=r"\['ant'\], which classes lacks"):
        data.image_folder(tmp_path, classes=["cat"])
    for classes in (["ant", "cat", "cat"], {"ant", "cat"}, {"ant": 1, "cat": 0}):
        with pytest.raises(ValueError, match="list of different names"):
            data.image_folder(tmp_path, classes=classes)


def test_the_wrong_level_of_folder_is_pointed_out(tmp_path):
    write(tmp_path, "train/cat/1.png", "test/cat/1.png", "test/cover.png")
    with pytest.warns(UserWarning, match="parts of a data set"):
        data.image_folder(tmp_path)
    with pytest.warns(UserWarning, match="cover.png"):
        assert len(data.image_folder(tmp_path / "test")) == 1
    with pytest.raises(ValueError, match="image_files"):
        data.image_folder(tmp_path / "train/cat")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        data.image_folder(tmp_path / "nowhere")


def test_files_without_labels_keep_their_order(tmp_path, monkeypatch):
    write(tmp_path, "z.png", "new/b.png", "new/a.png")
    monkeypatch.chdir(tmp_path)
    files = data.image_files(["z.png", tmp_path / "new"], images.resize((2, 3)))
    monkeypatch.chdir(tmp_path / "new")
    assert names(files, tmp_path) == ["z.png", "new/a.png", "new/b.png"]
    assert [x.shape for x in DataLoader(files, 2)] == [(2, 2, 3, 3), (1, 2, 3, 3)]
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        data.image_files("gone.png")
    with pytest.raises(ValueError, match="no images"):
        data.image_files([])


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_upright(tmp_path, suffix, orientation):
    across = COLOUR.transpose(1, 0, 2)
    stored = [COLOUR, COLOUR[:, ::-1], COLOUR[::-1, ::-1], COLOUR[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write(tmp_path, f"1.{suffix}", image=stored[orientation - 1], exif=exif, lossless=True)
    np.testing.assert_allclose(read(path), COLOUR / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("tiff", "shape"),
    [
        (b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0", (9, 6, 3)),
        # The same, after a resolution written as text, which Pillow cannot write back.
        (
            b"II*\0\x08\0\0\0\x02\0\x1a\x01\x02\0\x03\0\0\x0072\0\0"
            b"\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0",
            (9, 6, 3),
        ),
        (b"no directory", (6, 9, 3)),
    ],
)
def test_a_photograph_is_read_despite_odd_exif_data(tmp_path, tiff, shape):
    assert read(write(tmp_path, "1.jpg", exif=b"Exif\0\0" + tiff, dpi=(72, 72))).shape == shape


def palette():
    image = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
    image.putpalette(COLOUR.tobytes())
    return image


ALPHA = COLOUR[..., 2:] / 255
FORMS = {
    "grey.png": (GREY, GREY[..., None] / 255),
    "bits.png": (GREY > 127, GREY[..., None] > 127),
    "palette.gif": (palette(), COLOUR / 255),
    "alpha.png": (COLOUR[..., [0, 1, 2, 2]], COLOUR / 255 * ALPHA + 1 - ALPHA),
    "grey alpha.png": (COLOUR[..., [0, 2]], GREY[..., None] / 255 * ALPHA + 1 - ALPHA),
    "cmyk.tif": (Image.fromarray(COLOUR).convert("CMYK"), COLOUR / 255),
    "cmyk.jpg": (Image.new("CMYK", (9, 6), (0, 255, 255, 0)), np.float32([1, 0, 0])),
    "deep.png": (DEEP, DEEP[..., None] / 65535),
    "deep.pgm": (DEEP.astype(np.int32), DEEP[..., None] / 65535),
    "deep.tif": (DEEP.astype(">u2"), DEEP[..., None] / 65535),
    "deep float.tif": (DEEP / np.float32(65535), DEEP[..., None] / 65535),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_mode_becomes_rgb(tmp_path, name):
    stored, expected = FORMS[name]
    image, rounding = read(write(tmp_path, name, image=stored)), 0.51 / 255 * ("alpha" in name)
    np.testing.assert_allclose(image, np.broadcast_to(expected, (6, 9, 3)), atol=rounding + 1e-6)


def test_a_palettes_transparent_colour_is_white(tmp_path):
    assert read(write(tmp_path, "1.png", image=palette(), transparency=0))[0, 0].tolist() == [1] * 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "bmp"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_a_damaged_image_raises_with_its_path(tmp_path, suffix, kept):
    path = write(tmp_path, f"cat/битый.{suffix}", image=RANDOM.integers(0, 256, (64, 64), np.uint8))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=str(path)):
        list(DataLoader(data.image_folder(tmp_path)))


@pytest.mark.parametrize("action", ["error", "ignore"])
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side, action):
    png = (path := write(tmp_path, "1.png")).read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with warnings.catch_warnings(action=action), pytest.raises(ValueError, match="89,478,485 pix"):
        read(path)


def test_a_format_that_needs_a_plugin_is_not_left_out_in_silence(tmp_path):
    write(tmp_path, "cat/1.png").with_name("2.HEIC").write_bytes(b"")
    with pytest.raises(ValueError, match=r"2\.HEIC.*pillow_heif"):
        data.image_folder(tmp_path)


def test_an_error_in_a_batch_names_the_file(tmp_path):
    write(tmp_path, "cat/1.png")
    write(tmp_path, "cat/2.png", image=COLOUR[:1])
    with pytest.raises(ValueError, match=r"1\.png.*2\.png.*resize"):
        list(DataLoader(data.image_folder(tmp_path), 2))
    with pytest.raises(ValueError, match=r"(?s)Resize it first.*2\.png"):
        list(DataLoader(data.image_folder(tmp_path, images.random_crop(4)), 2))


def test_augmentation_repeats_and_resumes_with_any_workers(tmp_path):
    write(tmp_path, *(f"{n % 2}/{n}.png" for n in range(8)))
    steps = [images.random_crop(6, 1), images.random_resized_crop(4), images.flip()]
    folder = data.image_folder(tmp_path, [steps, images.color_jitter(0.3, 0.3, 0.3, 0.1)])
    for mix in (images.mixup(2), images.cutmix(2)):
        folder = data.map_obs(mix, folder, batched=True)
    whole, first, resumed = (
        DataLoader(folder, 2, shuffle=True, seed=0, workers=n) for n in (0, 1, 3)
    )
    before = next(iter(first))
    resumed.load_state_dict(first.state_dict())
    expected = [*whole, *whole]
    np.testing.assert_equal([before, *resumed, *resumed], expected)
    assert len({x.tobytes() for x, _ in expected}) == 8

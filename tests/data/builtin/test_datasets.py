import dataclasses
import gzip
import hashlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from fluxlet import data
from fluxlet.data.builtin import datasets, download
from tests.data.idx_files import idx_bytes

DEBIAN_FOLDER = datasets._FASHION_MNIST.debian_folder
TRAIN_IMAGES = "train-images-idx3-ubyte.gz"


def archives(shade):
    """A tiny data set whose pixels all have the value `shade`."""
    arrays = {
        TRAIN_IMAGES: np.full((3, 28, 28), shade),
        "train-labels-idx1-ubyte.gz": np.array([9, 0, 4]),
        "t10k-images-idx3-ubyte.gz": np.full((2, 28, 28), shade),
        "t10k-labels-idx1-ubyte.gz": np.array([1, 2]),
    }
    return {name: gzip.compress(idx_bytes(a.astype(np.uint8))) for name, a in arrays.items()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def shade_of(loaded):
    (x, y), (x_test, y_test) = loaded
    assert (x.shape, x.dtype, x_test.shape) == ((3, 28, 28, 1), np.float32, (2, 28, 28, 1))
    assert (y.tolist(), y.dtype, y_test.tolist()) == ([9, 0, 4], np.int32, [1, 2])
    return round(255 * x.mean())


@pytest.fixture(autouse=True)
def world(tmp_path, monkeypatch):
    """Two mirrors on loopback in place of the real ones, an empty cache and no Debian package."""
    files, requests = archives(shade=1), []
    served = {f"/{mirror}/{name}": files[name] for mirror in "ab" for name in files}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in served else 404)
            self.end_headers()
            self.wfile.write(served.get(self.path, b""))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        local = {
            "mirrors": tuple(f"http://127.0.0.1:{server.server_port}/{m}/" for m in "ab"),
            "hashes": tuple(hashlib.sha256(content).hexdigest() for content in files.values()),
        }
        debian, cache = tmp_path / "debian", tmp_path / "cache"
        fashion = dataclasses.replace(datasets._FASHION_MNIST, debian_folder=debian, **local)
        monkeypatch.setattr(datasets, "_FASHION_MNIST", fashion)
        monkeypatch.setattr(datasets, "_MNIST", dataclasses.replace(datasets._MNIST, **local))
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: cache)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(served=served, requests=requests, debian=debian, cache=cache)
        server.shutdown()


def test_a_given_folder_comes_before_debians_and_that_before_a_download(world, tmp_path, caplog):
    write(world.debian, archives(shade=2))
    assert shade_of(data.fashion_mnist(write(tmp_path / "mine", archives(shade=3)))) == 3
    assert shade_of(data.fashion_mnist()) == 2
    assert not caplog.text
    assert shade_of(data.fashion_mnist(tmp_path / "misspelt")) == 2
    assert "misspelt holds no fashion-mnist files" in caplog.text
    assert world.requests == []


@pytest.mark.parametrize(
    "spelling", ["{plain}", "{dotted}", "{plain}/{dotted}", "MNIST/raw/{plain}"]
)
def test_unpacked_files_are_found_as_other_programs_leave_them(tmp_path, spelling):
    files = {
        spelling.format(plain=name[:-3], dotted=name[:-3].replace("-idx", ".idx")): gzip.decompress(
            content
        )
        for name, content in archives(shade=255).items()
    }
    assert shade_of(data.mnist(str(write(tmp_path / "mine", files)))) == 255


def test_a_folder_with_a_missing_or_mismatched_file_is_an_error(tmp_path):
    files = archives(shade=3)
    folder = write(tmp_path / "mine", files | {TRAIN_IMAGES: files["t10k-images-idx3-ubyte.gz"]})
    with pytest.raises(ValueError, match=r"2 images, but .*train-labels.* 3 labels"):
        data.fashion_mnist(folder)
    with pytest.raises(NotADirectoryError, match="folder that holds"):
        data.fashion_mnist(folder / TRAIN_IMAGES)
    (folder / TRAIN_IMAGES).unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks.*{TRAIN_IMAGES}"):
        data.fashion_mnist(folder)


def test_each_data_set_is_downloaded_once(world):
    for load, requests in [(data.fashion_mnist, 4), (data.fashion_mnist, 4), (data.mnist, 8)]:
        assert shade_of(load()) == 1
        assert len(world.requests) == requests


def test_a_damaged_cached_file_is_fetched_again(world):
    data.fashion_mnist()
    next(world.cache.rglob(TRAIN_IMAGES)).write_bytes(archives(shade=7)[TRAIN_IMAGES])
    assert shade_of(data.fashion_mnist()) == 1
    assert world.requests[4:] == [f"/a/{TRAIN_IMAGES}"]


def test_a_mirror_with_the_wrong_content_is_passed_over(world):
    world.served[f"/a/{TRAIN_IMAGES}"] = archives(shade=7)[TRAIN_IMAGES]
    assert shade_of(data.fashion_mnist()) == 1


def test_with_no_source_the_error_says_why_and_how_to_get_the_files(world):
    world.served.clear()
    world.served[f"/a/{TRAIN_IMAGES}"] = b"<html>Sign in to this network</html>"
    advice = f"SHA-256.*404.*Get {TRAIN_IMAGES}.*`root`.*apt install dataset-fashion-mnist"
    with pytest.raises(FileNotFoundError, match=advice):
        data.fashion_mnist()
    assert not any(path.is_file() for path in world.cache.rglob("*"))


def test_an_oversized_download_is_abandoned(monkeypatch):
    monkeypatch.setattr(download, "_MOST_BYTES", 10)
    with pytest.raises(FileNotFoundError, match="larger than 10 bytes"):
        data.mnist()


@pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    (x, y), (x_test, y_test) = data.fashion_mnist(DEBIAN_FOLDER)
    assert (x.shape, x_test.shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert (np.bincount(y).tolist(), np.bincount(y_test).tolist()) == ([6000] * 10, [1000] * 10)
    assert (x.min(), x.max()) == (0, 1)
    assert x.mean(dtype=np.float64) == pytest.approx(0.2860, abs=1e-4)


def test_digits_are_split_evenly_and_share_no_image():
    (x, y), (x_test, y_test) = data.digits()
    assert (x.shape, x_test.shape) == ((1437, 8, 8, 1), (360, 8, 8, 1))
    assert (x.dtype, y.dtype, x.min(), x.max()) == (np.float32, np.int32, 0, 1)
    np.testing.assert_allclose(np.bincount(y_test), np.bincount(y) / 4, atol=1.25)
    assert not {image.tobytes() for image in x} & {image.tobytes() for image in x_test}


def test_digits_names_the_package_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(ImportError, match="pip install scikit-learn"):
        data.digits()

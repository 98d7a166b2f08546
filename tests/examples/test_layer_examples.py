"""The examples that build and train a model from the layers, each at a tiny size."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.data.idx_files import idx_bytes
from tests.examples.conftest import EXAMPLES
from tests.io.export.onnx.runtime import assert_agrees, exported
from tests.oracle import normal

TEXT = "A café, a rose.\n" * 40
TINY_GPT = ("--steps", 40, "--context", 4, "--width", 16, "--blocks", 1)


@pytest.fixture
def stripes(tmp_path):
    """A folder in Fashion-MNIST's format, whose labels say where a white stripe is."""
    for part, count in (("train", 500), ("t10k", 100)):
        labels = np.arange(count, dtype=np.uint8) % 2
        images = np.zeros((count, 28, 28), np.uint8)
        images[labels == 0, :7] = images[labels == 1, -7:] = 255
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return tmp_path


def assert_exports(model, *inputs):
    assert_agrees(exported(Path(), model, *(x[:1] for x in inputs)), model, *inputs)


def figure(name, printed):
    return float(re.search(rf"{name} ([\d.]+)", printed)[1])


def test_digits(run_script):
    pytest.importorskip("sklearn")
    script, printed = run_script("digits.py", "--epochs", 3, "--width", 16)
    assert_exports(script["model"], normal(3, 8, 8, 1))
    assert figure("held-out accuracy", printed) > 90


def test_fashion_mnist(run_script, stripes):
    script, printed = run_script("fashion_mnist.py", "--data", stripes)
    assert_exports(script["model"], normal(3, 28, 28, 1))
    assert figure("test accuracy", printed) == 100


def test_fine_tune(run_script):
    pytest.importorskip("sklearn")
    _, printed = run_script("fine_tune.py", "--epochs", 2)
    assert figure("test accuracy", printed) > 90


def test_distributed(stripes):
    options = ["--processes", "2", "--data", stripes, "--epochs", "20"]
    command = [sys.executable, EXAMPLES / "distributed.py", *options]
    done = subprocess.run(command, cwd=stripes, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("test accuracy"), figure("test accuracy", done.stdout)) == (1, 100)
    assert (stripes / "fashion.safetensors").exists()


def test_autoencoder(run_script, stripes):
    image = pytest.importorskip("matplotlib.image")
    script, _ = run_script("autoencoder.py", "--data", stripes, "--epochs", 10)
    assert_exports(script["model"], normal(3, 28, 28, 1))
    originals, rebuilt = np.split(image.imread("autoencoder.png")[..., 0], 2)
    assert originals.std() > 0.4
    assert np.abs(originals - rebuilt).mean() < 0.1


def test_diffusion(run_script, stripes):
    image = pytest.importorskip("matplotlib.image")
    script, _ = run_script("diffusion.py", "--data", stripes, "--steps", 160, "--width", 8)
    inputs = normal(3, 28, 28, 1), np.arange(3), normal(3, 1, 1, 1)
    assert_exports(script["trainer"].model, *inputs)
    # By picture's row, quarter from the top, pixel's row and kind.
    quarters = image.imread("diffusion.png")[..., 0].reshape(5, 4, 21, 10, 84).mean((0, 2, 4))
    assert np.abs(quarters[:, :2].T - [[1, 0, 0, 0], [0, 0, 0, 1]]).max() < 0.25


def test_gan(run_script):
    script, _ = run_script("gan.py", "--steps", 150)
    assert_exports(script["generator"], normal(3, script["NOISE"]))
    # An untrained generator's points lie near the origin, and the data on a ring of radius 2.
    assert 1.3 < np.linalg.norm(script["points"], axis=1).mean() < 2.7


def test_graph_network_learns_from_the_edges(run_script):
    script, printed = run_script("graph_network.py", "--nodes", 1000, "--steps", 50)
    model, (nodes, edges) = script["trainer"].model, jax.export.symbolic_shape("nodes, edges")
    graph = jax.ShapeDtypeStruct((nodes, 8), np.float32), jax.ShapeDtypeStruct((2, edges), np.int32)
    assert_agrees(exported(Path(), model, *graph), model, script["x"], np.int32(script["edges"]))
    assert figure("held-out accuracy", printed) > figure("features alone", printed) + 20


def test_char_gpt_learns_a_text_however_it_was_saved(run_script, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(TEXT.encode())
    script, printed = run_script("char_gpt.py", file, *TINY_GPT)
    assert figure("held-out loss", printed) < 0.8 * np.log(len(set(TEXT)))
    assert printed.count("---\n") == 2
    model, ids = script["model"], np.arange(9).reshape(3, 3)
    assert_agrees(exported(Path(), model, ids[:1, :2]), model, ids)
    resaved = [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        TEXT.replace("é", "e\u0301").encode(),
    ]
    for content in resaved:
        file.write_bytes(content)
        assert script["read_text"](file, None) == TEXT
    file.write_bytes(TEXT.encode("cp1252"))
    assert script["read_text"](file, "cp1252") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "--encoding cp1252"),
        (("中 " * 40).encode("utf-16-le"), "NUL bytes"),
        (b"", "has 0 characters"),
        (None, "No such file"),
    ],
    ids=["cp1252", "unmarked utf-16", "empty", "missing"],
)
def test_char_gpt_says_why_it_cannot_use_a_file(run_script, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_script("char_gpt.py", "text.txt", *TINY_GPT)

"""The examples of fine-tuning and of several processes, each at a tiny size."""

import subprocess
import sys

import pytest

from tests.examples.test_layer_examples import EXAMPLES, figure, run, stripes  # noqa: F401


def test_fine_tune(run):  # noqa: F811
    pytest.importorskip("sklearn")
    _, printed = run("fine_tune.py", "--epochs", 2)
    assert figure("test accuracy", printed) > 90


def test_distributed(stripes):  # noqa: F811
    options = ["--processes", "2", "--data", stripes, "--epochs", "20"]
    command = [sys.executable, EXAMPLES / "distributed.py", *options]
    done = subprocess.run(command, cwd=stripes, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("test accuracy"), figure("test accuracy", done.stdout)) == (1, 100)
    assert (stripes / "fashion.safetensors").exists()

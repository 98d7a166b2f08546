import numpy as np
import pytest
from safetensors.numpy import load_file

import fluxlet as fl
from tests.models.folders import save_gpt2, save_resnet
from tests.oracle import normal


def test_gpt2_prints_the_prompt_and_its_continuation(tmp_path, run):
    tokenizers = pytest.importorskip("tokenizers")
    save_gpt2(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    printed = run("gpt2.py", "w7 w3", "--model", tmp_path, "--tokens", 5, "--temperature", 0)
    assert printed.split() == [f"w{n}" for n in fl.models.gpt2(tmp_path).generate([7, 3], 5)]


def test_fine_tuning_trains_the_head_and_nothing_else(tmp_path, run, monkeypatch):
    save_resnet(tmp_path, 18)
    split = normal(4, 28, 28, 1), np.arange(4)
    monkeypatch.setattr(fl.data, "fashion_mnist", lambda root: (split, split))
    output = tmp_path / "tuned.safetensors"
    files = "--model", tmp_path, "--output", output, "--folder", tmp_path / "tuned"
    printed = run("fine_tune_resnet.py", "--size", 32, *files)
    assert len(fl.models.load(tmp_path / "tuned").labels) == 10
    assert "test accuracy" in printed
    tuned = load_file(output)
    assert tuned["fc.bias"].shape == (10,)
    assert tuned["fc.bias"].any()
    for name, array in fl.state(fl.models.resnet(tmp_path)).items():
        assert name.startswith("fc.") or np.array_equal(tuned[name], array)

import numpy as np
import pytest

import fluxlet as fl
from benchmarks import generation
from tests.models.folders import save_llama

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_the_contenders_do_the_same_work(tmp_path):
    theirs = save_llama(tmp_path, num_hidden_layers=1)
    ours = generation.in_fluxlet(str(tmp_path), 5, "float32")
    assert ours.notes == generation.in_transformers(str(tmp_path), 5, "float32").notes
    assert len(ours.notes["answer"]) == 5

    model, windows = fl.models.load(tmp_path), np.arange(16).reshape(2, 8)
    linear = [layer for layer in theirs.modules() if isinstance(layer, torch.nn.Linear)]
    assert generation.weights_read(model) == sum(layer.weight.numel() for layer in linear)
    expected = theirs(torch.tensor(windows), labels=torch.tensor(windows)).loss.exp().item()
    assert generation.perplexity(model, windows) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("way", ["numpy dot", "torch sum", "our product"])
def test_a_reader_sees_every_number(way):
    assert np.asarray(generation.reading(way, 3 * 4096).step()).sum() == 3 * 4096

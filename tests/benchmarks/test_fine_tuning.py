import pytest

from benchmarks import fine_tuning
from tests.models.folders import save_bert, save_llama

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_compilation")


def assert_same_work(ours, theirs):
    assert ours.parameters == theirs.parameters
    assert ours.notes["loss"] == pytest.approx(theirs.notes["loss"], rel=1e-4)
    assert all(float(case.step()) < case.notes["loss"] for case in (ours, theirs))


def test_the_lora_contenders_do_the_same_work(tmp_path):
    save_llama(tmp_path, num_hidden_layers=1)
    ours = fine_tuning.lora_in_fluxlet(str(tmp_path), batch=2, length=6)
    assert_same_work(ours, fine_tuning.lora_in_transformers(str(tmp_path), batch=2, length=6))


def test_the_classifier_contenders_do_the_same_work(tmp_path):
    save_bert(tmp_path, num_hidden_layers=1)
    arguments = {"name": str(tmp_path), "batch": 4, "length": 8, "dropout": 0.0}
    ours = fine_tuning.classifier_in_fluxlet(**arguments)
    assert_same_work(ours, fine_tuning.classifier_in_transformers(**arguments))

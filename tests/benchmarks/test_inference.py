import pytest

from benchmarks import inference, onnx_export
from benchmarks.harness import OURS
from tests.models.folders import save_bert, save_resnet

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("quick_compilation")


def check(ours, theirs, precision):
    inference.check_answers({OURS: ours.notes["answer"], "peer": theirs.notes["answer"]}, precision)


def test_the_resnet_contenders_do_the_same_work(tmp_path):
    save_resnet(tmp_path, 18)
    task = ("resnet", str(tmp_path), 2, 32, None)
    ours = inference.in_fluxlet(*task)
    for channels_last in (False, True):
        check(ours, inference.in_torch(*task, channels_last), None)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_bert_contenders_do_the_same_work(tmp_path, precision):
    save_bert(tmp_path, num_hidden_layers=1)
    task = ("bert", str(tmp_path), 1, 12, precision)
    check(inference.in_fluxlet(*task), inference.in_torch(*task), precision)


@pytest.mark.parametrize("model", ["resnet", "bert"])
def test_our_onnx_file_does_the_same_work_at_the_batch_size_that_is_timed(tmp_path, model):
    if model == "resnet":
        save_resnet(tmp_path, 18)
    else:
        save_bert(tmp_path, num_hidden_layers=1)
    file = onnx_export.exported(model, str(tmp_path), 12, tmp_path)
    ours = inference.in_onnxruntime(model, str(file), 2, 12, channels_last=True)
    check(ours, inference.in_torch(model, str(tmp_path), 2, 12, None), None)


def test_answers_that_differ_are_refused():
    for wrong in (1.01, float("nan")):
        with pytest.raises(RuntimeError, match="the answer of peer differs"):
            inference.check_answers({OURS: [1.0, 1.0], "peer": [1.0, wrong]}, None)

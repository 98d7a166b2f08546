import pytest

from benchmarks import inference
from tests.models.folders import save_gpt2, save_resnet

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _denormals_restored():
    yield
    torch.set_flush_denormal(False)


def assert_same_work(ours, theirs):
    assert ours.parameters == theirs.parameters
    assert ours.notes["answer"] == theirs.notes["answer"]


def test_the_resnet_contenders_do_the_same_work(tmp_path):
    save_resnet(tmp_path, 18)
    ours = inference.resnet_in_fluxlet(str(tmp_path), batch=2, size=32)
    for channels_last in (False, True):
        assert_same_work(ours, inference.resnet_in_torch(str(tmp_path), 2, 32, channels_last))


def test_the_gpt2_contenders_do_the_same_work(tmp_path):
    save_gpt2(tmp_path)
    ours = inference.gpt2_in_fluxlet(str(tmp_path), tokens=5)
    assert_same_work(ours, inference.gpt2_in_transformers(str(tmp_path), tokens=5))
    assert len(ours.notes["answer"][0]) == inference.PROMPT_TOKENS + 5

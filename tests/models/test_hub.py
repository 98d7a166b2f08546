import sys

import pytest

import fluxlet as fl
from fluxlet.models import hub
from tests.models.folders import from_hub


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text('{\r\n "note": "é"\r\n}\r\n', encoding=encoding)
    assert hub.Files.read(tmp_path).settings("config.json") == {"note": "é"}


@pytest.mark.parametrize("text", ["", "{'n_layer': 2}", "[1]"])
def test_a_broken_configuration_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=r"config\.json"):
        fl.models.gpt2(tmp_path)


def test_what_is_wrong_with_a_folder_is_named(tmp_path):
    for name in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with pytest.raises(FileNotFoundError, match="a folder or a Hugging Face id"):
            fl.models.resnet(name)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18"}')
    with pytest.raises(ValueError, match=r"type 'gpt2'.*'resnet18'"):
        fl.models.gpt2(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        fl.models.resnet(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        fl.models.resnet(tmp_path)


def test_an_id_without_the_hub_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="`models` extra"):
        fl.models.gpt2("distilbert/distilgpt2")


@pytest.mark.hub
def test_a_wrong_id_fails():
    from_hub("distilbert/distilgpt2")
    with pytest.raises(OSError, match="distilgpt2-absent"):
        from_hub("distilbert/distilgpt2-absent")


@pytest.mark.hub
def test_a_real_tokeniser_gives_berts_ids():
    """The one such test that needs no transformers, which the lowest huggingface_hub excludes."""
    model = fl.models.load(from_hub("sentence-transformers/all-MiniLM-L6-v2"))
    ids = model.preprocess(["Hello world", "hello"])["ids"]
    assert ids.tolist() == [[101, 7592, 2088, 102], [101, 7592, 102, 0]]

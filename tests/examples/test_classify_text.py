import pytest

import fluxlet as fl
from tests.models.folders import save_bert

pytestmark = pytest.mark.usefixtures("quick_compilation")

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sea", "hill", "the", ","]


def test_it_trains_on_a_spreadsheets_file_and_saves_the_names(tmp_path, run):
    save_bert(tmp_path, num_hidden_layers=1)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    rows = ['wet;"the sea;\nthe sea"', ";", "", "dry ;hill"] * 5
    (path := tmp_path / "texts.csv").write_text("\r\n".join(["label;text", *rows]), "utf-8-sig")
    options = "--model", tmp_path, "--output", tmp_path / "tuned", "--delimiter", ";"
    assert "10 texts of ['dry', 'wet']" in run("classify_text.py", path, *options, "--epochs", 2)
    tuned, base = fl.models.load(tmp_path / "tuned"), fl.models.load(tmp_path)
    assert tuned.labels == ("dry", "wet")
    assert (tuned.layers[0].up.weight.value != base.layers[0].up.weight.value).any()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("text;label\nsea;wet", "line 2 needs"),
        ("text,label\nsea,wet\nsea, hill,dry", "line 3 needs"),
        ("text,label\nsea,wet\nhill,", "line 3 needs"),
        ("text,label\nsea,wet", "two labels"),
    ],
)
def test_it_refuses_a_file_that_it_would_misread(tmp_path, run, capsys, text, cause):
    (path := tmp_path / "texts.csv").write_text(text)
    with pytest.raises(SystemExit):
        run("classify_text.py", path, "--model", tmp_path)
    assert cause in capsys.readouterr().err

import json
import re

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.models.folders import save_llama

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
pytestmark = pytest.mark.usefixtures("quick_compilation")

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
OPENING = "{% if add_generation_prompt %}assistant{% endif %}"


def save_chat_model(folder):
    save_llama(folder, num_hidden_layers=1, tie_word_embeddings=True)
    words = ["[UNK]", "[CLS]", "[SEP]", "user", "assistant", *"abcdefgh"]
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE + OPENING}))


def line(question, role="assistant"):
    messages = [{"role": "user", "content": question}, {"role": role, "content": "g h"}]
    return json.dumps({"messages": messages})


def test_the_held_out_loss_falls_and_transformers_opens_the_result(tmp_path, run):
    save_chat_model(tmp_path)
    lines = [line(f"{a} {b}" + " a" * (a < b)) for a in "abcdefgh" for b in "abcde"]
    (tmp_path / "chats").write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
    output = tmp_path / "tuned"
    printed = run("lora_chat.py", tmp_path / "chats", "--model", tmp_path, "--output", output)
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", printed))
    assert after < before
    model = fl.load(f"{output}.adapter.safetensors", nn.lora(fl.models.load(tmp_path)))
    ids = np.array([[3, 5, 6, 4, 11]])
    expected = transformers.AutoModelForCausalLM.from_pretrained(output)(torch.tensor(ids)).logits
    np.testing.assert_allclose(fl.jit(model)(ids), expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    "bad", ["{", '{"text": "a"}', line("a", role="user"), line("a").replace("user", "User")]
)
def test_a_line_that_is_no_chat_is_named(tmp_path, run, capsys, bad):
    save_chat_model(tmp_path)
    (tmp_path / "chats").write_text(f"{line('a')}\n\n{bad}\n")
    with pytest.raises(SystemExit):
        run("lora_chat.py", tmp_path / "chats", "--model", tmp_path)
    assert "line 3 is not" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "\n \n", line("a")])
def test_a_file_with_too_few_chats_is_refused(tmp_path, run, capsys, text):
    save_chat_model(tmp_path)
    (tmp_path / "chats").write_text(text)
    with pytest.raises(SystemExit):
        run("lora_chat.py", tmp_path / "chats", "--model", tmp_path)
    assert "two chats or more" in capsys.readouterr().err

import fluxlet as fl
from tests.models.folders import save_gpt2, save_tokenizer


def test_gpt2_prints_the_prompt_and_its_continuation(tmp_path, run):
    save_gpt2(tmp_path)
    save_tokenizer(tmp_path)
    printed = run("gpt2.py", "w7 w3", "--model", tmp_path, "--tokens", 5, "--temperature", 0)
    assert printed.split() == [f"w{n}" for n in fl.models.gpt2(tmp_path).generate([7, 3], 5)]

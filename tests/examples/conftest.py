import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Runs an example in a temporary folder, and returns its globals and what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__"), capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def run(run_script):
    """Gives only what it printed."""
    return lambda *arguments: run_script(*arguments)[1]

"""Runs the code in the README, the manual and the docstrings."""

import ast
import doctest
import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet.models import hub
from tests.docs import stand_ins

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """`(code, runs)` for each Python block, padded so that errors give the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        ("\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3]), runs)
        for block in FENCE.finditer(text)
        if (runs := block[2].strip() == "python") or ".python" in block[2]
    ]


def docstring_examples(source):
    """`(line, text)` for each docstring that has an example, without its Markdown fences."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        text = node.value.value if is_docstring(node) else ""
        if ">>> " in text:
            yield node.lineno, re.sub(r"(?m)^ *```.*$", "", text)


def is_docstring(node):
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant and isinstance(node.value.value, str)


def each(paths):
    return [pytest.param(path, id=path.relative_to(ROOT).as_posix()) for path in paths]


PAGES = [p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if python_blocks(p)]
SOURCES = [p for p in sorted(ROOT.glob("src/**/*.py")) if ">>> " in p.read_text(encoding="utf-8")]


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The globals of a new script, which runs in an empty folder with no stored preferences."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)  # For pickle and dataclasses.
    return vars(script)


@pytest.fixture
def tiny_hub(tmp_path, monkeypatch):
    """A Hugging Face id gives its stand-in, and one that has none is a KeyError."""

    def located(name, revision=None, *, weights=False):
        folder = Path(name) if Path(name).is_dir() else tmp_path / "hub" / name
        if not folder.is_dir():
            stand_ins.write(folder, name)
        return folder

    monkeypatch.setattr(hub, "located", located)


@pytest.mark.usefixtures("tiny_hub")
@pytest.mark.parametrize("page", each(PAGES))
def test_page(page, namespace):
    for text, runs in python_blocks(page):
        code = compile(text, str(page), "exec")
        if runs:
            exec(code, namespace)


@pytest.mark.parametrize("source", each(SOURCES))
def test_docstrings(source, namespace):
    predefined = {name: getattr(fl, name) for name in ("nn", "ops", "optim", "losses", "data")}
    predefined |= {"fl": fl, "np": np, "jax": jax, "jnp": jnp}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for line, text in docstring_examples(source):
        fl.seed(0)
        example = doctest.DocTestParser().get_doctest(text, {}, source.stem, str(source), line - 1)
        example.globs = namespace
        namespace.update(predefined)
        runner.run(example, clear_globs=False)
        namespace.clear()
        namespace["__name__"] = "example"
    assert runner.tries > 0
    assert runner.failures == 0

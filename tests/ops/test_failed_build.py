"""An installation whose C++ compiler is missing or fails."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fluxlet as fl
from fluxlet.ops.kernels import cpu

NATIVE = Path(__file__).parents[2] / "native"

# It passes CMake's trial compilations, and fails on our sources.
PICKY_COMPILER = f"""#!/bin/sh
case "$*" in *"{NATIVE}"*.cc*) echo "kernel.cc:1:1: error: no such extension" >&2; exit 1;; esac
exec c++ "$@"
"""


def install(folder, compiler, *options):
    """Runs the steps until one fails, and returns whether all passed and what they printed."""
    steps = [
        [
            "-S",
            NATIVE,
            "-B",
            "build",
            "-DSKBUILD=2",
            f"-DPython_EXECUTABLE={sys.executable}",
            *options,
        ],
        ["--build", "build"],
        ["--install", "build", "--prefix", folder / "site"],
    ]
    variables, log = os.environ | {"CXX": str(compiler)}, ""
    for step in steps:
        command = [sys.executable, "-m", "cmake", *step]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        log += done.stdout + done.stderr
        if done.returncode:
            return False, log
    return True, log


@pytest.fixture
def picky(tmp_path):
    compiler = tmp_path / "picky"
    compiler.write_text(PICKY_COMPILER)
    compiler.chmod(0o755)
    return compiler


@pytest.mark.parametrize("exists", [True, False], ids=["failing", "missing"])
def test_the_installation_succeeds_and_says_why_it_is_slow(
    tmp_path, picky, unloaded, caplog, exists
):
    passed, log = install(tmp_path, picky if exists else tmp_path / "absent-compiler")
    assert passed, log
    assert "Fluxlet will run on plain XLA" in log
    unloaded.setattr(cpu, "__path__", [str(tmp_path / "site/fluxlet/ops/kernels/cpu")])
    cause = "error: no such extension" if exists else "absent-compiler"
    assert fl.info().isa is None
    assert cause in fl.info().kernels
    assert caplog.text.count(cause) == 1


def test_a_build_for_development_fails(tmp_path, picky):
    passed, log = install(tmp_path, picky, "-DFLUXLET_WERROR=ON")
    assert not passed
    assert "error: no such extension" in log

import os
import platform
import tomllib

import jax
import numpy as np
import pytest

import fluxlet as fl


def rows(info):
    return dict(line.split(maxsplit=1) for line in repr(info).splitlines())


def test_it_gives_the_versions_and_devices():
    info = fl.info()
    expected = {"fluxlet": fl.__version__, "jax": jax.__version__, "numpy": np.__version__}
    assert info.versions.items() >= (expected | {"python": platform.python_version()}).items()
    assert len(info.devices) == jax.device_count()
    assert list(rows(info)) == ["versions", "devices", "threads", "kernels", "bf16", "memory"]
    assert f"jax {jax.__version__}" in rows(info)["versions"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it needs CPU affinity")
def test_it_counts_only_the_cores_that_the_process_may_use():
    cores = os.sched_getaffinity(0)
    assert fl.info().threads == len(cores)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert fl.info().threads == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_it_names_the_instruction_set_in_use(instruction_set):
    assert fl.info().isa == instruction_set
    assert rows(fl.info())["kernels"] == f"native, {instruction_set}"


def test_it_names_the_bfloat16_instructions_in_use(monkeypatch):
    monkeypatch.setenv("FLUXLET_BF16", "software_vectors")
    assert fl.info().bf16 == rows(fl.info())["bf16"] == "software_vectors"


def test_it_says_why_plain_xla_is_in_use(unloaded):
    unloaded.setenv("FLUXLET_NATIVE", "0")
    assert fl.info().isa is None
    assert rows(fl.info())["kernels"] == "plain XLA (FLUXLET_NATIVE=0)"


def test_the_version_is_the_one_that_is_packaged(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert fl.__version__ == project["version"]

import jax
import pytest

import fluxlet as fl
from fluxlet.ops.native import library

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _seeded():
    fl.seed(0)


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Programs compiled in the test use each instruction set that this processor runs."""
    if request.param not in library.supported_instruction_sets():
        pytest.skip("this processor lacks it")
    monkeypatch.setenv("FLUXLET_ISA", request.param)
    library.status.cache_clear()
    yield request.param
    library.status.cache_clear()

import jax
import pytest

import fluxlet as fl
from fluxlet.ops.kernels.cpu import library

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _seeded():
    fl.seed(0)


@pytest.fixture(scope="module")
def quick_compilation():
    """Skips LLVM's optimiser on the CPU, for tests that compile much and compute little."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def unloaded(monkeypatch):
    """As in a new process, which has none of the variables set."""
    for name in ("FLUXLET_NATIVE", "FLUXLET_ISA", "FLUXLET_BF16"):
        monkeypatch.delenv(name, raising=False)
    caches = (library.status, library._open, library._chosen_bf16)
    for cache in caches:
        cache.cache_clear()
    yield monkeypatch
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    """Programs compiled in the test use each instruction set that this processor runs."""
    if request.param not in library.supported_instruction_sets():
        pytest.skip("this processor lacks it")
    monkeypatch.setenv("FLUXLET_ISA", request.param)
    library.status.cache_clear()
    yield request.param
    library.status.cache_clear()

import jax
import pytest

import fluxlet as fl

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _seeded():
    if hasattr(fl, "seed"):
        fl.seed(0)

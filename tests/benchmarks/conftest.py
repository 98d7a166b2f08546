import sys

import pytest


@pytest.fixture(autouse=True)
def _denormals_restored():
    """PyTorch's contenders flush them, which would last into other tests."""
    yield
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)

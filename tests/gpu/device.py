"""The device under test: the GPU under `make test-gpu`, and otherwise a second CPU device."""

import contextlib
import os

import jax
import pytest

from fluxlet.ops.kernels.dispatch import lowering
from fluxlet.placement.target import tracing_for

PLATFORM = os.environ.get("FLUXLET_TEST_DEVICE", "cpu")
ARRANGED = "XLA, arranged for a GPU"


def device_under_test():
    """Asking for a GPU where there is none is an error."""
    return jax.devices(PLATFORM)[1 if PLATFORM == "cpu" else 0]


def has_cudnn_attention(device):
    """Whether it is an NVIDIA card of compute capability 8.0 or later. AMD's have "gfx" names."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdigit() and int(major) >= 8


@contextlib.contextmanager
def gpu_routes():
    """Programs are made as for a GPU. On a CPU they take the routes that need no cuDNN."""
    choose = lowering._choose
    with pytest.MonkeyPatch.context() as patch, tracing_for("gpu"):
        if device_under_test().platform == "cpu":
            patch.setattr(lowering, "_choose", lambda *given: choose(*given[:-1], "rocm"))
        yield

"""Loading the kernels, doing without them, and sharing their threads."""

import logging
import platform
import threading
from concurrent.futures import Future

import jax
import numpy as np
import pytest

from fluxlet import ops
from fluxlet.ops.kernels.cpu import library
from tests.oracle import assert_close, kernels_in, normal

X, W = normal(2, 5, 3), normal(1, 3, 4)


def kernels_of_a_right_convolution():
    program = jax.jit(lambda x, w: ops.conv(x, w)).lower(X, W).compile()
    assert_close(program(X, W), X @ W[0])
    return kernels_in(program)


def notices(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.mark.skipif(
    platform.system() not in ("Linux", "Darwin")
    or platform.machine() not in ("x86_64", "aarch64", "arm64"),
    reason="no kernels are promised for this machine",
)
def test_a_supported_machine_runs_the_native_kernels():
    assert library.status().isa, library.status().reason
    assert kernels_of_a_right_convolution() == {"direct_conv_y"}


def test_the_fastest_instruction_set_is_the_default(unloaded, caplog):
    assert library.status() == (library.supported_instruction_sets()[0], "")
    assert not notices(caplog)


@pytest.mark.parametrize("content", [None, b"not a library"], ids=["missing", "broken"])
def test_without_a_library_plain_xla_runs_and_says_so_once(unloaded, tmp_path, caplog, content):
    if content:
        (tmp_path / "libfluxlet_baseline.so").write_bytes(content)
    unloaded.setattr(ops.kernels.cpu, "__path__", [str(tmp_path)])
    assert kernels_of_a_right_convolution() == kernels_of_a_right_convolution() == set()
    (notice,) = notices(caplog)
    assert all(part in notice for part in ("plain XLA", "libfluxlet_baseline.so", "C++ compiler"))


def test_a_library_of_another_version_is_refused(unloaded):
    unloaded.setattr(library, "_CALLING_CONVENTION", 0)
    with pytest.raises(ImportError, match=r"another version of Fluxlet.*Reinstall"):
        kernels_of_a_right_convolution()


def test_plain_xla_may_be_chosen_and_is_then_silent(unloaded, caplog):
    unloaded.setenv("FLUXLET_NATIVE", "0")
    assert kernels_of_a_right_convolution() == set()
    assert not notices(caplog)


def test_an_instruction_set_that_cannot_run_is_refused_by_name(unloaded):
    supported = library.supported_instruction_sets()
    foreign = next(isa for isa in library.INSTRUCTION_SETS if isa not in supported)
    for isa in ("avx3", foreign):
        unloaded.setenv("FLUXLET_ISA", isa)
        with pytest.raises(ValueError, match=f"FLUXLET_ISA is '{isa}'.*{', '.join(supported)}"):
            kernels_of_a_right_convolution()


def in_a_thread(f):
    """Unlike an executor's, a daemon thread that hangs lets the test fail and the process end."""
    future = Future()

    def run():
        try:
            future.set_result(f())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def test_parallel_branches_on_concurrent_threads_finish_with_the_same_bits():
    # Each convolution is large enough to ask the pool for help, and none waits for another.
    x, filters = normal(4, 16, 16, 32), [normal(3, 3, 32, 32, seed=seed) for seed in range(6)]
    branches = jax.jit(lambda x, filters: [ops.conv(x, w, padding=1) for w in filters])
    expected = np.stack(branches(x, filters))

    def repeat():
        return all(np.array_equal(np.stack(branches(x, filters)), expected) for _ in range(10))

    for future in [in_a_thread(repeat) for _ in range(8)]:
        assert future.result(timeout=120)

import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import numpy as np
import fluxlet as fl
import jax

fl.info()
fill = jax.jit(lambda x: jax.numpy.full(2**24, x))
address = fill(1.0).unsafe_buffer_pointer()
others = [np.ones(2**20, np.float32) for _ in range(64)]
again = fill(2.0)
assert (np.asarray(again) == 2).all() and all((other == 1).all() for other in others)
taken = any(address <= other.ctypes.data < address + again.nbytes for other in others)
print(again.unsafe_buffer_pointer() == address and not taken)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is changed")
@pytest.mark.parametrize(("setting", "reused"), [("1", "True"), ("0", "False")])
def test_a_large_block_waits_for_the_next_run(setting, reused):
    environment = {**os.environ, "FLUXLET_KEEP_MEMORY": setting, "FLUXLET_NATIVE": "1"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert output.strip() == reused

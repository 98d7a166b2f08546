"""Process-wide settings, applied once when Fluxlet is imported."""

import ctypes
import os
import platform
import sys

import jax

from fluxlet._jax_internals import backend_has_started

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8

keeps_memory = False
memory_status = "left to the allocator"


def configure_process() -> None:
    """Allow float64 on request, cache every compiled program, and keep freed memory."""
    global keeps_memory, memory_status
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # With our kernels most programs compile in less than JAX's threshold of one second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    keeps_memory = os.environ.get("FLUXLET_KEEP_MEMORY") != "0" and keep_freed_memory()
    if not keeps_memory:
        return
    # Each step that waits in a queue would hold temporaries of its own, which the heap then keeps.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if backend_has_started():
        memory_status = "partly kept between steps (import fluxlet before the first JAX operation)"
    else:
        memory_status = "kept between steps"


def keep_freed_memory() -> bool:
    """Stop glibc from returning freed memory to the system; False under another C library.

    XLA allocates its temporaries afresh for each step, and faulting those pages in again can take
    as long as the step. Only the main arena can hold large blocks, so threads must share it.
    """
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_ARENA_MAX: 1}
    return all(mallopt(name, value) for name, value in settings.items())

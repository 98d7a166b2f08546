"""What Fluxlet changes in the whole process: JAX's settings, and who keeps XLA's CPU buffers."""

import ctypes
import functools
import os

import jax

from fluxlet._jax_internals import after_each_compilation, backend_has_started
from fluxlet.ops.kernels.cpu import library

_LIBRARY = "libfluxlet_allocator.so"

_obstacle: str | None = None
"""Why XLA's buffers are not kept, as far as that is known yet."""
_steps_may_queue = False


def configure_process() -> None:
    """Allow float64 on request, cache every compiled program, and wait for the first one."""
    global _obstacle, _steps_may_queue
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # With our kernels most programs compile in less than JAX's threshold of one second.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if os.environ.get("FLUXLET_KEEP_MEMORY") == "0":
        _obstacle = "FLUXLET_KEEP_MEMORY=0"
    elif not library.find_built_file(_LIBRARY):
        _obstacle = f"{_LIBRARY} was not built"
    else:
        # A step that waits in a queue holds temporaries of its own. JAX reads this setting when it
        # starts, so it cannot wait for the first program. It concerns only the CPU.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        _steps_may_queue = backend_has_started()
        after_each_compilation(_keep_buffers)


def memory_status() -> str:
    """What becomes of the buffers that XLA frees on the CPU. Asking changes no allocator."""
    if reason := _obstacle or _accelerator():
        return f"left to the allocator ({reason})"
    if _steps_may_queue:
        return "partly kept between steps (import fluxlet before the first JAX operation)"
    return "kept between steps"


@functools.cache
def _keep_buffers() -> None:
    """Send jaxlib's buffers through the pool in native/allocator. Racing threads start it once."""
    global _obstacle
    if _accelerator():
        return
    try:
        start = ctypes.CDLL(str(library.find_built_file(_LIBRARY))).fluxlet_keep_buffers
        start.restype = ctypes.c_bool
        _obstacle = None if start() else "an unknown build of jaxlib"
    except OSError as error:
        _obstacle = str(error)


def _accelerator() -> str | None:
    backend = jax.default_backend()
    return None if backend == "cpu" else f"JAX runs on the {backend.upper()}"

"""Adding tokens to a key-value cache in place. XLA's CPU code copies one in half precision."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fluxlet.core.arrays import is_half
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import CpuLibrary
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split

Array = jax.Array


def write_to_cache(store: Array, new: Array, start: Array | int) -> Array:
    """`store`, `(N, capacity, heads, d)`, with `new` at the slot `start`, or the last that fits."""
    write = _write if is_half(store) and store.dtype.itemsize == 2 else _portable
    return write(store, new, jnp.asarray(start, jnp.int32))[0]


def _portable(store: Array, new: Array, start: Array) -> tuple[Array]:
    return (
        jax.lax.dynamic_update_slice_in_dim(store, new, start, 1, allow_negative_indices=False),
    )


def _native(store: Array, new: Array, start: Array) -> Sequence[Array]:
    return library.call("write_to_cache", (store, new, start), [store], in_place={0: 0})


_write = Kernel(
    "write_to_cache",
    _portable,
    [CpuLibrary(_native, (jnp.bfloat16, jnp.float16))],
    Split((0, 1), (0,), separable=True),
)

"""The compiled library as a kernel's back end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fluxlet._jax_internals import ArrayType
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.dispatch.backend import Backend, Implementation, Signature

EVERY_FLOAT = (jnp.float32, jnp.bfloat16, jnp.float16)
"""The element types that a C++ kernel can be built for."""


@dataclasses.dataclass(frozen=True)
class CpuLibrary(Backend):
    """`function` calls `library.call`, and sees only arrays that are not empty.

    `element_types` are those that its C++ kernels were built for. An array of any other floating
    type is widened to float32 first, and each result is rounded to the type that the kernel gives.
    """

    name = "the CPU library"
    platform = "cpu"

    function: Implementation
    element_types: tuple[DTypeLike, ...] = (jnp.float32,)

    def reason_to_decline(self, signature: Signature) -> str | None:
        for array in signature.arrays:
            if array.size == 0:
                return "an array is empty"
            if _is_inexact(array) and array.dtype.itemsize > 4:
                return f"it does not compute in {array.dtype}"
            if array.ndim > library.MOST_AXES:
                return f"an array has more than {library.MOST_AXES} axes"
        status = library.status()
        return None if status.isa else f"it is not loaded ({status.reason})"

    def implementation(self, signature: Signature) -> Implementation:
        def compute(*arguments: jax.Array | None, **options: Any) -> tuple[jax.Array, ...]:
            results = self.function(*map(self._in_a_type_it_takes, arguments), **options)
            pairs = zip(results, signature.results, strict=True)
            return tuple(result.astype(expected.dtype) for result, expected in pairs)

        return compute

    def _in_a_type_it_takes(self, array: jax.Array | None) -> jax.Array | None:
        if array is None or not _is_inexact(array) or array.dtype in self.element_types:
            return array
        return array.astype(jnp.float32)


def in_float32(array: jax.Array | None) -> jax.Array | None:
    """For the small arrays, such as a bias, that a kernel takes in float32 beside any data."""
    return None if array is None else array.astype(jnp.float32)


def _is_inexact(array: jax.Array | ArrayType) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)

"""Copies of a tree in another floating-point precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fluxlet._jax_internals import lower_argmax_within
from fluxlet.core import Handle, as_array
from fluxlet.core.arrays import from_host, is_wide, x64_if
from fluxlet.placement.conversion import converted
from fluxlet.tree import Tree, TreeT


def f16(tree: TreeT) -> TreeT:
    """A copy of `tree` with its floating arrays in float16.

    Integers and booleans stay as they are, complex numbers stay complex, and running statistics
    stay at least float32. Ties, freeze flags and pinned modes carry over.

    ```pycon
    >>> half = fl.f16(nn.BatchNorm(4))
    >>> half.weight.dtype.name, half.mean.dtype.name
    ('float16', 'float32')

    ```
    """
    return _cast(tree, jnp.float16)


def bf16(tree: TreeT) -> TreeT:
    """A copy of `tree` with its floating arrays in bfloat16; otherwise like `fl.f16`."""
    return _cast(tree, jnp.bfloat16)


def f32(tree: TreeT) -> TreeT:
    """A copy of `tree` with its floating arrays in float32; otherwise like `fl.f16`."""
    return _cast(tree, jnp.float32)


def f64(tree: TreeT) -> TreeT:
    """A copy of `tree` with its floating arrays in float64. It needs no JAX setting."""
    _mend_argmax()
    return _cast(tree, jnp.float64)


def in_precision(array: jax.Array | np.ndarray, precision: DTypeLike) -> jax.Array | np.ndarray:
    """A floating `array` as a JAX array of that precision; any other as it is."""
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        precision = np.complex128 if precision == np.float64 else np.complex64
    elif not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return (from_host if isinstance(array, np.ndarray) else as_array)(array, precision)


def _cast(tree: Tree, precision: DTypeLike) -> Tree:
    dtype = np.dtype(precision)
    full = dtype if dtype.itemsize >= 4 else np.dtype(np.float32)

    def cast(array: jax.Array | np.ndarray, handle: Handle | None) -> jax.Array | np.ndarray:
        return in_precision(array, full if getattr(handle, "full_precision", False) else dtype)

    return converted(tree, cast)


@functools.cache
def _mend_argmax() -> None:
    """Let JAX compile argmax and argmin of float64, which it refuses while x64 is off."""
    lower_argmax_within(lambda operand: x64_if(is_wide(operand)))

"""Names for the kinds of value that the core passes around. `Tree` is in `fluxlet.tree`."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

Function: TypeAlias = Callable[..., Any]
"""A user's function or model, whose signature is not known here."""

MaybeNone: TypeAlias = Any
"""In `X | MaybeNone`, mypy checks each use as an X, and leaves the test for None to the code."""

Shape: TypeAlias = tuple[int, ...]

ArraySignature: TypeAlias = tuple[Shape, np.dtype, bool, Sharding | None]
"""What a compiled program assumes about an array: shape, dtype, weak type and placement."""


class Shaped(Protocol):
    """An array, a handle or an abstract array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class HoldsArray(Protocol):
    """A handle, or anything else that JAX and NumPy can turn into an array."""

    def __jax_array__(self) -> jax.Array: ...

    def __array__(self) -> np.ndarray: ...


Operand: TypeAlias = jax.typing.ArrayLike
"""What JAX can trace: one of its own arrays, or an array or number on the host."""

ArrayLike: TypeAlias = Operand | HoldsArray | Sequence[Any]
"""What `as_array` takes: an operand, a handle, or nested lists of them."""

Contents: TypeAlias = jax.Array | MaybeNone
"""What a cell holds. Only an empty `.grad` slot holds None."""

Outline: TypeAlias = Shaped | MaybeNone
"""Something with the shape and dtype of a cell's contents, but perhaps without the numbers."""

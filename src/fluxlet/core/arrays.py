"""Turning what users pass into JAX arrays, and saying where an array lives."""

import functools
import reprlib
from contextlib import AbstractContextManager
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding, make_single_device_sharding
from jax.typing import DTypeLike

from fluxlet._jax_internals import ArrayType, Tracer, x64_is_on
from fluxlet.core.types import ArrayLike, ArraySignature, MaybeNone, Operand, Shaped

_KEEP_64_BITS = "To keep 64-bit integers, pass jnp.asarray(x, dtype='int64')."
_WIDE = frozenset(map(np.dtype, (np.float64, np.complex128)))


def as_array(x: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
    """A handle's value, or a NumPy array, list or number, as a JAX array.

    As in JAX, 64-bit NumPy data becomes 32-bit unless `dtype` asks for it.
    """
    if not isinstance(x, jax.Array):
        if callable(getattr(type(x), "__jax_array__", None)):
            x = x.__jax_array__()  # type: ignore[union-attr]
        elif _is_host_data(x):
            return from_host(x, dtype)
        elif isinstance(x, str | bytes) or x is None or callable(x):
            raise TypeError(f"Expected an array of numbers; got {reprlib.repr(x)}.")
        else:
            return jnp.asarray(x, dtype)
    if dtype is None or (x.dtype == dtype and not jax.typeof(x).weak_type):
        return x
    return jax.lax.convert_element_type(x, dtype)


def from_host(
    data: object,
    dtype: DTypeLike | None = None,
    sharding: Sharding | None = None,
    *,
    copy: bool | None = True,
) -> jax.Array:
    """Host data as a JAX array. It is copied by default, since JAX may alias NumPy's memory."""
    host = np.asarray(data)
    if not is_numeric(host):
        raise TypeError(f"Expected an array of numbers; got {_kind_of(data, host)}.")
    default = jax.dtypes.canonicalize_dtype(host.dtype.newbyteorder("="))
    dtype = np.dtype(default if dtype is None else dtype)
    check_fits(host, dtype)
    host = np.array(host, dtype, copy=copy, order="C")
    with x64_if(dtype != jax.dtypes.canonicalize_dtype(dtype)):
        if sharding is None or sharding.is_fully_addressable:
            return jax.device_put(host, sharding)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def check_fits(host: np.ndarray, dtype: np.dtype, repair: str = _KEEP_64_BITS) -> None:
    """Refuse whole numbers that would wrap around in `dtype`, suggesting `repair`."""
    if host.dtype.kind in "iu" and dtype.kind in "iu" and host.dtype != dtype and host.size:
        limits, low, high = _limits(dtype), host.min(), host.max()
        if low < limits[0] or high > limits[1]:
            raise ValueError(
                f"The {host.dtype} value {low if low < limits[0] else high} does not fit in "
                f"{dtype}. {repair}"
            )


def is_array(x: object) -> bool:
    """Whether `x` is a JAX array, or a NumPy array that could become one."""
    return isinstance(x, jax.Array) or (isinstance(x, np.ndarray) and is_numeric(x))


def is_numeric(x: object) -> TypeGuard[jax.Array | np.ndarray]:
    """Whether `x` is an array of numbers or booleans, rather than of keys, text or objects."""
    return isinstance(x, jax.Array | np.ndarray) and _is_numeric_type(x.dtype)


def is_inexact(x: Shaped) -> bool:
    """Whether an array or handle holds real or complex floating-point numbers."""
    return _is_inexact_type(x.dtype)


def is_floating_array(x: object) -> bool:
    return is_numeric(x) and is_inexact(x)


def is_key(x: Shaped) -> bool:
    """Whether an array or handle holds JAX's random keys."""
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_half(x: object) -> bool:
    """Whether `x`, an array or the type of one, holds floats of fewer than 32 bits."""
    dtype = getattr(x, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def is_wide(x: object) -> bool:
    """Whether `x` is of a floating type that JAX handles fully only while x64 is on."""
    return getattr(x, "dtype", None) in _WIDE


def x64_if(needed: bool) -> AbstractContextManager[None]:
    """A block in which JAX's x64 setting is on if `needed`, and otherwise as it was."""
    return jax.enable_x64(needed or x64_is_on())


def unrounded(x: Operand) -> Operand:
    """A Python float or a NumPy float64 as a JAX array with all its digits; else `x` itself."""
    if isinstance(x, jax.Array) or not (isinstance(x, float | complex) or is_wide(x)):
        return x
    with x64_if(True):
        return jnp.array(x)


def placement(x: object) -> Sharding | None:
    """The sharding of `x`, or None if it is traced, on the host or on the default device."""
    if not isinstance(x, jax.Array) or isinstance(x, Tracer):
        return None
    return None if x.sharding == _default_sharding() else x.sharding


def type_of(x: object) -> ArrayType | MaybeNone:
    """The abstract type of an array, a number or None."""
    return x if x is None or isinstance(x, ArrayType) else jax.typeof(x)


def array_signature(array: object) -> ArraySignature | None:
    """The signature of an array, an abstract array or a number. None has none."""
    if array is None:
        return None
    kind = type_of(array)
    return kind.shape, kind.dtype, kind.weak_type, placement(array)


def private_copy(array: jax.Array) -> jax.Array:
    """A copy of `array` in memory of its own, made without compiling where that is possible."""
    if array.is_fully_addressable and len(array.sharding.device_set) == 1:
        return jax.device_put(array, array.sharding if array.committed else None, may_alias=False)
    return jax.jit(jnp.copy, out_shardings=array.sharding)(array)


def type_text(x: Shaped) -> str:
    """An array's dtype and shape, as in `float32[8, 3]`."""
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def _is_host_data(x: object) -> bool:
    if isinstance(x, list | tuple):
        return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    return isinstance(x, np.ndarray)


def _kind_of(data: object, host: np.ndarray) -> str:
    return f"an array of {host.dtype}" if data is host else f"a {type(data).__name__}"


@functools.cache
def _is_numeric_type(dtype: np.dtype) -> bool:
    return dtype == np.bool_ or (jnp.issubdtype(dtype, jnp.number) and dtype.kind != "m")


@functools.cache
def _is_inexact_type(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@functools.cache
def _limits(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@functools.cache
def _default_sharding() -> Sharding:
    return make_single_device_sharding(jax.local_devices()[0])

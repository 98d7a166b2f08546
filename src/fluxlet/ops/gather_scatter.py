"""Taking rows by index, and reducing rows by index, as a graph network passes its messages."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import as_array
from fluxlet.core.tracing.staging import running_pass
from fluxlet.core.types import ArrayLike
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.indexing import checked_indices, narrowed, take_rows
from fluxlet.ops.kernels.rows import (
    plain_gather,
    plain_scatter,
    rows_or_nan,
    scatter_rows,
    sums_of_rows,
)

Array = jax.Array

_REDUCTIONS = ("sum", "mean", "max", "min", "prod")


def gather(x: ArrayLike, indices: ArrayLike) -> Array:
    """The rows `x[indices]`: `(rows, *rest)` to `(*indices.shape, *rest)`.

    An index out of range, a negative one included, raises. Under compilation it gives a row of
    NaN, or for integers of the value furthest from 0 that their type has.

    >>> ops.gather(np.array([[1.0, 2.0], [3.0, 4.0]]), [1, 1, 0]).tolist()
    [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    x = _checked_numbers(x, "gather")
    if x.ndim == 0:
        raise ValueError("gather takes rows along the first axis, but x is a scalar.")
    indices = _checked_places(indices, x.shape[0])
    if not _is_floating(x):
        return plain_gather(x, indices, fill=_in_place_of_nan(x))[0]
    return _rows(x, indices)


def scatter(x: ArrayLike, indices: ArrayLike, size: int, reduce: str = "sum") -> Array:
    """`size` rows, where row `i` reduces the rows of `x` whose index is `i`.

    `(*indices.shape, *rest)` becomes `(size, *rest)`. `reduce` is `"sum"`, `"mean"`, `"max"`,
    `"min"` or `"prod"`. A row that no index names is 0, or 1 in a product. Equal maxima or minima
    share the gradient evenly. Half precision is reduced in float32, and a mean of integers is a
    float.

    An index out of range, a negative one included, raises. Under compilation it makes the whole
    result NaN, or for integers the value furthest from 0 that their type has.

    >>> ops.scatter(np.array([1.0, 2.0, 4.0]), [2, 0, 2], 4).tolist()
    [2.0, 0.0, 5.0, 0.0]
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f"scatter's reduce must be one of {_REDUCTIONS}; got {reduce!r}.")
    x, size = _checked_numbers(x, "scatter"), _checked_size(size)
    indices = _checked_places(indices, size)
    if x.shape[: indices.ndim - 1] != indices.shape[:-1]:
        raise ValueError(
            f"scatter needs an index for each row, so the shape of x must begin with that of the "
            f"indices, {indices.shape[:-1]}; got {x.shape}."
        )
    valid = ((indices >= 0) & (indices < size)).all()
    if reduce == "mean":
        totals = _sums(widened(x), indices, size, jnp.where(valid, 0, jnp.nan))
        counts = jnp.maximum(_counts(indices, totals), 1).astype(totals.dtype)
        return (totals / counts).astype(as_float(x).dtype)
    if reduce == "sum" and _is_floating(x):
        return _sums(x, indices, size, jnp.where(valid, 0, jnp.nan))
    if not _is_floating(x):
        totals = _of_integers(x, indices, size, reduce)
    elif reduce == "prod":
        totals = _products(widened(x), indices, size).astype(x.dtype)
    else:
        totals = _extremes(size, reduce, x, indices)
    if reduce in ("max", "min"):
        totals = jnp.where(_counts(indices, totals) > 0, totals, 0)
    return jnp.where(valid, totals, jnp.asarray(_in_place_of_nan(x), x.dtype))


def _checked_numbers(x: ArrayLike, name: str) -> Array:
    x = as_array(x)
    if not (_is_floating(x) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"{name} takes floats or integers; got {x.dtype}. Convert it with astype.")
    return x


def _checked_size(size: Any) -> Any:
    if jax.export.is_symbolic_dim(size):  # In an export.
        return size
    try:
        size = operator.index(size)
    except TypeError:
        message = f"scatter's size must be an integer that is known while compiling; got {size!r}."
        raise TypeError(message) from None
    if size < 0:
        raise ValueError(f"scatter's size must not be negative; got {size}.")
    return size


def _checked_places(indices: ArrayLike, size: int) -> Array:
    """`indices` as the kernels take them."""
    indices = checked_indices(indices, size, "index")
    if size == 0 and indices.size:
        raise ValueError(f"There are no rows for {indices.size} indices to name.")
    return narrowed(indices, size)[..., None]


def _is_floating(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _in_place_of_nan(x: Array) -> float:
    return jnp.nan if _is_floating(x) else jnp.iinfo(x.dtype).min or jnp.iinfo(x.dtype).max


# The rewrite pass joins JAX's own gathers and scatters before it gives them to the kernels, so
# these two call a kernel themselves only where there is no pass.


def _rows(x: Array, indices: Array) -> Array:
    if running_pass.get():
        return take_rows(x, indices[..., 0])
    return rows_or_nan(x, indices, size=x.shape[0])[0]


def _sums(x: Array, indices: Array, size: int, start: Array | float = 0) -> Array:
    add = plain_scatter if running_pass.get() else sums_of_rows
    return add(jnp.asarray(start, x.dtype), indices, x, size=size)[0]


def _counts(indices: Array, totals: Array) -> Array:
    """How many indices name each row, ready to broadcast against `totals`."""
    counts = jnp.zeros(totals.shape[0], jnp.int32).at[indices[..., 0]].add(1)
    return jnp.expand_dims(counts, range(1, totals.ndim))


def _of_integers(x: Array, indices: Array, size: int, reduce: str) -> Array:
    segments = getattr(jax.ops, f"segment_{reduce}")
    return segments(x.reshape(indices.size, *x.shape[indices.ndim - 1 :]), indices.ravel(), size)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extremes(size: int, reduce: str, x: Array, indices: Array) -> Array:
    start = jnp.asarray(-jnp.inf if reduce == "max" else jnp.inf, x.dtype)
    return scatter_rows(start, indices, x, size=size, reduce=reduce)[0]


@_extremes.defjvp
def _extremes_jvp(size: int, reduce: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, indices = primals
    extremes = _extremes(size, reduce, x, indices)
    chosen = x == _rows(jax.lax.stop_gradient(extremes), indices)
    moved = widened(jnp.where(chosen, tangents[0], 0))
    ties = jnp.maximum(_sums(chosen.astype(moved.dtype), indices, size), 1)
    return extremes, (_sums(moved, indices, size) / ties).astype(x.dtype)


def _products(x: Array, indices: Array, size: int) -> Array:
    """A product's derivative divides by each factor, so factors of 0 are taken apart."""
    is_zero = x == 0
    zeros = jnp.where(is_zero, x, 0)
    count, total, squares = (
        _sums(terms, indices, size) for terms in (is_zero.astype(x.dtype), zeros, zeros * zeros)
    )
    # The product of no, one or two numbers. With more zeros, its first two derivatives are 0 too.
    pair = (total * total - squares) / 2
    of_zeros = jnp.where(
        count == 0, 1, jnp.where(count == 1, total, jnp.where(count == 2, pair, 0))
    )
    return _nonzero_products(size, jnp.where(is_zero, 1, x), indices) * of_zeros


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _nonzero_products(size: int, x: Array, indices: Array) -> Array:
    return scatter_rows(jnp.ones((), x.dtype), indices, x, size=size, reduce="prod")[0]


@_nonzero_products.defjvp
def _nonzero_products_jvp(size: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, indices = primals
    products = _nonzero_products(size, x, indices)
    return products, products * _sums(tangents[0] / x, indices, size)

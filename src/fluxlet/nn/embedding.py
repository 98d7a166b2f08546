"""Tables of vectors, looked up by integer."""

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import checked_size
from fluxlet._jax_internals import Tracer
from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.nn._layer import Init, Layer, parameter
from fluxlet.nn.init import normal
from fluxlet.nn.quantized_weight import rows_of
from fluxlet.ops.dtypes import widened
from fluxlet.ops.indexing import checked_indices

_MODES = ("mean", "sum", "max")


class Embedding(Layer):
    """Rows of a `(vocab, size)` table: integers `(...)` to vectors `(..., size)`.

    An index out of range, a negative one included, raises; under compilation it gives a row of
    NaN. The row `padding_idx` gets no gradient from a lookup, and an initialiser leaves it at 0.

    >>> nn.Embedding(10, 4)(np.array([[1, 9, 1]])).shape
    (1, 3, 4)
    """

    def __init__(
        self, vocab: int, size: int, *, padding_idx: int | None = None, init: Init = normal
    ) -> None:
        self.vocab, self.size = checked_size(self, "vocab", vocab), checked_size(self, "size", size)
        if padding_idx is not None:
            if not -vocab <= padding_idx < vocab:
                raise ValueError(f"padding_idx must be a row, below {vocab}; got {padding_idx}.")
            padding_idx %= vocab
        self.padding_idx = padding_idx
        self.weight = parameter(self, "init", init, (self.vocab, self.size))
        self.bias = None
        if padding_idx is not None and callable(init):
            table = np.array(self.weight.value)
            table[padding_idx] = 0
            self.weight.set_value(table)

    def __call__(self, ids: ArrayLike) -> jax.Array:
        ids = checked_indices(ids, self.weight.shape[0], "index")
        rows = rows_of(self.weight, ids)
        if self.padding_idx is None:
            return rows
        return jnp.where((ids == self.padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)


class EmbeddingBag(Embedding):
    """The `"mean"`, `"sum"` or `"max"` of each bag's rows, leaving out `padding_idx`.

    Bags lie along the last axis of `ids`. With `offsets`, `ids` is a vector and bag `i` starts at
    `offsets[i]`. An empty bag gives zeros. `weights`, shaped like `ids`, scale the rows of a sum.

    >>> nn.EmbeddingBag(10, 4)(np.array([1, 2, 3, 4, 5]), np.array([0, 2])).shape
    (2, 4)
    """

    def __init__(
        self,
        vocab: int,
        size: int,
        *,
        mode: str = "mean",
        padding_idx: int | None = None,
        init: Init = normal,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"EmbeddingBag's mode must be one of {_MODES}; got {mode!r}.")
        super().__init__(vocab, size, padding_idx=padding_idx, init=init)
        self.mode = mode

    def __call__(
        self, ids: ArrayLike, offsets: ArrayLike | None = None, *, weights: ArrayLike | None = None
    ) -> jax.Array:
        ids = checked_indices(ids, self.weight.shape[0], "index")
        if ids.ndim == 0 or (offsets is not None and ids.ndim > 1):
            expected = "(..., bag)" if offsets is None else "(total,) beside offsets"
            raise ValueError(f"Expected ids of shape {expected}; got {ids.shape}.")
        rows = widened(rows_of(self.weight, ids))
        if weights is not None:
            rows *= self._checked_weights(weights, ids)[..., None].astype(rows.dtype)
        used = jnp.full(ids.shape, True) if self.padding_idx is None else ids != self.padding_idx
        rows = jnp.where(used[..., None], rows, -jnp.inf if self.mode == "max" else 0)
        largest = self.mode == "max"
        if offsets is None:
            totals = rows.max(-2, initial=-jnp.inf) if largest else rows.sum(-2)
            counts = used.sum(-1, dtype=rows.dtype)
        else:
            totals, counts = _by_offsets(rows, used, offsets, largest)
        if self.mode == "mean":
            totals /= jnp.maximum(counts, 1)[..., None]
        return jnp.where(counts[..., None] == 0, 0, totals).astype(self.weight.dtype)

    def _checked_weights(self, weights: ArrayLike, ids: jax.Array) -> jax.Array:
        weights = as_array(weights)
        if self.mode != "sum" or weights.shape != ids.shape:
            raise ValueError(
                f"Weights need mode='sum' and the ids' shape {ids.shape}; "
                f"got mode={self.mode!r} and {weights.shape}."
            )
        return weights


def _by_offsets(
    rows: jax.Array, used: jax.Array, offsets: ArrayLike, largest: bool
) -> tuple[jax.Array, jax.Array]:
    """Each bag's sum or maximum, and its count. Under compilation, wrong offsets give NaN."""
    offsets = checked_indices(offsets, rows.shape[0] + 1, "offset")
    if offsets.ndim != 1:
        raise ValueError(f"Expected offsets of shape (bags,); got {offsets.shape}.")
    valid = (jnp.diff(offsets, append=rows.shape[0]) >= 0).all() & (offsets[:1] == 0).all()
    if not isinstance(valid, Tracer) and not valid:
        raise ValueError(f"Expected offsets that start at 0 and never fall; got {offsets}.")
    bags = jnp.zeros(rows.shape[0], jnp.int32).at[offsets].add(1, mode="drop").cumsum() - 1
    totals = (jax.ops.segment_max if largest else jax.ops.segment_sum)(rows, bags, offsets.shape[0])
    counts = jax.ops.segment_sum(used.astype(rows.dtype), bags, offsets.shape[0])
    return jnp.where(valid, totals, jnp.nan), jnp.where(valid, counts, jnp.nan)

"""Several statistics from one pass over an array. XLA launches each `lax.reduce` on its own."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.ops.kernels.dispatch.custom_backward import Arrays

Array = jax.Array

# Not simple fractions, which would all fall on the same pixel of their images.
_SAMPLED_PARTS = (0.236, 0.472, 0.854)


def sums(arrays: Arrays, axes: Sequence[int]) -> Arrays:
    """The sum of each of `arrays`, which are float32 and have one shape."""
    zeros = (np.float32(0),) * len(arrays)
    return jax.lax.reduce(arrays, zeros, lambda a, b: tuple(map(operator.add, a, b)), tuple(axes))


def column_moments(x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance over all axes but the last, in float32.

    XLA fuses a reduction of columns only if it has at most two results, so these come from sums
    about a typical entry. bfloat16 needs none: its rounding adds more variance than can cancel.
    """
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    typical: Array | float = 0.0
    if x.dtype != jnp.bfloat16:
        a, b, c = (rows[int(part * len(rows))] for part in _SAMPLED_PARTS)
        typical = jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))
        rows -= typical[None]
    gap, square = (total / len(rows) for total in sums((rows, rows * rows), [0]))
    return typical + gap, jnp.maximum(square - gap * gap, 0)


def row_moments(arrays: Arrays) -> tuple[Arrays, Arrays]:
    """Along the last axis: each array's mean, and its biased covariance with the first.

    Parts are merged about their own means, so nothing cancels.
    """
    size = len(arrays)

    def merged(first: Arrays, second: Arrays) -> Arrays:
        count = first[0] + second[0]
        share = second[0] / jnp.maximum(count, 1)
        gaps = [second[1 + i] - first[1 + i] for i in range(size)]
        means = [first[1 + i] + gaps[i] * share for i in range(size)]
        weight = gaps[0] * (share * first[0])
        products = [first[i - size] + second[i - size] + gaps[i] * weight for i in range(size)]
        return count, *means, *products

    ones = jnp.ones_like(arrays[0])
    parts = ones, *arrays, *map(jnp.zeros_like, arrays)
    _, *totals = jax.lax.reduce(parts, (np.float32(0),) * len(parts), merged, (ones.ndim - 1,))
    return tuple(totals[:size]), tuple(products / ones.shape[-1] for products in totals[size:])


def exponential_sums(logits: Array, terms: Array) -> Arrays:
    """Along the last axis: the peak, the total of `exp(logits - peak)`, and the sum of `terms`."""

    def merged(first: Arrays, second: Arrays) -> Arrays:
        (peak, total, plain), (other_peak, other_total, other_plain) = first, second
        # Equal infinities have no difference.
        lower = jnp.where(peak == other_peak, 1, jnp.exp(-jnp.abs(peak - other_peak)))
        totals = total + other_total * lower, total * lower + other_total
        highest = jnp.maximum(peak, other_peak)
        return highest, jnp.where(peak > other_peak, *totals), plain + other_plain

    nothing = np.float32(-np.inf), np.float32(0), np.float32(0)
    parts = logits, jnp.ones_like(logits), terms
    return jax.lax.reduce(parts, nothing, merged, (logits.ndim - 1,))

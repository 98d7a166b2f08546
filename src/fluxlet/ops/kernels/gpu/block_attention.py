"""Attention in plain XLA, for a block of queries at a time, so that memory is linear in length.

The arguments are ../plain_attention.py's. Inside, the heads come before the tokens, as batched
products want them, so every array that has queries has them on its third axis.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlet.ops.kernels import plain_attention as plain
from fluxlet.ops.kernels.dispatch.shards import devices_in_mesh
from fluxlet.ops.kernels.gpu.arranged import stored

Array = jax.Array

# Few blocks mean few passes over the keys' gradients. One of this size takes under 1 GiB.
SCORES_IN_A_BLOCK = 2**26
# A product with fewer rows would leave the GPU's matrix units idle.
FEWEST_QUERIES = 64
# Causal blocks come in runs, each of which stops at its last key and is compiled on its own.
_CAUSAL_RUNS = 4


class _Block(NamedTuple):
    """Some queries, and the keys that they may see. The last four are for the backward pass."""

    k: Array
    v: Array
    q: Array
    own: Array
    mask: Array | None
    bias: Array | None
    seeds: Array | None
    dy: Array | None = None
    peaks: Array | None = None
    shares: Array | None = None
    dy_dot_y: Array | None = None

    def part(self, start: Any, queries: int, keys: int) -> "_Block":
        def rows(x: Array) -> Array:
            return x if x.shape[2] == 1 else jax.lax.dynamic_slice_in_dim(x, start, queries, 2)

        mask, bias = jax.tree.map(lambda x: x[..., :keys], (self.mask, self.bias))
        of_queries = jax.tree.map(rows, self._replace(mask=mask, bias=bias)[2:])
        return _Block(self.k[:, :, :keys], self.v[:, :, :keys], *of_queries)

    def scores(self, causal: bool, window: int) -> Array:
        visible = plain.visible_keys(self.mask, self.own, self.k.shape[2], causal, window)
        scores = _with_each_key(self.q, self.k, _wide(self.q)) / math.sqrt(self.q.shape[3])
        return plain.biased(scores, self.bias, visible)

    def kept(self, x: Array, dropout: float) -> Array:
        if self.seeds is None:
            return x
        return jnp.where(plain.is_dropped(self.seeds, x.shape[3], dropout), 0, x / (1 - dropout))


class _Result(NamedTuple):
    """Each block gives its own rows of it, or else a term of a sum."""

    shape: tuple[int, ...]
    dtype: Any
    is_sum: bool = False


def attention(*inputs: Any, causal: bool, window: int, dropout: float, **_: Any) -> Sequence[Array]:
    def attend(block: _Block) -> Sequence[Array]:
        scores = block.scores(causal, window)
        peaks = plain.peaks_of(scores)
        weights = jnp.exp(scores - peaks)
        shares = plain.shares_of(weights)
        # Scaling the result instead of the weights saves a pass over the scores.
        return _over_keys(block.kept(weights, dropout), block.v) * shares, peaks, shares

    whole = _whole(*inputs)
    rows, statistic = whole.q.shape[:3], _Result((*whole.q.shape[:3], 1), _wide(whole.q))
    results = [_Result((*rows, whole.v.shape[3]), whole.v.dtype), statistic, statistic]
    y, peaks, shares = _in_blocks(attend, whole, results, causal)
    return y.swapaxes(1, 2), peaks[..., 0], shares[..., 0]


def gradients(*arrays: Any, causal: bool, window: int, dropout: float) -> Sequence[Array]:
    def pull_back(block: Any) -> Sequence[Array]:
        weights, dscores = _weights_and_dscores(block, causal, window, dropout)
        dscores, heads = dscores / math.sqrt(block.q.shape[3]), block.k.shape[1]
        dq = _over_keys(dscores, block.k)
        return dq, _over_queries(dscores, block.q, heads), _over_queries(weights, block.dy, heads)

    whole = _whole_with_results(*arrays)
    sums = [_Result(x.shape, _wide(x), is_sum=True) for x in (whole.k, whole.v)]
    results = _in_blocks(pull_back, whole, [_Result(whole.q.shape, whole.q.dtype), *sums], causal)
    return [result.astype(whole.q.dtype).swapaxes(1, 2) for result in results]


def bias_gradient(
    *arrays: Any, causal: bool, window: int, dropout: float, shared: bool
) -> Sequence[Array]:
    bias, whole = arrays[plain.BIAS], _whole_with_results(*arrays)
    broadcast = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)

    def pull_back(block: _Block) -> Sequence[Array]:
        dscores = _weights_and_dscores(block, causal, window, dropout)[1]
        return [dscores.sum(broadcast, keepdims=True)]

    result = _Result(bias.shape, _wide(whole.q), is_sum=2 in broadcast)
    return [_in_blocks(pull_back, whole, [result], causal)[0].astype(bias.dtype)]


def _weights_and_dscores(
    block: Any, causal: bool, window: int, dropout: float
) -> tuple[Array, Array]:
    """The weights after dropout, and the gradient of the scores."""
    weights = jnp.exp(block.scores(causal, window) - block.peaks) * block.shares
    kept = block.kept(weights, dropout)
    dkept = _with_each_key(block.dy, block.v, block.v.dtype).astype(weights.dtype)
    return kept, kept * dkept - weights * block.dy_dot_y


def _whole(*inputs: Any) -> _Block:
    q, k, v, mask, bias, seeds, lengths = inputs
    queries, keys = q.shape[1], k.shape[1]
    own, mask = plain.own_keys(queries, keys), plain.with_lengths(mask, lengths, keys)
    return _Block(k.swapaxes(1, 2), v.swapaxes(1, 2), q.swapaxes(1, 2), own, mask, bias, seeds)


def _whole_with_results(*arrays: Any) -> _Block:
    *inputs, y, peaks, shares, dy = arrays
    # Otherwise XLA would find the same scores and dropout masks in the forward pass, and keep them.
    whole, y, dy = stored((_whole(*inputs), y, dy))
    dy_dot_y = (dy.astype(_wide(y)) * y.astype(_wide(y))).sum(3, keepdims=True)
    return whole._replace(
        dy=dy.swapaxes(1, 2),
        peaks=peaks[..., None],
        shares=shares[..., None],
        dy_dot_y=dy_dot_y.swapaxes(1, 2),
    )


def _in_blocks(
    compute: Callable[[_Block], Sequence[Array]],
    whole: _Block,
    results: Sequence[_Result],
    causal: bool,
) -> list[Array]:
    def add_block(run: _Run, index: Any, totals: list[Array]) -> list[Array]:
        start = run.start + index * run.queries
        parts = zip(results, totals, compute(whole.part(start, run.queries, run.keys)), strict=True)
        return [_joined(total, part, start, result.is_sum) for result, total, part in parts]

    # Not from zeros: XLA would make every layer's in one kernel, and hold them all until needed.
    first, *others = _runs(whole, causal)
    parts = zip(results, compute(whole.part(0, first.queries, first.keys)), strict=True)
    totals = [_grown(part.astype(result.dtype), result.shape) for result, part in parts]
    for run in (first._replace(start=first.queries, blocks=first.blocks - 1), *others):
        if run.blocks == 1:
            totals = add_block(run, 0, totals)
        elif run.blocks:
            totals = jax.lax.fori_loop(0, run.blocks, functools.partial(add_block, run), totals)
    return totals


def _grown(x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(x, [(0, size - held) for size, held in zip(shape, x.shape, strict=True)])


def _joined(total: Array, part: Array, start: Any, is_sum: bool) -> Array:
    if is_sum:
        part, start = part + total[tuple(map(slice, part.shape))], 0
    zero = jnp.zeros_like(start)
    return jax.lax.dynamic_update_slice(total, part.astype(total.dtype), (zero, zero, start, zero))


class _Run(NamedTuple):
    """Neighbouring blocks of one shape, from the query `start` on."""

    start: int
    blocks: int
    queries: int
    keys: int


def _runs(whole: _Block, causal: bool) -> Iterator[_Run]:
    (examples, heads, queries, _), keys = whole.q.shape, whole.k.shape[2]
    scores = math.ceil(examples / devices_in_mesh()) * heads * queries * keys
    count = math.ceil(scores / SCORES_IN_A_BLOCK)
    runs = _CAUSAL_RUNS if causal and count > 1 else 1
    blocks = math.ceil(count / runs)
    size = FEWEST_QUERIES * math.ceil(queries / (runs * blocks * FEWEST_QUERIES))
    start = 0
    while start < queries:
        size = min(size, queries - start)
        blocks = min(blocks, (queries - start) // size)
        end = start + blocks * size
        yield _Run(start, blocks, size, max(end + keys - queries, 1) if causal else keys)
        start = end


def _wide(x: Array) -> Any:
    return jnp.promote_types(x.dtype, jnp.float32)


def _grouped(x: Array, key_heads: int) -> Array:
    """The rows of all the query heads that share a key head, as one matrix."""
    return x.reshape(x.shape[0], key_heads, -1, x.shape[3])


def _with_each_key(x: Array, k: Array, dtype: Any) -> Array:
    product = jnp.einsum(
        "nhtd,nhsd->nhts", _grouped(x, k.shape[1]), k, preferred_element_type=dtype
    )
    return product.reshape(*x.shape[:3], -1)


def _over_keys(weights: Array, v: Array) -> Array:
    grouped = _grouped(weights.astype(v.dtype), v.shape[1])
    product = jnp.einsum("nhts,nhsd->nhtd", grouped, v, preferred_element_type=_wide(v))
    return product.reshape(*weights.shape[:3], -1)


def _over_queries(weights: Array, x: Array, key_heads: int) -> Array:
    operands = (_grouped(each, key_heads) for each in (weights.astype(x.dtype), x))
    return jnp.einsum("nhts,nhtd->nhsd", *operands, preferred_element_type=_wide(x))

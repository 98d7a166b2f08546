"""A dense layer with the cross-entropy of its logits, which are stored only a block at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlet.core import Operation
from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary, in_float32
from fluxlet.ops.kernels.dense import affine_like_x
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split, sum_over_shards
from fluxlet.ops.kernels.logit_rows import best_class, row_losses, spread_loss

Array = jax.Array
Wanted = tuple[bool, bool, bool]
"""Which of the gradients for `x`, `w` and `b` to compute."""

# Each block reads the weight twice and adds to its gradient, so it must not have too few rows.
_BLOCK_BYTES, _FEWEST_ROWS = 2**26, 120


class Scores(NamedTuple):
    """What the head gives for each row. One that no option asks for is zeros."""

    losses: Array
    spreads: Array
    """This and `losses` are the `row_losses`. The option `smoothed` asks for it."""
    log_sums: Array
    """The `logsumexp` of a row that is counted."""
    best: Array
    """The `argmax` as a float, plus the number of classes if the row has a NaN; `finds_best`."""


SCORES = len(Scores._fields)


def _head(
    x: Array,
    w: Array,
    b: Array | None,
    labels: Array,
    counted: Array,
    weights: Array | None,
    *,
    transposed: bool,
    smoothed: bool,
    finds_best: bool,
) -> tuple[Array, ...]:
    logits = affine_like_x(x, w, b, transposed=transposed)
    losses, *spreads = row_losses.function(logits, labels, counted, weights, smoothed=smoothed)
    zeros = jnp.zeros_like(losses)
    best = _best(jax.lax.stop_gradient(logits)).astype(losses.dtype) if finds_best else zeros
    log_sums = jnp.where(counted, jax.nn.logsumexp(widened(logits), -1), 0)
    return losses, spreads[0] if smoothed else zeros, log_sums, best


def _best(logits: Array) -> Array:
    (first_nan,) = best_class.function(jnp.isnan(logits).astype(jnp.float32))
    (first,) = best_class.function(logits)
    return jnp.where(first == logits.shape[-1], first + first_nan, first)


def _head_grad(*arguments: Any, wanted: Wanted, **options: Any) -> tuple[Array, ...]:
    layer, targets, cotangents = arguments[:3], arguments[3:6], arguments[6:]
    results, pull_back = jax.vjp(lambda *layer: _head(*layer, *targets, **options), *layer)
    gradients = pull_back((*cotangents, jnp.zeros_like(results[-1])))
    return *results, *itertools.compress(gradients, wanted)


def _outline(
    x: Array, w: Array, b: Array | None, labels: Array, *_: Any, wanted: Any = (), **options: Any
) -> tuple[Any, ...]:
    return *[labels.astype(widened(x).dtype)] * SCORES, *itertools.compress((x, w, b), wanted)


def _block_rows(rows: int, width: int, classes: int, itemsize: int) -> int:
    # A wide layer can afford more: its block is still small beside its weight.
    most = max(_BLOCK_BYTES // (classes * itemsize), _FEWEST_ROWS, width // 4)
    return math.ceil(rows / math.ceil(rows / most))


def _native(
    x: Array,
    w: Array,
    b: Array | None,
    labels: Array,
    counted: Array,
    *others: Array | None,
    wanted: Wanted = (False, False, False),
    **options: Any,
) -> Sequence[Array]:
    width, classes = x.shape[-1], w.size // x.shape[-1]
    # As an output, the block is memory that XLA can use for something else afterwards.
    block = library.like(x, (_block_rows(labels.size, width, classes, x.dtype.itemsize), classes))
    gradients: list[Any] = [x, w.shape, (classes,)]
    _, *results = library.call(
        "head" if w.dtype == x.dtype else "head_mixed",
        (x, w, in_float32(b), labels, counted.astype(jnp.int32), *map(in_float32, others)),
        [block, *[labels.shape] * SCORES, *itertools.compress(gradients, wanted)],
        for_input=wanted[0],
        for_weight=wanted[1],
        for_bias=wanted[2],
        **library.product_options(x),
        **options,
    )
    by_row = SCORES + wanted[0]
    return *results[:by_row], *sum_over_shards(results[by_row:])


_BACKENDS = [CpuLibrary(_native, EVERY_FLOAT)]
_BY_ROW = Split((0, 3, 4), tuple(range(SCORES)), separable=True)
head_value = Kernel("head", _head, _BACKENDS, _BY_ROW, _outline)
_with_gradients = Kernel("head_grad", _head_grad, _BACKENDS, outline=_outline)


def value_and_gradients(*arguments: Any, wanted: Wanted, **options: Any) -> tuple[Array, ...]:
    """From `head`'s arguments and three cotangents, its `Scores` and the `wanted` gradients."""
    split = Split((0, 3, 4, 6, 7, 8), tuple(range(SCORES + wanted[0])))
    return _with_gradients.call_split(split, *arguments, wanted=wanted, **options)


def gradients_or_zeros(found: Sequence[Array], layer: Any, *, wanted: Wanted) -> list[Array]:
    """An array for each of `x`, `w` and `b` that is present, from those that were `wanted`."""
    rest, pairs = iter(found), zip(layer, wanted, strict=True)
    return [next(rest) if wants else jnp.zeros_like(a) for a, wants in pairs if a is not None]


def _gradients(losses: Array, *arguments: Any, wanted: Wanted, **options: Any) -> list[Array]:
    found = value_and_gradients(*arguments, wanted=wanted, **options)[SCORES:]
    return gradients_or_zeros(found, arguments[:3], wanted=wanted)


head_gradients = Operation("head_gradients", _gradients)
"""The backward pass, which computes the logits again.

It takes the `losses` only so that the rewrite pass can find the forward pass from them.
"""


def _forward(*arguments: Any, **options: Any) -> Any:
    results = head_value(*arguments, **options)
    return results, (results[0], *arguments)


def _backward(residuals: Any, *cotangents: Array | None, **options: Any) -> Sequence[Array | None]:
    losses, x, w, b, _, counted, weights = residuals
    given = [jnp.zeros_like(losses) if each is None else each for each in cotangents[:-1]]
    wanted = (True, True, b is not None)
    dx, dw, *db = head_gradients(*residuals, *given, wanted=wanted, **options)
    dweights = None
    if weights is not None:  # This stores the logits, if anything ever asks for it.
        logits = affine_like_x(x, w, b, transposed=options["transposed"])
        _, pull_back = jax.vjp(lambda weights: spread_loss(logits, weights), weights)
        (dweights,) = pull_back(jnp.where(counted, given[1], 0))
    return dx, dw, db[0] if db else None, None, None, dweights


_differentiable = with_backward("head", _forward, _backward)


def head(*arguments: Any, **options: Any) -> Scores:
    """`(x, w, b, labels, counted, weights, *, transposed, smoothed, finds_best)`.

    The logits are `dense(x, w, b)`, and the next three arguments are those of `row_losses`.
    """
    # Outside any call, the two passes lie in one jaxpr, where the rewrite pass can join them.
    with jax.disable_jit():
        return Scores(*_differentiable.function(*arguments, **options))

"""Recognising what a program does with logits: rearranging their rows, and reducing each row."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, primitives

from fluxlet._jax_internals import is_call_of
from fluxlet.core import Node, Operation
from fluxlet.ops import softmax
from fluxlet.ops.indexing import narrowed
from fluxlet.ops.kernels.head import Scores
from fluxlet.ops.kernels.logit_rows import best_class, row_losses

Array = jax.Array
CALLS = (primitives.jit_p, primitives.custom_jvp_call_p)

log_sum_exp = Operation(
    "log_sum_exp", lambda x, *, keepdims: (jax.nn.logsumexp(x, -1, keepdims=keepdims),)
)
"""JAX's `logsumexp` over the last axis, as one equation."""


class Move(NamedTuple):
    """A primitive that rearranges or drops whole rows, with its parameters for rows of any size."""

    primitive: Primitive
    params: tuple[tuple[str, Hashable], ...]

    def __call__(self, x: Array) -> Array:
        params: dict[str, Any] = dict(self.params)
        for name in {"limit_indices", "new_sizes"} & set(params):
            params[name] = (*params[name][:-1], x.shape[-1])
        return self.primitive.bind(x, **params)

    @property
    def keeps_order(self) -> bool:
        return self.primitive in (lax.reshape_p, lax.squeeze_p)


def as_move(node: Node) -> Move | None:
    if node.kind not in (lax.reshape_p, lax.squeeze_p, lax.slice_p, lax.transpose_p):
        return None
    before, after, options = node.inputs[0].aval, node.outputs[0].aval, node.options
    if before.shape[-1:] != after.shape[-1:] or options.get("sharding") is not None:
        return None
    if node.kind is lax.reshape_p and options["dimensions"] is not None:
        return None
    if node.kind is lax.transpose_p and options["permutation"][-1] != before.ndim - 1:
        return None
    return Move(node.equation.primitive, tuple(options.items()))


def is_widening(node: Node) -> bool:
    return node.kind is lax.convert_element_type_p and node.options["new_dtype"] == jnp.float32


def is_log_softmax(node: Node) -> bool:
    if len(node.inputs) != 1 or node.kind not in CALLS:
        return False
    is_ours = _is_call(node, "_log_softmax", softmax.log_softmax)
    return is_ours or _is_call(node, "log_softmax", jax.nn.log_softmax)


def _is_call(node: Node, name: str, function: Callable[..., Array]) -> bool:
    def named(*arrays: Array) -> Array:
        return function(*arrays)

    named.__name__ = name
    return len(node.outputs) == 1 and is_call_of(node.equation, named)


def _is_pick(node: Node) -> bool:
    """Whether it is `take_along_axis` of one class from each row."""
    if node.kind not in CALLS or len(node.inputs) != 2:
        return False
    logits, labels = (value.aval for value in node.inputs)
    if labels.shape != (*logits.shape[:-1], 1) or not jnp.issubdtype(labels.dtype, jnp.integer):
        return False
    return _is_call(node, "take_along_axis", lambda x, i: jnp.take_along_axis(x, i, -1))


def _is_log_sum_exp(node: Node) -> bool:
    """Whether it is `logsumexp` over the last axis, in the releases where that is one call."""
    if node.kind not in CALLS or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    keepdims = node.outputs[0].aval.ndim == node.inputs[0].aval.ndim
    return _is_call(node, "_logsumexp_impl", lambda x: jax.nn.logsumexp(x, -1, keepdims=keepdims))


Read = Callable[..., list[Array]]
"""`(scores, classes, *a reader's other inputs)` to its results, in any shape and type."""


def as_read(node: Node, *, of_log_probs: bool) -> Read | None:
    """How the head's `Scores` give the results of `node`, if they do."""
    if _is_pick(node):
        return read_log_prob if of_log_probs else read_logit
    if of_log_probs:
        return None
    if _is_log_sum_exp(node):
        return read_log_sum
    if node.kind is lax.argmax_p and tuple(node.options["axes"]) == (node.inputs[0].aval.ndim - 1,):
        return read_argmax
    reads: dict[Any, Read] = {
        row_losses: read_losses,
        log_sum_exp: read_log_sum,
        best_class: read_best_class,
    }
    return reads.get(node.kind)


def read_losses(scores: Scores, classes: int, labels: Array, counted: Any, _: Any) -> list[Array]:
    both = [scores.losses, scores.spreads]
    return both if counted is None else [jnp.where(counted.ravel(), each, 0) for each in both]


def read_log_prob(scores: Scores, classes: int, indices: Array) -> list[Array]:
    return [jnp.where(picked_labels(indices, classes)[1], -scores.losses, jnp.nan)]


def read_logit(scores: Scores, classes: int, indices: Array) -> list[Array]:
    logits = scores.log_sums - scores.losses
    return [jnp.where(picked_labels(indices, classes)[1], logits, jnp.nan)]


def read_log_sum(scores: Scores, classes: int) -> list[Array]:
    return [scores.log_sums]


def read_argmax(scores: Scores, classes: int) -> list[Array]:
    return [scores.best.astype(jnp.int32) % classes]


def read_best_class(scores: Scores, classes: int) -> list[Array]:
    return [jnp.minimum(scores.best.astype(jnp.int32), classes)]


def picked_labels(indices: Array, classes: int) -> tuple[Array, Array]:
    """The labels that `take_along_axis` reads, with 0 for one out of range; and which are in it."""
    indices = indices.ravel()
    if jnp.issubdtype(indices.dtype, jnp.signedinteger):
        indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
        indices = jnp.where(indices < 0, indices + classes, indices)
    labels = narrowed(indices, classes)
    valid = (labels >= 0) & (labels < classes)
    return jnp.where(valid, labels, 0), valid

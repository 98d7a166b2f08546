"""Joining a wide dense layer to the cross-entropy of its logits, so that they are never stored.

The rule waits for the last user of the logits, and applies only if the head can serve every one.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fluxlet._jax_internals import ArrayType
from fluxlet.core import Graph, Node, Operation, Replacement, Value, rule
from fluxlet.core.rewriting.dataflow import Users, are_equal, hoisted, is_result_of
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT
from fluxlet.ops.kernels.dense import dense
from fluxlet.ops.kernels.head import SCORES, Scores, head
from fluxlet.ops.kernels.logit_rows import best_class, row_losses
from fluxlet.ops.rewrites import logit_readers as readers
from fluxlet.ops.rewrites.logit_readers import Move, Read, log_sum_exp

Array = jax.Array

# Fewer logits cost little to store. The best class is a float, which bounds their number.
_FEWEST_LOGITS, _CLASSES = 2**19, range(1024, 2**23)


class _Reader(NamedTuple):
    """A node that reduces each row of the logits, after these `moves` of the rows."""

    node: Node
    read: Read
    moves: tuple[Move, ...]

    @property
    def others(self) -> tuple[Any, ...]:
        return tuple(self.node.inputs[1:])


@dataclasses.dataclass(frozen=True)
class _Finish:
    """The results of a reader, from the head's scores and the reader's other inputs."""

    read: Read
    classes: int
    types: tuple[Any, ...]

    def __call__(self, scores: Sequence[Array], others: Sequence[Any]) -> list[Array]:
        results = self.read(Scores(*map(jnp.ravel, scores)), self.classes, *others)
        pairs = zip(results, self.types, strict=False)
        return [result.reshape(kind.shape).astype(kind.dtype) for result, kind in pairs]


def _head_and_reader(
    layer: tuple[Any, ...],
    early: list[Array],
    others: tuple[Any, ...],
    *,
    moves: tuple[Move, ...],
    targets: Callable[..., tuple[Any, ...]],
    finish: _Finish,
    **options: Any,
) -> tuple[Array, ...]:
    x = functools.reduce(lambda x, move: move(x), moves, layer[0])
    labels, counted, weights = targets(*early)
    by_row = (each.reshape(x.shape[:-1]) for each in (labels, counted))
    scores = head(x, *layer[1:], *by_row, weights, **options)
    return *finish(scores, others), *map(jnp.ravel, scores)


head_and_reader = Operation("head", _head_and_reader)
head_reader = Operation("head_reader", lambda scores, others, *, finish: finish(scores, others))


@rule(lax.add_p)
def log_sum_exp_as_one(node: Node, graph: Graph) -> Replacement | None:
    logits = node.inputs[0]
    for kind in (lax.log_p, lax.abs_p, lax.reduce_sum_p, lax.exp_p, lax.sub_p):
        source = graph.source(logits)
        if source and source.kind is lax.broadcast_in_dim_p:
            source = graph.source(source.inputs[0])
        if not source or source.kind is not kind:
            return None
        logits = source.inputs[0]
    keepdims = node.outputs[0].aval.ndim == logits.aval.ndim
    function = functools.partial(jax.nn.logsumexp, axis=-1, keepdims=keepdims)
    if _wide_layer(logits, graph) and is_result_of(graph, node.outputs[0], function, logits):
        return Replacement(log_sum_exp, (logits,), {"keepdims": keepdims})
    return None


@rule(row_losses, best_class, log_sum_exp, lax.argmax_p, *readers.CALLS)
def dense_into_its_loss(node: Node, graph: Graph) -> Replacement | None:
    layer = _wide_layer(node.inputs[0], graph) if node.inputs else None
    found = _readers(layer.outputs[0], Users(graph), (), False) if layer else None
    if not layer or not found or not _one_head_serves(found, graph):
        return None
    first, *rest = sorted(found, key=lambda reader: reader.node.position)
    is_last = (first, *rest)[-1].node.position == node.position
    if not is_last or not (joined := _joined(layer, first, found, graph)):
        return None
    if not rest:
        return joined
    scores = list(graph.replace(first.node, joined).outputs[-SCORES:])
    for reader in rest[:-1]:
        graph.replace(reader.node, _from_scores(reader, scores))
    return _from_scores(rest[-1], scores)


def _wide_layer(value: Value, graph: Graph) -> Node | None:
    """The dense layer that `value` comes from, if it is worth joining to a loss."""
    kind: Any = value.aval
    shape = getattr(kind, "shape", ())
    if not shape or not all(isinstance(size, int) for size in shape):
        return None
    if shape[-1] not in _CLASSES or kind.size < _FEWEST_LOGITS:
        return None
    # The scores are flat and carry no sharding, which a mesh with such axes would insist on.
    if kind.sharding.mesh.explicit_axes or kind.sharding.mesh.manual_axes:
        return None
    node = graph.source(value)
    while node and _passes_logits_on(node):
        node = graph.source(node.inputs[0])
    if not node or node.kind is not dense or node.options["activation"]:
        return None
    return node if library.is_in_use() and node.outputs[0].aval.dtype in EVERY_FLOAT else None


def _passes_logits_on(node: Node) -> bool:
    return bool(readers.as_move(node)) or readers.is_widening(node) or readers.is_log_softmax(node)


def _readers(
    value: Value, users: Users, moves: tuple[Move, ...], are_log_probs: bool
) -> list[_Reader] | None:
    """All that is done with the logits `value`, or None if some of it needs them whole."""
    nodes, found = users.all_of(value), []
    for node in nodes or ():
        if node.inputs[0] is not value or node.equation.invars.count(value) > 1:
            return None
        more = _readers_through(node, users, moves, are_log_probs)
        if more is None:
            return None
        found += more
    return None if nodes is None else found


def _readers_through(
    node: Node, users: Users, moves: tuple[Move, ...], are_log_probs: bool
) -> list[_Reader] | None:
    if move := readers.as_move(node):
        return _readers(node.outputs[0], users, (*moves, move), are_log_probs)
    if readers.is_widening(node):
        return _readers(node.outputs[0], users, moves, are_log_probs)
    if not are_log_probs and readers.is_log_softmax(node):
        return _readers(node.outputs[0], users, moves, True)
    # A last reshape changes only the shape of the results, so readers may differ in it.
    while moves and moves[-1].keeps_order:
        moves = moves[:-1]
    read = readers.as_read(node, of_log_probs=are_log_probs)
    return [_Reader(node, read, moves)] if read else None


def _one_head_serves(found: list[_Reader], graph: Graph) -> bool:
    """Whether they read the same rows, and those that have labels have the same."""
    labelled = [reader for reader in found if reader.others]
    if not labelled or any(reader.moves != found[0].moves for reader in found):
        return False
    # A picked logit has only the digits of the row's logsumexp, enough for a loss and no more.
    reads = {reader.read for reader in found}
    if readers.read_logit in reads and readers.read_log_sum not in reads:
        return False
    model = _giver_of_targets(found)
    return all(
        len(reader.others) == len(model.others)
        and all(map(functools.partial(are_equal, graph), reader.others[:2], model.others))
        and (not _is_smoothed(reader) or are_equal(graph, reader.others[2], model.others[2]))
        for reader in labelled
    )


def _is_smoothed(reader: _Reader) -> bool:
    return reader.node.kind is row_losses and reader.node.options["smoothed"]


def _giver_of_targets(found: list[_Reader]) -> _Reader:
    return max(found, key=lambda reader: (len(reader.others), _is_smoothed(reader)))


def _joined(layer: Node, first: _Reader, found: list[_Reader], graph: Graph) -> Replacement | None:
    """The head in the place of its first reader, with the scores as further outputs."""
    model, reads = _giver_of_targets(found), {reader.read for reader in found}
    given, structure = jax.tree.flatten(model.others)
    if not (early := hoisted(graph, given, first.node)):
        return None
    logits = first.node.inputs[0].aval

    def targets(*arrays: Array) -> tuple[Any, ...]:
        labels, *rest = jax.tree.unflatten(structure, early.function(*arrays))
        counted, weights = rest or (None, None)
        if not rest:
            labels, _ = readers.picked_labels(labels, logits.shape[-1])
        if counted is None or readers.read_log_sum in reads:
            counted = jnp.full(labels.shape, True)
        return labels, counted, weights

    options = {
        "moves": first.moves,
        "targets": targets,
        "finish": _finish(first),
        "transposed": layer.options["transposed"],
        "smoothed": _is_smoothed(model),
        "finds_best": not reads.isdisjoint({readers.read_argmax, readers.read_best_class}),
    }
    score = ArrayType((logits.size // logits.shape[-1],), jnp.dtype(jnp.float32))
    inputs = (tuple(layer.inputs[:3]), early.inputs, first.others)
    return Replacement(head_and_reader, inputs, options, adds=(score,) * SCORES)


def _from_scores(reader: _Reader, scores: list[Value]) -> Replacement:
    return Replacement(head_reader, (scores, reader.others), {"finish": _finish(reader)})


def _finish(reader: _Reader) -> _Finish:
    types = tuple(value.aval for value in reader.node.outputs)
    return _Finish(reader.read, reader.node.inputs[0].aval.shape[-1], types)

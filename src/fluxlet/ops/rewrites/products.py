"""Giving a user's own `x @ w` or einsum to the dense kernels, which then take in its epilogue."""

import math

import jax.numpy as jnp
from jax import lax

from fluxlet.core import Graph, Node, Replacement, Value, rule
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT
from fluxlet.ops.kernels.dense import dense

# In multiplications. A smaller product is left to XLA, which can fuse it and needs no call.
_LEAST_WORK = 2**18


@rule(lax.dot_general_p)
def product_as_dense(node: Node, graph: Graph) -> Replacement | None:
    x, w = node.inputs
    (x_axes, w_axes), (batch_axes, _) = node.options["dimension_numbers"]
    if batch_axes or w.aval.ndim != 2 or x.aval.ndim < 2 or tuple(x_axes) != (x.aval.ndim - 1,):
        return None
    if not (_asks_for_nothing_more(node) and _is_faster_here(node)):
        return None
    w, transposed = as_stored(w, w_axes[0] == 1, graph)
    return Replacement(dense, (x, w, None), {"transposed": transposed, "activation": None})


def as_stored(matrix: Value, transposed: bool, graph: Graph) -> tuple[Value, bool]:
    """A kernel's weight and its option `transposed`, without any transpose that made `matrix`."""
    source = graph.source(matrix)
    if source and source.kind is lax.transpose_p and source.options["permutation"] == (1, 0):
        return source.inputs[0], not transposed
    return matrix, transposed


def _asks_for_nothing_more(node: Node) -> bool:
    """Whether it has one type throughout, and leaves precision and sharding to the defaults."""
    kinds = [value.aval for value in (*node.inputs, *node.outputs)]
    alike = all(kind.dtype == kinds[0].dtype and not kind.weak_type for kind in kinds)
    return alike and node.options["precision"] is None and node.options["out_sharding"] is None


def _is_faster_here(node: Node) -> bool:
    result = node.outputs[0].aval
    sizes = (*result.shape, node.inputs[0].aval.shape[-1])
    if jnp.dtype(result.dtype) not in EVERY_FLOAT or not all(isinstance(n, int) for n in sizes):
        return False
    return math.prod(sizes) >= _LEAST_WORK and library.is_in_use()

"""Giving a scatter of whole rows to the kernel, along with the gather that makes its terms.

`segment_sum(x[sources] * weights, targets)` and its gradient then store no row for each index.
Any other gather is left to XLA, which can fuse it; as a kernel it made no step faster.
These rules run last, since derivatives, `vmap` and the optimiser all know JAX's own primitives.
"""

import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal, primitives

from fluxlet._jax_internals import ArrayType
from fluxlet.core import Graph, Node, Operation, Replacement, Value
from fluxlet.core.arrays import is_half
from fluxlet.core.rewriting.rewrite import last_rule
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT
from fluxlet.ops.kernels.rows import LEAST_WIDTH, scatter_rows
from fluxlet.ops.rewrites.half_sums import wide_scatter

# In numbers moved. Less is left to XLA, which needs no call.
_LEAST_WORK = 2**15

_REDUCTIONS = {lax.scatter_add_p: "sum", lax.scatter_max_p: "max", lax.scatter_min_p: "min"}
_MODES = {lax.GatherScatterMode[name] for name in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")}

scattered = Operation("scatter_rows", scatter_rows)


@last_rule(*_REDUCTIONS, wide_scatter)
def scatter_as_kernel(node: Node, graph: Graph) -> Replacement | None:
    start, indices, terms = node.inputs
    reduce = _REDUCTIONS.get(node.options.get("primitive", node.kind))
    if not reduce or not _moves_rows(node, start, indices, terms):
        return None
    options = {"size": start.aval.shape[0], "reduce": reduce, "mode": node.options["mode"]}
    spread = graph.source(start)
    if spread and spread.kind is lax.broadcast_in_dim_p and not spread.inputs[0].aval.shape:
        start = spread.inputs[0]
    return Replacement(scattered, (start, indices, terms, None, None), options)


@last_rule(scattered)
def weights_into_scatter(node: Node, graph: Graph) -> Replacement | None:
    start, indices, terms, sources, weights = node.inputs
    product = graph.sole_source(terms)
    if sources or weights or not product or product.kind is not lax.mul_p:
        return None
    for rows, factor in (product.inputs, product.inputs[::-1]):
        if rows.aval == terms.aval and _scales_parts_of_rows(factor.aval, terms.aval, indices.aval):
            return Replacement(scattered, (start, indices, rows, None, factor), dict(node.options))
    return None


@last_rule(scattered)
def gather_into_scatter(node: Node, graph: Graph) -> Replacement | None:
    start, indices, terms, sources, weights = node.inputs
    gather = graph.source(terms)
    if sources or not gather or not (lookup := _lookup(gather)):
        return None
    table, sources = gather.inputs
    if sources.aval.shape != indices.aval.shape:
        return None
    options = {**node.options, "lookup": tuple(lookup.items())}
    return Replacement(scattered, (start, indices, table, sources, weights), options)


@last_rule(primitives.add_jaxvals_p)
def scatter_onto_other_gradient(node: Node, graph: Graph) -> Replacement | None:
    """The gradients of an array's other uses take the place of the zeros."""
    for total, other in (node.inputs[::-1], node.inputs):
        source = graph.sole_source(total)
        if not source or source.kind is not scattered or source.options["reduce"] != "sum":
            continue
        if _is_zero(source.inputs[0]):
            return Replacement(scattered, (other, *source.inputs[1:]), dict(source.options), source)
    return None


@last_rule(lax.convert_element_type_p)
def scatter_without_widening(node: Node, graph: Graph) -> Replacement | None:
    """The kernel reduces half precision in float32 by itself."""
    source, kind = graph.sole_source(node.inputs[0]), node.outputs[0].aval
    if not source or source.kind is not scattered or not is_half(kind) or source.inputs[4]:
        return None

    def narrow(value: Value) -> Value | None:
        cast = graph.source(value)
        if not cast or cast.kind is not lax.convert_element_type_p:
            return None
        return cast.inputs[0] if cast.inputs[0].aval.dtype == kind.dtype else None

    start, indices, table, sources, _ = source.inputs
    start, table = start if _is_zero(start) else narrow(start), narrow(table)
    if not start or not table or sources:
        return None
    return Replacement(scattered, (start, indices, table, None, None), dict(source.options), source)


def _lookup(node: Node) -> dict[str, Hashable]:
    """The kernel's options if `node` is a gather that it can serve, and otherwise none."""
    if node.kind is not lax.gather_p or not _moves_rows(node, *node.inputs, *node.outputs):
        return {}
    mode, fill = node.options["mode"], node.options["fill_value"]
    return {
        "mode": mode,
        "fill": float(fill) if mode == lax.GatherScatterMode.FILL_OR_DROP else 0.0,
    }


def _moves_rows(node: Node, *values: Any) -> bool:
    """Of a table, indices and rows: whether each index has a whole row, and a kernel is faster."""
    table, indices, rows = (value.aval for value in values)
    batch = indices.shape[:-1]
    # A gather's numbers and a scatter's have the same meanings under other names.
    numbers = tuple(map(tuple, node.options["dimension_numbers"]))
    if numbers != (tuple(range(len(batch), rows.ndim)), (0,), (0,), (), ()):
        return False
    if rows.shape != (*batch, *table.shape[1:]) or indices.dtype != np.int32:
        return False
    if node.options["mode"] not in _MODES or node.outputs[0].aval.weak_type:
        return False
    return _is_faster_here(table, rows)


def _is_faster_here(table: ArrayType, rows: ArrayType) -> bool:
    sizes = (*table.shape, *rows.shape)
    if table.dtype not in EVERY_FLOAT or not all(isinstance(n, int) and n for n in sizes):
        return False
    if math.prod(table.shape[1:]) < LEAST_WIDTH or rows.size < _LEAST_WORK:
        return False
    meshes = (jax.sharding.get_abstract_mesh(), table.sharding.mesh, rows.sharding.mesh)
    if any(mesh.size > 1 for mesh in meshes):  # XLA decides how to split these among devices.
        return False
    return library.is_in_use()


def _scales_parts_of_rows(factor: ArrayType, terms: ArrayType, indices: ArrayType) -> bool:
    """Whether `factor` has a number for each index, or for each index and head."""
    splits = range(indices.ndim - 1, terms.ndim)
    shapes = {terms.shape[:n] + (1,) * (terms.ndim - n) for n in splits} - {terms.shape}
    return factor.shape in shapes and factor.dtype == terms.dtype


def _is_zero(value: Value) -> bool:
    return isinstance(value, Literal) and np.ndim(value.val) == 0 and value.val == 0

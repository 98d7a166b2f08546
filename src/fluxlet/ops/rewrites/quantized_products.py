"""Giving a user's own product with a quantized weight to the kernel that reads it as int8."""

import jax.numpy as jnp
from jax import lax

from fluxlet.core import Graph, Node, Replacement, rule
from fluxlet.ops.kernels.dense import dense
from fluxlet.ops.kernels.quantized import dequantize, quantized_dense


@rule(dense)
def dequantize_into_dense(node: Node, graph: Graph) -> Replacement | None:
    x, w, b, *others = node.inputs
    source = graph.source(w)
    if not source or source.kind is not dequantize or any(each is not None for each in others):
        return None
    codes, *scales = source.inputs
    if codes.aval.dtype != jnp.int8:
        return None
    transposed = node.options["transposed"]
    input_scales, output_scales = scales[::-1] if transposed else scales
    turn = graph.source(codes)
    if turn and turn.kind is lax.transpose_p and turn.options["permutation"] == (1, 0):
        codes, transposed = turn.inputs[0], not transposed
    options = {"transposed": transposed, "activation": node.options["activation"]}
    return Replacement(quantized_dense, (x, codes, input_scales, output_scales, b), options)

"""Giving a user's own product with a quantized weight to the kernel that reads it as int8."""

import jax.numpy as jnp

from fluxlet.core import Graph, Node, Replacement, rule
from fluxlet.ops.kernels.dense import dense
from fluxlet.ops.kernels.quantized import dequantize, quantized_dense
from fluxlet.ops.rewrites.products import as_stored


@rule(dense)
def dequantize_into_dense(node: Node, graph: Graph) -> Replacement | None:
    x, w, b = node.inputs
    source = graph.source(w)
    if not source or source.kind is not dequantize:
        return None
    codes, *scales = source.inputs
    if codes.aval.dtype != jnp.int8:
        return None
    transposed = node.options["transposed"]
    input_scales, output_scales = scales[::-1] if transposed else scales
    codes, transposed = as_stored(codes, transposed, graph)
    options = {"transposed": transposed, "activation": node.options["activation"]}
    return Replacement(quantized_dense, (x, codes, input_scales, output_scales, b), options)

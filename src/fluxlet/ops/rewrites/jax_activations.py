"""Taking JAX's activations for ours, so that the other rules apply to both spellings."""

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from fluxlet._jax_internals import is_call_of
from fluxlet.core import Graph, Node, Replacement, rule
from fluxlet.ops.activations import OPERATIONS

_TWINS = {"relu": jax.nn.relu, "swish": jax.nn.silu}


@rule(primitives.custom_jvp_call_p, primitives.jit_p)
def jax_activation_as_ours(node: Node, graph: Graph) -> Replacement | None:
    # Under `vmap` or a derivative, JAX gives the same name to calls with other operands.
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    kind = node.inputs[0].aval
    if kind != node.outputs[0].aval or not jnp.issubdtype(kind.dtype, jnp.floating):
        return None
    names = (name for name, twin in _TWINS.items() if is_call_of(node.equation, twin))
    return next((Replacement(OPERATIONS[name], node.inputs, {}) for name in names), None)

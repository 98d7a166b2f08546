"""Taking JAX's activations for ours, so that the other rules apply to both spellings."""

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from fluxlet._jax_internals import bodies_of, is_call_of, open_jaxpr
from fluxlet.core import Graph, Node, Replacement, rule
from fluxlet.ops.activations import OPERATIONS


@rule(primitives.custom_jvp_call_p, primitives.jit_p)
def jax_relu_as_ours(node: Node, graph: Graph) -> Replacement | None:
    is_relu = _is_elementwise(node) and is_call_of(node.equation, jax.nn.relu)
    return Replacement(OPERATIONS["relu"], node.inputs, {}) if is_relu else None


@rule(primitives.jit_p)
def activation_out_of_its_call(node: Node, graph: Graph) -> Replacement | None:
    """Replaces a call that holds only an activation, as `jax.nn.silu` does once it is rewritten."""
    body = open_jaxpr(bodies_of(node.equation)[0])
    if not _is_elementwise(node) or len(body.eqns) != 1:
        return None
    inner = Node(body.eqns[0], 0)
    is_all = [*inner.inputs, *inner.outputs] == [*body.invars, *body.outvars]
    found = (each for each in OPERATIONS.values() if each is inner.kind and is_all)
    return next((Replacement(each, node.inputs, {}) for each in found), None)


def _is_elementwise(node: Node) -> bool:
    # Under `vmap` or a derivative, JAX gives the same name to calls with other operands.
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    kind = node.inputs[0].aval
    return kind == node.outputs[0].aval and jnp.issubdtype(kind.dtype, jnp.floating)

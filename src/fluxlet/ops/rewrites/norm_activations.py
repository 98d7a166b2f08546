"""Moving an activation into the GroupNorm before it, and a smooth one into a BatchNorm."""

from fluxlet.core import Graph, Node, Replacement, rule
from fluxlet.ops.activations import FUSABLE, OPERATIONS
from fluxlet.ops.kernels.batch_norm import gated_batch_norm, normalize_batch
from fluxlet.ops.kernels.group_norm import group_norm


@rule(*OPERATIONS.values())
def activation_into_group_norm(node: Node, graph: Graph) -> Replacement | None:
    source = graph.sole_source(node.inputs[0])
    if not source or source.kind is not group_norm or source.options["activation"]:
        return None
    options = {**source.options, "activation": FUSABLE[node.kind.name]}
    return Replacement(group_norm, source.inputs, options, source)


@rule(*(operation for name, operation in OPERATIONS.items() if name != "relu"))
def smooth_activation_into_batch_norm(node: Node, graph: Graph) -> Replacement | None:
    source = graph.sole_source(node.inputs[0])
    if not source or source.kind is not normalize_batch or source.options["relu"]:
        return None
    options = {**source.options, "activation": FUSABLE[node.kind.name]}
    return Replacement(gated_batch_norm, source.inputs, options, source)

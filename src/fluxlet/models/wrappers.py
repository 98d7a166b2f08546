"""Seeing through the transforms that change how a layer runs, but not what it computes."""

from fluxlet.core import Handle, Jit, Remat
from fluxlet.core.model.fmap import map_leaves
from fluxlet.tree import Tree, TreeT, Visit, walk


def unwrapped(tree: TreeT) -> TreeT:
    """`tree` without `fl.remat` and `fl.jit`: new layers that hold the same handles."""
    return map_leaves(_bare, walk(tree, _is_wrapper))


def inner(layer: Tree) -> Tree:
    """`layer` without its own wrappers. Those of its parts stay, so nothing is copied."""
    return inner(layer.function) if _is_wrapper(layer) else layer


def _bare(visit: Visit) -> Tree:
    if _is_wrapper(node := visit.node):
        return unwrapped(node.function)
    return node.base if isinstance(node, Handle) else node


def _is_wrapper(node: Tree) -> bool:
    return isinstance(node, Remat | Jit)

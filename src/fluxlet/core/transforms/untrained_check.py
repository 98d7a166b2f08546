"""Finding what in a model looks as if it should train, but will not."""

from collections.abc import Iterator

from fluxlet.core.arrays import is_floating_array
from fluxlet.core.handles.handle import Handle, handles
from fluxlet.core.handles.param import Param
from fluxlet.core.model.params import trainable_visits
from fluxlet.core.tracing.dependencies import Watch
from fluxlet.tree import Tree
from fluxlet.tree.nodes import attributes
from fluxlet.tree.traversal import SCALARS

BARE_ARRAY = "a bare array; hold it in an fl.Param or an fl.Buffer"


def untrained(tree: Tree) -> dict[str, str]:
    """By path, the floating bare arrays of `tree` and the leaves that hide Params, with why."""
    known, reasons = set(handles(tree)), {}
    for visit in trainable_visits(tree):
        leaf = visit.node
        if not (visit.first and visit.is_leaf) or type(leaf) in SCALARS or isinstance(leaf, Handle):
            continue
        if is_floating_array(leaf):
            reasons[visit.path] = BARE_ARRAY
        elif any(param.trainable and param not in known for param in _params_behind(leaf)):
            reasons[visit.path] = (
                f"a {type(leaf).__name__} that uses Params from outside the tree; keep them in a "
                "Module's attributes, use fl.register, or freeze them"
            )
    return reasons


def _params_behind(leaf: object) -> Iterator[Param]:
    """The Params that a function closes over, or that a set or an unregistered object holds."""
    watch = Watch()
    held = list(leaf) if isinstance(leaf, frozenset) else [leaf]
    for root in held if isinstance(leaf, type) else [*held, *attributes(leaf).values()]:
        watch.add("", root)
    return (member for member in watch.members if isinstance(member, Param))

"""Copying a tree with each array converted, which both moves and casts do."""

from collections.abc import Callable
from typing import Any

from fluxlet.core import Handle
from fluxlet.core.arrays import is_array
from fluxlet.core.model.fmap import current_values, map_leaves
from fluxlet.tree import Visit, walk


def converted(tree: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """A new tree with `convert(array, handle or None)` for each array, random state included.

    Anything that loads batches, as a `DataLoader` does, will convert each batch in turn.
    """

    visits = walk(tree)
    current = current_values(visits)

    def replacement(visit: Visit) -> Any:
        node = visit.node
        if isinstance(node, Handle):
            return node.base._like(convert(current[node.base], node.base))
        if hasattr(type(node), "_with_move"):
            return node._with_move(lambda batch: converted(batch, convert))
        return convert(node, None) if is_array(node) else node

    return map_leaves(replacement, visits)

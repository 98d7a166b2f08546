"""Copying a tree with each array converted, which both moves and casts do."""

from collections.abc import Callable
from typing import Any

from fluxlet.core import Handle
from fluxlet.core.arrays import is_array
from fluxlet.core.handles.handle import copy_with
from fluxlet.core.model.fmap import current_values, map_leaves
from fluxlet.tree import Visit, walk


class BatchSource:
    """A base class for what yields batches, such as a `DataLoader`, to take moves and casts."""

    def _with_move(self, move: Callable[[Any], Any]) -> "BatchSource":
        """Hook: a source like this one that applies `move` to each batch."""
        raise NotImplementedError


def converted(tree: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """A new tree with `convert(array, handle or None)` for each array, random state included.

    A `BatchSource` in it will convert each batch in turn.
    """
    visits = walk(tree)
    current = current_values(visits)

    def replacement(visit: Visit) -> Any:
        node = visit.node
        if isinstance(node, Handle):
            return copy_with(node.base, convert(current[node.base], node.base))
        if isinstance(node, BatchSource):
            return node._with_move(lambda batch: converted(batch, convert))
        return convert(node, None) if is_array(node) else node

    return map_leaves(replacement, visits)

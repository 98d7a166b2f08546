"""Copying a tree with each array converted, which both moves and casts do."""

from collections.abc import Callable

import jax
import numpy as np

from fluxlet.core import Handle
from fluxlet.core.arrays import is_array
from fluxlet.core.handles.handle import copy_with
from fluxlet.core.model.fmap import current_values, map_leaves
from fluxlet.tree import Tree, Visit, walk


class BatchSource:
    """A base class for what yields batches, such as a `DataLoader`, to take moves and casts."""

    def _with_move(self, move: Callable[[Tree], Tree]) -> "BatchSource":
        """Hook: a source like this one that applies `move` to each batch."""
        raise NotImplementedError


def converted(
    tree: Tree, convert: Callable[[jax.Array | np.ndarray, Handle | None], jax.Array | np.ndarray]
) -> Tree:
    """A new tree with `convert(array, handle or None)` for each array, random state included.

    A `BatchSource` in it will convert each batch in turn.
    """
    visits = walk(tree)
    current = current_values(visits)

    def replacement(visit: Visit) -> Tree:
        node = visit.node
        if isinstance(node, Handle):
            return copy_with(node.base, convert(current[node.base], node.base))
        if isinstance(node, BatchSource):
            return node._with_move(lambda batch: converted(batch, convert))
        return convert(node, None) if is_array(node) else node

    return map_leaves(replacement, visits)

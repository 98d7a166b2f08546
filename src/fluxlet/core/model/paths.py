"""The handles of a tree, and every path by which each can be named."""

from collections.abc import Iterable, Sequence

from fluxlet.core.handles.handle import Handle, handles
from fluxlet.core.handles.random import RandomStream
from fluxlet.core.model.module import is_unsized, unsized_error
from fluxlet.tree import Tree, Visit, walk
from fluxlet.tree.traversal import by_path


class Names:
    """The paths of the handles in `tree`.

    Attributes:
        handles: Each handle once, under its first path. It is a view only if the tree holds
            nothing but views of it.
        aliases: For each handle or subtree that is reached again, the later path and the first.
    """

    def __init__(self, tree: Tree) -> None:
        visits = walk(tree)
        check_sized(visits)
        self._all = by_path(v for v in visits if v.first and isinstance(v.node, Handle))
        self.handles: dict[str, Handle] = by_path(chief_visits(visits))
        self.aliases = {
            visit.path: visit.earlier.path
            for visit in visits
            if visit.earlier and (not visit.is_leaf or isinstance(visit.node, Handle))
        }

    def find(self, path: str) -> Handle | None:
        """The handle or view at `path`, whichever of its names that is."""
        if path in self._all or not self.aliases:
            return self._all.get(path)
        known = ""
        for count, key in enumerate(path.split(".")):
            known = f"{known}.{key}" if count else key
            known = self.aliases.get(known, known)
        return self._all.get(known)


def sliced_handles(tree: Tree) -> list[Handle]:
    """The handles that a scan or a vmap over `tree` slices: all but the random streams."""
    return [handle for handle in handles(tree) if not isinstance(handle, RandomStream)]


def chief_visits(visits: Iterable[Visit]) -> list[Visit]:
    """One visit for each handle: the first, though a direct one is preferred to a view."""
    chosen: dict[Handle, Visit] = {}
    for visit in visits:
        if isinstance(visit.node, Handle):
            base = visit.node.base
            if base not in chosen or (visit.node is base and chosen[base].node is not base):
                chosen[base] = visit
    return list(chosen.values())


def check_sized(visits: Sequence[Visit]) -> None:
    """Refuse a tree some of whose weights do not exist yet."""
    for visit in visits:
        if is_unsized(visit.node):
            raise unsized_error(f"The {type(visit.node).__name__} at {visit.place}")

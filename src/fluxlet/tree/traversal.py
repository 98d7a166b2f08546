"""The one walk over a tree. It is a loop, so no tree is too deep for it."""

from collections.abc import Callable, Iterable

from fluxlet.tree.nodes import Key, Parts, Predicate, Tree, split

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
"""Python shares these as it pleases, so meeting one twice is not a tie."""


class Visit:
    """One arrival at `node`. If it was reached before, `earlier` is that visit."""

    __slots__ = ("depth", "earlier", "index", "key", "node", "parent", "parts")

    def __init__(self, node: Tree, parent: "Visit | None", key: Key) -> None:
        self.node, self.parent, self.key = node, parent, key
        self.depth: int = parent.depth + 1 if parent else 0
        self.index = 0
        self.parts: Parts | None = None
        self.earlier: Visit | None = None

    @property
    def first(self) -> bool:
        return self.earlier is None

    @property
    def is_leaf(self) -> bool:
        return (self.earlier or self).parts is None

    @property
    def path(self) -> str:
        keys, visit = [], self
        while visit.parent:
            keys.append(str(visit.key))
            visit = visit.parent
        return ".".join(reversed(keys))

    @property
    def place(self) -> str:
        """The path, for a message."""
        return repr(self.path) if self.parent else "the root"


def walk(
    tree: Tree,
    leaf: Predicate | None = None,
    *,
    tied: Predicate | None = None,
    splitter: Callable[[Tree], Parts | None] = split,
) -> list[Visit]:
    """Every arrival at a node or leaf of `tree`, parents before children.

    A node that is reached again is not entered again; `tied` limits that to the nodes it accepts.
    Nodes for which `leaf` is true count as leaves. A cycle raises.
    """
    visits: list[Visit] = []
    seen: dict[int, Visit] = {}
    ancestors: list[Visit] = []
    pending = [Visit(tree, None, None)]
    while pending:
        visit = pending.pop()
        visit.index, node = len(visits), visit.node
        visits.append(visit)
        if type(node) in SCALARS:
            continue
        del ancestors[visit.depth :]
        if earlier := seen.get(id(node)):
            _refuse_cycle(visit, earlier, ancestors)
            if tied(node) if tied else not _is_literal(node):
                visit.earlier = earlier
                continue
        seen[id(node)] = visit
        visit.parts = parts = None if leaf and leaf(node) else splitter(node)
        if parts:
            ancestors.append(visit)
            pairs = zip(parts.values, parts.keys, strict=True)
            pending += [Visit(child, visit, key) for child, key in pairs][::-1]
    return visits


def by_path(visits: Iterable[Visit]) -> dict[str, Tree]:
    """The nodes of `visits` under their paths, which must tell them apart."""
    nodes: dict[str, Tree] = {}
    for visit in visits:
        path = visit.path
        if path in nodes:
            raise ValueError(f"Two parts of this tree have the path {path!r}; rename a dict key.")
        nodes[path] = visit.node
    return nodes


def leaves(tree: Tree) -> dict[str, Tree]:
    """The leaves of `tree` by path. One that is reached twice is listed under its first path.

    ```pycon
    >>> fl.leaves({"sizes": [2, 3], "name": "small"})
    {'sizes.0': 2, 'sizes.1': 3, 'name': 'small'}

    ```
    """
    return by_path(visit for visit in walk(tree) if visit.first and visit.is_leaf)


def _is_literal(node: Tree) -> bool:
    """Python also merges equal tuples of scalars."""
    return type(node) is tuple and all(type(item) in SCALARS for item in node)


def _refuse_cycle(visit: Visit, earlier: Visit, ancestors: list[Visit]) -> None:
    if earlier.depth < len(ancestors) and ancestors[earlier.depth] is earlier:
        raise ValueError(
            f"This tree has a cycle: {visit.place} leads back to {earlier.place}. "
            "Hold a parent through weakref.ref, or pass it as an argument."
        )

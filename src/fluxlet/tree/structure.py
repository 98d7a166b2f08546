"""A tree as a list of leaves and a plan for building it again, ties included."""

from collections.abc import Sequence

from fluxlet.tree.nodes import Builder, Key, Tree, split
from fluxlet.tree.traversal import Visit


class Layout:
    """The shape of the tree that gave `visits`, without its leaves."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        # Everything has a place in one table: the leaves, then the nodes as they are completed.
        places = {visit.index: place for place, visit in enumerate(first_leaves(visits))}
        self._steps: list[tuple[Builder, list[int]]] = []
        unfinished: list[tuple[Visit, list[Visit]]] = []

        def finish() -> None:
            visit, children = unfinished.pop()
            assert visit.parts
            places[visit.index] = len(places)
            self._steps.append((visit.parts.build, [places[c.index] for c in children]))

        for visit in visits:
            while len(unfinished) > visit.depth:
                finish()
            if unfinished:
                unfinished[-1][1].append(visit.earlier or visit)
            if visit.parts:
                unfinished.append((visit, []))
        while unfinished:
            finish()

    def build(self, leaves: Sequence[Tree]) -> Tree:
        """A new tree around `leaves`."""
        table = list(leaves)
        for build, children in self._steps:
            table.append(build([table[child] for child in children]))
        return table[-1]


def first_leaves(visits: Sequence[Visit]) -> list[Visit]:
    """The visits whose nodes a `Layout` takes as its leaves."""
    return [visit for visit in visits if visit.earlier is None and visit.parts is None]


def counterparts(visits: Sequence[Visit], other: Tree, title: str = "The trees") -> list[Tree]:
    """For each visit, what stands at the same path in `other`."""
    found: list[Tree] = []
    children: dict[int, dict[Key, Tree]] = {}
    for visit in visits:
        node = children[visit.parent.index][visit.key] if visit.parent else other
        found.append(node)
        if visit.parts is None:
            continue
        parts = split(node)
        if parts is None or set(parts.keys) != set(visit.parts.keys):
            raise ValueError(
                f"{title} must have one structure, but at {visit.place} one has "
                f"{_outline(visit.node)} and the other {_outline(node)}."
            )
        children[visit.index] = dict(zip(parts.keys, parts.values, strict=True))
    return found


def _outline(node: Tree) -> str:
    parts, name = split(node), type(node).__name__
    if parts is None:
        return f"a leaf ({name})"
    size = f"{len(parts.keys)} items" if isinstance(parts.keys, range) else list(parts.keys)
    return f"a {name} with {size}"

"""The names that a file does not store, because they are other names for what it does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from fluxlet.core import Handle, Names
from fluxlet.tree import Tree, walk


class Tie(NamedTuple):
    """The array or whole subtree at `source`; an array may be its transpose."""

    source: str
    transposed: bool = False


def ties_of(tree: Tree, names: Names) -> dict[str, Tie]:
    """Each name in `tree` that leads to a saved array but is not the one it is saved under."""
    stored = {handle.base: (path, handle) for path, handle in names.handles.items()}
    ties = {}
    for visit in walk(tree):
        if visit.first and isinstance(visit.node, Handle):
            source, handle = stored[visit.node.base]
            if visit.node is not handle:
                ties[visit.path] = Tie(source, is_view(visit.node) != is_view(handle))
    leads_to_array = {prefix for path in [*names.handles, *ties] for prefix in _prefixes(path)}
    for alias, source in names.aliases.items():
        if source in leads_to_array:
            ties[alias] = Tie(source)
            leads_to_array.update(_prefixes(alias))
    return ties


def is_view(handle: Handle) -> bool:
    return handle.base is not handle


def resolved(
    stored: Collection[str], ties: Mapping[str, Tie], wanted: Iterable[str]
) -> dict[str, Tie]:
    """The stored array behind each stored name, each direct alias of one, and what is `wanted`.

    Aliases of aliases are followed only on request, since there can be exponentially many.
    """
    below = defaultdict(list)
    for name in stored if ties else ():
        for prefix in _prefixes(name):
            below[prefix].append(name.removeprefix(prefix))
    aliases = [alias + rest for alias, tie in ties.items() for rest in below[tie.source]]
    found = {name: _followed(name, stored, ties) for name in [*stored, *aliases, *wanted]}
    return {name: tie for name, tie in found.items() if tie.source in stored}


def _followed(name: str, stored: Collection[str], ties: Mapping[str, Tie]) -> Tie:
    transposed = False
    for _ in ties:  # No route uses a tie twice.
        alias = None if name in stored else next((p for p in _prefixes(name) if p in ties), None)
        if alias is None:
            break
        name = ties[alias].source + name.removeprefix(alias)
        transposed ^= ties[alias].transposed
    return Tie(name, transposed)


def _prefixes(path: str) -> Iterator[str]:
    yield from (path[:index] for index, letter in enumerate(path) if letter == ".")
    yield path

"""Using the same `KVCache` objects for one batch after another.

A compiled function that meets a new Module walks the whole model again, which for a language model
takes as long as ten tokens. Between batches the spare caches hold no memory.
"""

import numbers
from collections.abc import Iterator
from contextlib import contextmanager

from fluxlet import nn
from fluxlet.core import Module
from fluxlet.core.arrays import is_array, type_of
from fluxlet.core.handles import frames
from fluxlet.core.handles.handle import handles, peek
from fluxlet.tree import Layout, Tree, first_leaves, walk

_ARRAYS = ("keys", "values", "length")
# One list for each batch that has run at the same time as others.
_spares: list[list[nn.KVCache]] = []


@contextmanager
def in_spare_caches(caches: Tree) -> Iterator[Tree]:
    """A tree like `caches`, with their arrays. One with any other state is used as it is."""
    visits = walk(caches, lambda node: isinstance(node, Module))
    leaves = [visit.node for visit in first_leaves(visits)]
    given = [leaf for leaf in leaves if not _is_data(leaf)]
    if not _are_plain_caches(given):
        yield caches
        return
    try:
        spares = _spares.pop()
    except IndexError:
        spares = []
    spares += [nn.KVCache() for _ in given[len(spares) :]]
    try:
        twins = {id(c): _filled(spare, c) for spare, c in zip(spares, given, strict=False)}
        yield Layout(visits).build([twins.get(id(leaf), leaf) for leaf in leaves])
    finally:
        frames.write({handle: type_of(peek(handle)) for handle in handles(spares)})
        _spares.append(spares)


def _is_data(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, numbers.Number | str | None)


def _are_plain_caches(given: list[Tree]) -> bool:
    """Whether each is a `KVCache` that holds its own three Buffers, and no other handle.

    Anything else might refer to a cache that is swapped out, or be emptied along with a spare.
    """
    if any(type(leaf) is not nn.KVCache for leaf in given):
        return False
    own = {id(getattr(cache, name)) for cache in given for name in _ARRAYS}
    return len(own) == len(_ARRAYS) * len(given) == len(handles(given))


def _filled(spare: nn.KVCache, cache: Module) -> nn.KVCache:
    frames.write({getattr(spare, name): getattr(cache, name).value for name in _ARRAYS})
    settings = {name: value for name, value in vars(cache).items() if name not in _ARRAYS}
    for name in vars(spare).keys() - vars(cache).keys():
        del vars(spare)[name]
    vars(spare).update(settings)
    return spare

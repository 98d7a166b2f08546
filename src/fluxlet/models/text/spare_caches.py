"""Using the same `KVCache` objects for one batch after another.

A compiled function that meets a new Module walks the whole model again, which for a language model
takes as long as ten tokens. Between batches the spare caches hold no memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fluxlet import nn
from fluxlet.core import Module
from fluxlet.core.arrays import type_of
from fluxlet.core.handles import frames
from fluxlet.core.handles.handle import handles, peek
from fluxlet.tree import Layout, Tree, first_leaves, walk

# One list for each batch that has run at the same time as others.
_spares: list[list[nn.KVCache]] = []


@contextmanager
def in_spare_caches(caches: Tree) -> Iterator[Tree]:
    """A tree like `caches`, with their arrays. One with other Modules is used as it is."""
    visits = walk(caches, lambda node: isinstance(node, Module))
    leaves = [visit.node for visit in first_leaves(visits)]
    given = [leaf for leaf in leaves if isinstance(leaf, Module)]
    if any(type(module) is not nn.KVCache for module in given):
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


def _filled(spare: nn.KVCache, cache: Module) -> nn.KVCache:
    arrays = ("keys", "values", "length")
    frames.write({getattr(spare, name): getattr(cache, name).value for name in arrays})
    settings = {name: value for name, value in vars(cache).items() if name not in arrays}
    for name in vars(spare).keys() - vars(cache).keys():
        del vars(spare)[name]
    vars(spare).update(settings)
    return spare

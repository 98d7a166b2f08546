"""Filling a model from named arrays: every check first, then one array at a time.

Holding the new arrays until all had passed would take a second copy of the model, so those few
whose values need checking are read twice instead.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fluxlet.core import Handle, Names, assign, atomic, load_fault, match_state, peek
from fluxlet.core.arrays import from_host, is_key
from fluxlet.io.host_arrays import placed_like, storable
from fluxlet.io.safetensors.file import Entry, bytes_of
from fluxlet.io.ties import Tie, is_view, resolved, ties_of
from fluxlet.tree import Tree


class Source(NamedTuple):
    """An array that is not yet read. `read` gives one that nobody else holds."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


class _Offer(NamedTuple):
    """A source for a handle, found under `name`, and whether it must be transposed to fit."""

    name: str
    source: Source
    transposed: bool

    def read(self) -> np.ndarray:
        return self.source.read().T if self.transposed else self.source.read()


def prepare_fill(
    tree: Tree,
    sources: Mapping[str, Source],
    *,
    strict: bool,
    origin: str,
    ties: Mapping[str, Tie] | None = None,
    verify: Callable[[], None] = lambda: None,
    left_out: Collection[str] = (),
) -> Callable[[], None]:
    """Checks that `sources` fit `tree`, and returns the function that puts them in.

    `verify` runs once the names and shapes have passed, before any values are looked at. The
    handles at the paths `left_out` need no source.
    """
    offers, misfits = _match(tree, sources, ties or {}, left_out)
    if misfits and strict:
        raise ValueError(f"Cannot load {origin}: it does not match the model.\n{misfits}")
    verify()
    if faults := "".join(f"\n  {fault}" for pair in offers.items() for fault in _faults(*pair)):
        raise ValueError(f"Cannot load {origin}:{faults}")
    if misfits:
        warnings.warn(f"Skipped in loading {origin}:\n{misfits}", stacklevel=4)

    def fill() -> None:
        with atomic():
            for handle, (offer, *_) in offers.items():
                _put(handle, offer.read())

    return fill


def _match(
    tree: Tree, sources: Mapping[str, Source], ties: Mapping[str, Tie], left_out: Collection[str]
) -> tuple[dict[Handle, list[_Offer]], str]:
    """The different arrays on offer for each handle, and a line for each name that does not fit."""
    names = Names(tree)
    behind = resolved(sources, ties, wanted=[*names.handles, *ties_of(tree, names)])
    outlines = {
        name: _outline(sources[stored], turned, names.find(name))
        for name, (stored, turned) in behind.items()
    }
    match, offers = match_state(tree, outlines), {}
    kept = {handle.base for handle in map(names.find, left_out) if handle is not None}
    match.missing = [path for path in match.missing if names.handles[path].base not in kept]
    for handle in kept & match.found.keys():
        match.mismatched[match.found.pop(handle)[0][0]] = "tied to a Param that the file leaves out"
    for handle, holders in match.found.items():
        distinct: dict[Tie, _Offer] = {}
        for name, holder in holders:
            stored, turned = behind[name].source, behind[name].transposed != is_view(holder)
            distinct.setdefault(Tie(stored, turned), _Offer(name, sources[stored], turned))
        offers[handle] = list(distinct.values())
    return offers, match.problems()


def _outline(source: Source, transposed: bool, holder: Handle | None) -> Entry:
    """The shape and dtype of `source` as `holder` would see it: a random key is stored as words."""
    if holder is not None and is_key(holder):
        with atomic():
            words = storable(holder)
        if (source.shape, source.dtype) == (words.shape, words.dtype):
            return Entry(holder.shape, holder.dtype)
    return Entry(source.shape[::-1] if transposed else source.shape, source.dtype)


def _put(handle: Handle, host: np.ndarray) -> None:
    if handle.size == 0 and host.shape != handle.shape:  # It takes the stored shape and dtype.
        assign({handle: from_host(host, host.dtype, copy=None)}, owned=True)
    else:
        assign({handle: placed_like(host, peek(handle))}, owned=True)


def _faults(handle: Handle, offers: list[_Offer]) -> Iterator[str]:
    first, *others = offers
    if handle.size and not is_key(handle) and not _converts(first.source, handle.dtype):
        yield f"{first.name} has {first.source.dtype} values that do not fit in {handle.dtype}"
        return
    if fault := load_fault(handle, first.read):
        yield f"{first.name} {fault}"
    for other in others:
        if not _equal(first.read(), other.read()):
            yield f"{first.name} and {other.name} are tied in the model, but their values differ"


def _converts(source: Source, dtype: np.dtype) -> bool:
    """Floats may be rounded, but nothing may overflow or wrap round."""
    if source.dtype == dtype or np.can_cast(source.dtype, dtype):
        return True
    values = source.read()
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if jnp.issubdtype(dtype, jnp.inexact):
            return np.count_nonzero(np.isfinite(cast)) == np.count_nonzero(np.isfinite(values))
        return np.array_equal(cast, values)


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    same_bits = first.dtype == second.dtype and np.array_equal(bytes_of(first), bytes_of(second))
    return same_bits or np.array_equal(first, second)

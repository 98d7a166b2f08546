"""Mapping a function over the arrays of a tree."""

import warnings
from collections.abc import Callable, Sequence

import jax

from fluxlet.core.arrays import is_array, is_numeric
from fluxlet.core.handles.fixed import Fixed
from fluxlet.core.handles.handle import Handle, copy_with
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.handles.random import holds_numbers
from fluxlet.core.model.grads import Grads
from fluxlet.core.model.paths import chief_visits
from fluxlet.core.types import Function
from fluxlet.tree import Layout, Predicate, Tree, Visit, counterparts, first_leaves, walk

_NO_GRADIENT = object()


def fmap(f: Function, tree: Tree, *others: Tree, leaf: Predicate | None = None) -> Tree:
    """A new tree, with `f` applied once to each numeric array of `tree`, bare or in a handle.

    Ties, freeze flags and pinned modes carry over. `f` also gets what stands at the same path in
    each of `others`; a `Grads` there limits it to the Params that have a gradient. With `leaf`, it
    is applied instead to whatever that accepts: a subtree, a handle, its array, or any other leaf.

    ```pycon
    >>> shared = np.ones(2)
    >>> doubled = fl.fmap(lambda a: 2 * a, {"a": shared, "b": shared, "name": "x"})
    >>> doubled["a"] is doubled["b"], doubled["a"].tolist(), doubled["name"]
    (True, [2.0, 2.0], 'x')

    ```
    """
    return _map(lambda visit, *values: f(*values), tree, others, leaf)


def fmap_with_path(f: Function, tree: Tree, *others: Tree, leaf: Predicate | None = None) -> Tree:
    """`fmap`, calling `f(path, array, ...)`. A tie has the path that `fl.state` gives it."""
    return _map(lambda visit, *values: f(visit.path, *values), tree, others, leaf)


def current_values(visits: Sequence[Visit]) -> dict[Handle, jax.Array]:
    """The values of the handles in `visits`, as they all were at one moment."""
    with LOCK:
        return {v.node.base: v.node.base.value for v in visits if isinstance(v.node, Handle)}


def map_leaves(convert: Callable[[Visit], Tree], visits: Sequence[Visit]) -> Tree:
    """The tree of `visits`, with `convert(visit)` in place of each distinct leaf.

    A handle and its views are converted together: `convert` gives what replaces their base.
    """
    chiefs = {visit.node.base: visit for visit in chief_visits(visits)}
    bases: dict[Handle, Tree] = {}

    def replacement(visit: Visit) -> Tree:
        if not isinstance(visit.node, Handle):
            return convert(visit)
        base = visit.node.base
        if base not in bases:
            bases[base] = convert(chiefs[base])
        return bases[base] if visit.node is base else getattr(bases[base], "T", bases[base])

    return Layout(visits).build([replacement(visit) for visit in first_leaves(visits)])


def _map(f: Function, tree: Tree, others: Sequence[Tree], leaf: Predicate | None) -> Tree:
    if not (leaf is None or callable(leaf)):
        raise TypeError(f"leaf must be a predicate or None; got {leaf!r}.")
    visits = walk(tree, leaf)
    aligned, current = [_aligned(visits, other) for other in others], current_values(visits)
    spoilt: list[str] = []

    def convert(visit: Visit) -> Tree:
        node, rest = visit.node, [column[visit.index] for column in aligned]
        if any(item is _NO_GRADIENT for item in rest):
            return copy_with(node.base, current[node.base]) if isinstance(node, Handle) else node
        if not isinstance(node, Handle):
            chosen = leaf(node) if leaf else is_numeric(node)
            return f(visit, node, *(rest if leaf else map(_unwrapped, rest))) if chosen else node
        if leaf and leaf(node):
            return f(visit, node.base, *_oriented(rest, node))
        value = current[node.base]
        if not (holds_numbers(node) and (leaf is None or leaf(value))):
            return copy_with(node.base, value)
        result = f(visit, value, *_oriented(list(map(_unwrapped, rest)), node))
        if not is_array(result):
            return result
        if isinstance(node.base, Fixed) and not spoilt and node.base.is_spoilt_by(value, result):
            spoilt.append(visit.path)
        return copy_with(node.base, result)

    mapped = map_leaves(convert, visits)
    if spoilt:
        warnings.warn(
            f"This changes {spoilt[0]!r}, which is one factor of a quantized weight, so the weight "
            "does not change in the same way. Map before nn.quantize, or to silence this, return "
            "the codes and scales as they are.",
            stacklevel=3,
        )
    return mapped


def _aligned(visits: Sequence[Visit], other: Tree) -> list[Tree]:
    if not isinstance(other, Grads) or isinstance(visits[0].node, Grads):
        return counterparts(visits, other)
    nodes = [visit.node if isinstance(visit.node, Handle) else None for visit in visits]
    if set(other.params) - {node.base for node in nodes if node is not None}:
        raise ValueError("These Grads are for Params that the tree does not hold.")
    return [other.get(node, _NO_GRADIENT) for node in nodes]


def _unwrapped(x: Tree) -> Tree:
    return x.value if isinstance(x, Handle) else x


def _oriented(values: list[Tree], handle: Handle) -> list[Tree]:
    return values if handle is handle.base else [getattr(value, "T", value) for value in values]

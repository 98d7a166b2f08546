"""The Params of a tree, as a list and as one vector."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core.arrays import as_array, is_floating_array
from fluxlet.core.handles.handle import Handle, assign, copy_with
from fluxlet.core.handles.param import Param
from fluxlet.core.model.fmap import current_values, map_leaves
from fluxlet.core.model.module import Module
from fluxlet.core.model.paths import check_sized, chief_visits
from fluxlet.core.types import ArrayLike, Shape
from fluxlet.tree import Tree, TreeT, Visit, walk
from fluxlet.tree.nodes import Parts, register_splitter, split_trainable


class Params(Sequence[Param]):
    """Params in order, each once, as `fl.params` gives them. `paths` are their names."""

    def __init__(self, paths: Iterable[str], members: Iterable[Param]) -> None:
        self.paths, self._members = tuple(paths), tuple(members)
        self._known = set(map(id, self._members))

    @overload
    def __getitem__(self, index: int) -> Param: ...
    @overload
    def __getitem__(self, index: slice) -> "Params": ...
    def __getitem__(self, index: int | slice) -> "Param | Params":
        if isinstance(index, slice):
            return Params(self.paths[index], self._members[index])
        return self._members[index]

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Param]:
        return iter(self._members)

    def __contains__(self, param: object) -> bool:
        return isinstance(param, Param) and id(param.base) in self._known

    def __eq__(self, other: object) -> bool:
        same_kind = isinstance(other, Params | list | tuple)
        return same_kind and list(map(id, self)) == list(map(id, other))  # type: ignore[call-overload]

    def __reduce__(self) -> tuple[object, ...]:
        return Params, (self.paths, self._members)

    def items(self) -> Iterator[tuple[str, Param]]:
        """Each path with its Param."""
        return zip(self.paths, self._members, strict=True)

    def __repr__(self) -> str:
        return f"Params({', '.join(f'{path}={param!r}' for path, param in self.items())})"


register_splitter(Params, lambda x: Parts(x.paths, x._members, functools.partial(Params, x.paths)))


def params(*trees: Tree) -> Params:
    """Each Param under the trainable children of `trees` once, in order, frozen ones included.

    ```pycon
    >>> layer = nn.Dense(3, 3)
    >>> fl.params(nn.Chain(layer, ops.relu, layer)).paths
    ('layers.0.weight', 'layers.0.bias')

    ```
    """
    visits = trainable_visits(trees[0] if len(trees) == 1 else trees)
    found = params_among(visits)
    loose = loose_arrays(visits) if not found else []
    if loose or any(isinstance(tree, jax.Array | np.ndarray) for tree in trees):
        raise TypeError("A bare array cannot be trained in place; hold it in an fl.Param(array).")
    if any(isinstance(tree, Iterator | set) for tree in trees):
        raise TypeError("Expected a tree; got an iterator or a set. Make a list of it first.")
    return found


def trainable_visits(tree: Tree) -> list[Visit]:
    """The walk over the parts of `tree` that may train."""
    visits = walk(tree, splitter=split_trainable)
    check_sized(visits)
    return visits


def params_among(visits: Sequence[Visit]) -> Params:
    chosen = [visit for visit in chief_visits(visits) if isinstance(visit.node, Param)]
    return Params([visit.path for visit in chosen], [visit.node.base for visit in chosen])


def loose_arrays(visits: Sequence[Visit]) -> list[Visit]:
    """The floating arrays that stand outside every Module; those inside one are constants."""
    inside = under_modules(visits)
    return [v for v in visits if v.first and not inside[v.index] and is_floating_array(v.node)]


def under_modules(visits: Sequence[Visit]) -> list[bool]:
    """For each visit, whether there is a Module above it."""
    inside: list[bool] = []
    for visit in visits:
        parent = visit.parent
        inside.append(bool(parent and (inside[parent.index] or isinstance(parent.node, Module))))
    return inside


def load_params(tree: TreeT, arrays: Iterable[ArrayLike]) -> TreeT:
    """Give `fl.params(tree)` these arrays, by position, and return `tree`.

    A wrong count or shape raises, and changes nothing.
    """
    targets, arrays = params(tree), list(arrays)
    if len(arrays) != len(targets):
        raise ValueError(f"The model has {len(targets)} Params; got {len(arrays)} arrays.")
    wrong = [
        f"{path} needs {param.shape}, got {np.shape(array)}"
        for (path, param), array in zip(targets.items(), arrays, strict=True)
        if np.shape(array) != param.shape
    ]
    if wrong:
        raise ValueError(f"The arrays do not fit the model: {'; '.join(wrong)}.")
    assign(dict(zip(targets, arrays, strict=True)))
    return tree


def destructure(tree: Tree) -> tuple[jax.Array, Callable[[ArrayLike], Tree]]:
    """All that trains in `tree` as one vector, and a function from such a vector to a new tree.

    Ties appear once, and frozen Params not at all. Both directions are differentiable.

    ```pycon
    >>> vector, rebuild = fl.destructure(nn.Dense(2, 1))
    >>> vector.shape, rebuild(jnp.arange(3.0)).bias.value.tolist()
    ((3,), [2.0])

    ```
    """
    reachable = trainable_visits(tree)
    members: list[ArrayLike] = [param for param in params_among(reachable) if param.trainable]
    members += [visit.node for visit in loose_arrays(reachable)]
    arrays = [as_array(member) for member in members]
    ends = list(itertools.accumulate(array.size for array in arrays))
    slots = {
        id(member): (slice(end - array.size, end), array.shape, array.dtype)
        for member, array, end in zip(members, arrays, ends, strict=True)
    }
    vector = jnp.concatenate([array.ravel() for array in arrays]) if arrays else jnp.zeros(0)
    length, dtype = len(vector), vector.dtype
    # The other handles are copied now, so that `rebuild` is pure and JAX may compile it.
    visits = walk(tree)
    kept = current_values(visits)

    def rebuild(vector: ArrayLike) -> Tree:
        if np.shape(vector) != (length,):
            raise ValueError(f"Expected a vector of length {length}; got {np.shape(vector)}.")
        flat = vector if isinstance(vector, jax.Array) else as_array(np.array(vector), dtype)
        return map_leaves(lambda visit: _refilled(visit.node, flat, slots, kept), visits)

    return vector, rebuild


def _refilled(
    node: Tree,
    flat: jax.Array,
    slots: dict[int, tuple[slice, Shape, np.dtype]],
    kept: dict[Handle, jax.Array],
) -> Tree:
    node = node.base if isinstance(node, Handle) else node
    if id(node) in slots:
        span, shape, dtype = slots[id(node)]
        part = flat[span] if jnp.issubdtype(dtype, jnp.complexfloating) else flat[span].real
        value = part.reshape(shape).astype(dtype)
    else:
        value = kept[node] if isinstance(node, Handle) else node
    return copy_with(node, value) if isinstance(node, Handle) else value

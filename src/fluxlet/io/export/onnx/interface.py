"""Tracing a model, and choosing the names, types and free axes of the file's inputs and outputs."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from fluxlet._jax_internals import name_of
from fluxlet.core import Module, following_calls
from fluxlet.core.model.printing import value_text
from fluxlet.core.rewriting.operation import keeping_operations
from fluxlet.io.export.free_sizes import doubtful_comparisons
from fluxlet.io.export.tracing import keeping_width, with_any_batch, with_fixed_weights
from fluxlet.tree import Tree

_SCOPE = "fluxlet_exported_"


class Layers:
    """Numbers the layers as they are called, so that an equation can be traced back to its own."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, Tree]] = []

    def in_scope(self, paths: list[str], layer: Tree, run: Callable[[], Tree]) -> Tree:
        if not paths and not isinstance(layer, Module):
            return run()
        self._calls.append((paths[0] if paths else "", layer))
        with jax.named_scope(f"{_SCOPE}{len(self._calls) - 1}"):
            return run()

    def title_of(self, equations: Sequence[JaxprEqn]) -> str:
        """The innermost layer around nested `equations`, of which the outermost comes first."""
        numbers = re.findall(rf"{_SCOPE}(\d+)", "/".join(map(name_of, equations)))
        if not numbers:
            return "the model"
        path, layer = self._calls[int(numbers[-1])]
        kind = type(layer).__name__ if isinstance(layer, Module) else value_text(layer)
        return f"{path} ({kind})" if path else kind


class Traced(NamedTuple):
    """A model's program. `inputs` has the dtypes that the file takes, which may be wider."""

    program: ClosedJaxpr
    inputs: dict[str, jax.ShapeDtypeStruct]
    outputs: list[str]
    layers: Layers
    comparisons: list[str]


def traced(model: Callable[..., Any], example: tuple[Any, ...]) -> Traced:
    inputs = with_any_batch(example, "fl.export_onnx(path, model, x)")
    names = _names_of_lengths(example, inputs)

    def with_free(lengths: dict[int, str]) -> Traced | None:
        # Integers need not be text, and a model may say in any way that it takes no other length.
        # A fault that has nothing to do with lengths is raised by the last line below.
        with suppress(Exception):
            return _traced(model, example, _with_lengths(inputs, lengths))
        return None

    best = with_free(names) if names else None
    for place in list(names) if best else ():
        # Two texts may be equally long by chance, unlike a text and its mask.
        if any(names[earlier] == names[place] for earlier in names if earlier < place):
            apart = names | {place: f"length_{place}"}
            other = with_free(apart)
            if best and other and len(other.comparisons) <= len(best.comparisons):
                best, names = other, apart
    return best or _traced(model, example, inputs)


def _traced(model: Callable[..., Any], example: tuple[Any, ...], inputs: tuple[Any, ...]) -> Traced:
    layers = Layers()

    def followed(*arguments: Any) -> Any:
        with following_calls(getattr(model, "__self__", model), layers.in_scope):
            return model(*arguments)

    with keeping_width(inputs), keeping_operations(), doubtful_comparisons() as comparisons:
        program, results = jax.make_jaxpr(with_fixed_weights(followed), return_shape=True)(*inputs)
    if not program.out_avals:
        raise ValueError("An exported model must return an array, but this one returns none.")
    taken: list[str] = []
    pairs = zip(_parameters(model, len(inputs)), inputs, strict=True)
    names = [name for root, tree in pairs for name in _names(root, tree, taken)]
    kinds = map(_as_given, jax.tree.leaves(example), jax.tree.leaves(inputs))
    outputs = _names("output", results, taken)
    return Traced(program, dict(zip(names, kinds, strict=True)), outputs, layers, comparisons)


def _names_of_lengths(example: tuple[Any, ...], inputs: tuple[Any, ...]) -> dict[int, str]:
    """A symbol for the second axis of token ids and their masks, by the array's place."""
    pairs = enumerate(zip(jax.tree.leaves(example), jax.tree.leaves(inputs), strict=True))
    tables = {
        place: kind
        for place, (given, kind) in pairs
        if kind is not given and kind.ndim == 2 and jax.export.is_symbolic_dim(kind.shape[0])
    }
    symbols: dict[int, str] = {}
    for place, kind in tables.items():
        if jnp.issubdtype(kind.dtype, jnp.integer):
            symbols.setdefault(kind.shape[1], f"length_{place}" if symbols else "length")
    return {place: symbols[k.shape[1]] for place, k in tables.items() if k.shape[1] in symbols}


def _with_lengths(inputs: tuple[Any, ...], names: dict[int, str]) -> Any:
    kinds, structure = jax.tree.flatten(inputs)
    for place, name in names.items():
        batch = kinds[place].shape[0]
        (length,) = jax.export.symbolic_shape(name, scope=batch.scope)
        kinds[place] = jax.ShapeDtypeStruct((batch, length), kinds[place].dtype)
    return jax.tree.unflatten(structure, kinds)


def _as_given(given: Any, kind: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Fluxlet narrows NumPy's int64, but the file should take what its example was."""
    is_wide = getattr(given, "dtype", None) == np.int64
    return jax.ShapeDtypeStruct(kind.shape, np.int64) if is_wide else kind


def _parameters(model: Callable[..., Any], count: int) -> list[str]:
    names = []
    with suppress(ValueError):  # Some built-in functions have no signature.
        parameters = inspect.signature(model).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    unnamed = ["input"] if count == 1 else [f"input_{index}" for index in range(count)]
    return (names + unnamed[len(names) :])[:count]


def _names(root: str, tree: Any, taken: list[str]) -> list[str]:
    """A new name for each array in `tree`: its keys and fields, or else `root` and its place."""
    first = len(taken)
    for path, _ in jax.tree.leaves_with_path(tree):
        is_named = path and not isinstance(path[0], jax.tree_util.SequenceKey)
        keys = jax.tree_util.keystr(path, simple=True, separator="_")
        name = keys if is_named and keys else f"{root}_{keys}" if keys else root
        while name in taken:
            name = f"{root}_{name}"
        taken.append(name)
    return taken[first:]

"""Which of a container's layers get which of its call's keywords."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

from fluxlet.core import Module, modules
from fluxlet.tree.nodes import split

AnyLayer = Callable[..., Any]
Options = dict[str, object]

# These describe the batch, so every layer that takes one needs it.
_SHARED = frozenset({"mask", "lengths", "key_lengths", "causal", "positions"})


def options_for_each(layers: Sequence[AnyLayer], options: Mapping[str, object]) -> list[Options]:
    """Each layer's keywords. One that is not shared, or that no layer takes, goes to the first."""
    routed: list[Options] = [{} for _ in layers]
    if not (options and layers):
        return routed
    taken = [_keywords(layer) for layer in layers]
    for name, value in options.items():
        spellings = {i: s for i, names in enumerate(taken) if (s := _spelling(name, names))}
        if name not in _SHARED:
            _check_only_first_takes(name, value, list(spellings))
            spellings = {}
        for index, spelling in (spellings or {0: name}).items():
            if routed[index].get(spelling) is None:
                routed[index][spelling] = value
            elif value is not None:
                raise ValueError("Expected lengths or key_lengths; got both.")
    if given := sorted(name for name in _SHARED & options.keys() if options[name] is not None):
        _warn_of_unclear([layers[i] for i, own in enumerate(routed) if not own], given[0])
    return routed


def _spelling(name: str, taken: set[str]) -> str | None:
    if name in taken:
        return name
    return "key_lengths" if name == "lengths" and "key_lengths" in taken else None


def _check_only_first_takes(name: str, value: object, takers: list[int]) -> None:
    if value is not None and (later := [index for index in takers if index]):
        raise ValueError(
            f"Only the first layer gets {name}=, but layer {later[0]} takes it too and would "
            f"run without it. Write a loop: for layer in chain: x = layer(x, {name}=...)."
        )


def _keywords(layer: AnyLayer) -> set[str]:
    """The keywords that `layer` names and, if it takes `**options`, those that it can pass on."""
    own, *inherited = _calls(layer)
    if not _takes_any(own):
        return _named(own)
    passed_on = [*map(_named, inherited), *map(_keywords, _held(layer))]
    # The constants hold the "mask" of an `options["mask"]`.
    constants = getattr(getattr(inspect.unwrap(own), "__code__", None), "co_consts", ())
    return _named(own).union(_SHARED.intersection(constants), *(passed_on or [set(_SHARED)]))


def _calls(layer: AnyLayer) -> list[AnyLayer]:
    """What a call of `layer` runs; for a Module, also the calls that it overrides."""
    if not isinstance(layer, Module):
        return [layer]
    classes = [cls for cls in type(layer).__mro__ if "__call__" in vars(cls)]
    return [vars(cls)["__call__"].__get__(layer) for cls in classes]


def _parameters(call: AnyLayer) -> list[Parameter]:
    try:
        return list(inspect.signature(call).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return []


def _named(call: AnyLayer) -> set[str]:
    kinds = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return {p.name for p in _parameters(call)[1:] if p.kind in kinds}


def _takes_any(call: AnyLayer) -> bool:
    return any(p.kind is Parameter.VAR_KEYWORD for p in _parameters(call))


def _held(node: object) -> Iterator[AnyLayer]:
    """The outermost callables inside `node`."""
    for child in parts.values if (parts := split(node)) else ():
        yield from [child] if callable(child) else _held(child)


def _warn_of_unclear(left_out: list[AnyLayer], name: str) -> None:
    """Warns of a layer that takes `**options` and holds several: it may want `name` itself."""
    for module in modules(left_out).values():
        if not callable(module) or type(module).__call__.__module__.startswith("fluxlet."):
            continue
        if _takes_any(module) and len(list(_held(module))) > 1 and not _keywords(module) & _SHARED:
            warnings.warn(
                f"{type(module).__name__} does not get {name}=, since no layer in it takes that. "
                f"To receive it, or to silence this, name it: def __call__(self, x, {name}=None).",
                stacklevel=4,
            )

"""What the functions that `fl.jit`, `fl.vmap` and `fl.remat` return have in common."""

import functools
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from fluxlet.core.types import Function
from fluxlet.tree import Tree
from fluxlet.tree.nodes import Parts, register_splitter


class Transformed:
    """A transform of `function`. It is a tree node, so a layer inside it still trains and saves."""

    def __init__(self, function: Function, /, **options: Any) -> None:
        if not callable(function):
            raise TypeError(f"Expected a function or a model; got a {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self.function, self.options = function, options

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name  # As a decorator, this has taken the name by which its function is pickled.
        return _rebuilt, (type(self), self.options, [self.function])

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{type(self).__name__}({name})"


def _rebuilt(
    cls: type[Transformed], options: Mapping[str, object], values: Sequence[Function]
) -> Transformed:
    return cls(values[0], **options)


def _split(x: Transformed) -> Parts:
    build = functools.partial(_rebuilt, type(x), x.options)
    return Parts(["function"], [x.function], build, [x.options])


register_splitter(Transformed, _split)

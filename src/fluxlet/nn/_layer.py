"""What the layers share: how they print, wait for a size, and make their weights."""

import inspect
from collections.abc import Callable
from types import EllipsisType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import ArrayType
from fluxlet.core import (
    Module,
    Param,
    as_array,
    call_text,
    defer_sizing,
    is_unsized,
    next_key,
)
from fluxlet.core.handles import frames
from fluxlet.core.types import ArrayLike
from fluxlet.nn.init import zeros
from fluxlet.ops.activations import Activation
from fluxlet.ops.dtypes import repeated_over
from fluxlet.tree import walk

Initialiser: TypeAlias = Callable[..., Any]

Init: TypeAlias = Initialiser | ArrayLike
"""An initialiser, an array, or a Param to share."""

Bias: TypeAlias = bool | Init | None
"""Whether to have a bias, or how it starts."""

InputSize: TypeAlias = int | EllipsisType
"""A size, or `...` for `fl.autosize` to fill in."""

Parts = list[tuple[str | None, Any]]


class Layer(Module):
    """Prints as the call that built it, from the attributes named like its arguments."""

    def _settings(self) -> dict[str, Any]:
        arguments = inspect.signature(type(self)).parameters
        return {name: vars(self)[name] for name in arguments if name in vars(self)}

    def _describe(self) -> str | None:
        if not getattr(type(self).__init__, "__module__", __name__).startswith("fluxlet."):
            return None  # A user's constructor has other arguments, and may add other layers.
        settings = self._settings()
        leading: list[Any] = []
        for name, argument in inspect.signature(type(self)).parameters.items():
            if settings.get(name) is None or argument.kind is not argument.POSITIONAL_OR_KEYWORD:
                break
            if leading and settings[name] is argument.default:
                break
            leading.append(settings.pop(name))
        return call_text(self, *leading, **settings)


class Sized(Layer):
    """A layer whose input size may be `...`. `_build` makes its weights once the size is known."""

    _build: Callable[..., None]

    def _build_or_wait(self, *sizes: Any, **options: Any) -> None:
        if ... in sizes:
            self._waiting = sizes, options
            defer_sizing(self)
        else:
            self._build(*sizes, **options)

    def _size_from(self, x: Any, *others: Any, **_: Any) -> None:
        self._build_for(x)

    def _build_for(self, *inputs: Any) -> None:
        sizes, options = self._waiting
        if any(np.ndim(x) == 0 for x in inputs):
            raise ValueError("Expected an input with features on its last axis; got a scalar.")
        pairs = zip(sizes, inputs, strict=True)
        self._build(*(np.shape(x)[-1] if size is ... else size for size, x in pairs), **options)
        del self._waiting

    def _settings(self) -> dict[str, Any]:
        waiting = self._waiting[1] if is_unsized(self) else {}
        shown = inspect.signature(type(self)).parameters.keys() - {"init", "hidden_init"}
        settings = super()._settings() | {name: waiting[name] for name in waiting if name in shown}
        if "bias" in settings:
            settings["bias"] = is_wanted(settings["bias"])
        return settings


class Weighted(Sized):
    """A layer with a `weight` and perhaps a `bias`, which computes in the weight's type."""

    weight: Any
    bias: Any

    def _create(
        self, init: Init, shape: tuple[int, ...], bias: Bias, bias_shape: tuple[int, ...]
    ) -> None:
        self.weight = parameter(self, "init", init, shape)
        self.bias = None
        if is_wanted(bias):
            start: Any = zeros if isinstance(bias, bool | np.bool_) else bias
            self.bias = parameter(self, "bias", start, bias_shape, self.weight.dtype)

    def _input(self, x: ArrayLike) -> jax.Array:
        return in_type_of(self.weight, x)


def is_wanted(bias: Bias) -> bool:
    return bool(bias) if isinstance(bias, bool | np.bool_) else bias is not None


def in_type_of(weight: Any, x: Any) -> jax.Array:
    """`x` in the type of `weight`, unless that would drop an imaginary part."""
    if isinstance(x, tuple) and x and all(hasattr(part, "shape") for part in x):
        raise TypeError(f"Expected an array; got a tuple of {len(x)}. Pick one of them.")
    if jnp.issubdtype(getattr(x, "dtype", float), jnp.complexfloating):
        return as_array(x, jnp.promote_types(x.dtype, weight.dtype))
    return as_array(x, weight.dtype)


def first_weight(*layers: object) -> Param | jax.ShapeDtypeStruct:
    """The Param whose type `layers` compute in, whatever wraps it; with none, a float32 scalar."""
    found = (v.node for layer in layers for v in walk(layer) if isinstance(v.node, Param))
    floats = (param for param in found if jnp.issubdtype(param.dtype, jnp.inexact))
    return next(floats, jax.ShapeDtypeStruct((), jnp.float32))


def parameter(
    layer: Module, name: str, init: Init, shape: tuple[int, ...], dtype: Any = jnp.float32
) -> Param:
    """`init` itself if it is a Param; otherwise a new one, from an initialiser or an array.

    An initialiser's result and an array of integers get the type `dtype`.
    """
    expected = f"{type(layer).__name__} expects {name}"
    if isinstance(init, Param):
        made = init
    elif callable(init):
        made = _as_param(init(next_key(), shape) if _takes_key(init) else init(shape), dtype)
    elif isinstance(init, str) or np.ndim(init) == 0:
        raise TypeError(f"{expected} to be an initialiser, an array or a Param; got {init!r}.")
    else:
        given = as_array(init)
        made = Param(given if jnp.issubdtype(given.dtype, jnp.inexact) else as_array(init, dtype))
    if made.shape != shape:
        repair = " Transpose it." if made.shape[::-1] == shape else ""
        raise ValueError(f"{expected} of shape {shape}; got {made.shape}.{repair}")
    return made


def _as_param(drawn: Any, dtype: Any) -> Param:
    if isinstance(drawn, Param) and isinstance(frames.outline(drawn.base), ArrayType):
        return drawn  # It has no numbers until a file fills it.
    drawn = as_array(drawn)
    return Param(drawn if jnp.iscomplexobj(drawn) else as_array(drawn, dtype))


def _takes_key(init: Initialiser) -> bool:
    """Whether `init` is called as JAX's initialisers are: `init(key, shape)`."""
    try:
        return next(iter(inspect.signature(init).parameters), None) in ("key", "rng")
    except ValueError:
        return False


def activated(y: jax.Array, bias: Any, activation: Activation | None) -> jax.Array:
    """`activation(y + bias)`, where either may be None."""
    if bias is not None:
        y += repeated_over(as_array(bias, y.dtype), y)
    return y if activation is None else activation(y)

"""Arithmetic on anything that has a `.value`."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from fluxlet.core.arrays import as_array, is_wide, unrounded
from fluxlet.core.types import ArrayLike, Function

Result = TypeVar("Result")
Operator: TypeAlias = Callable[["Arithmetic", ArrayLike], jax.Array]


def _unary(function: Callable[[jax.Array], Result]) -> Callable[["Arithmetic"], Result]:
    return lambda self: function(self.value)


def _forward(function: Function) -> Operator:
    return lambda self, other: function(self.value, _operand(other, self))


def _both_ways(function: Function) -> tuple[Operator, Operator]:
    return _forward(function), lambda self, other: function(_operand(other, self), self.value)


def _in_place(symbol: str) -> Operator:
    def refuse(self: "Arithmetic", other: ArrayLike) -> NoReturn:
        raise TypeError(
            f"`{symbol}=` would replace this {type(self).__name__} with a bare array. "
            f"Write handle.set_value(handle {symbol} x)."
        )

    return refuse


def _method(name: str) -> Function:
    return lambda self, *args, **kwargs: getattr(self.value, name)(*args, **kwargs)


def _operand(x: object, beside: "Arithmetic") -> object:
    # JAX would round host numbers to 32 bits on their way to meet a 64-bit array.
    if isinstance(x, float | complex | np.ndarray) and is_wide(beside):
        x = unrounded(x)
    return as_array(x) if isinstance(x, Arithmetic | np.ndarray) else x


class Arithmetic:
    """Operators and common array methods, which act on `self.value` and give arrays."""

    __slots__ = ()
    __array_priority__ = 1000

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, "+-*/")
    __ifloordiv__, __imod__, __ipow__, __imatmul__ = map(_in_place, ("//", "%", "**", "@"))
    __iand__, __ior__ = map(_in_place, "&|")
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(abs)
    __invert__, __iter__ = _unary(operator.invert), _unary(iter)
    __bool__, __int__, __float__ = _unary(bool), _unary(int), _unary(float)

    astype, reshape, transpose = map(_method, ("astype", "reshape", "transpose"))
    sum, mean, std, var, min, max = map(_method, ("sum", "mean", "std", "var", "min", "max"))
    ravel, item, tolist = map(_method, ("ravel", "item", "tolist"))

    @property
    def value(self) -> jax.Array:
        raise NotImplementedError

    def __getitem__(self, index: object) -> jax.Array:
        return self.value[index.value if isinstance(index, Arithmetic) else index]

    def __eq__(self, other: object) -> Any:
        """Two handles are equal only if they are one. Against numbers, this compares entries."""
        if isinstance(other, jax.Array | np.ndarray | np.generic | int | float | complex):
            return self.value == _operand(other, self)
        return self is other

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else ~equal

    __hash__ = object.__hash__

    def __jax_array__(self) -> jax.Array:
        return self.value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype, copy=copy)

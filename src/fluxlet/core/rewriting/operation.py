"""Array functions that stay whole in a traced program, so that rules can recognise them."""

import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import Effects, Primitive
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from fluxlet._jax_internals import ArrayType, current_trace, records_equations
from fluxlet.core.contexts import set_to

Arrays = tuple[jax.Array, ...]

_kept_whole = contextvars.ContextVar("kept_whole", default=False)


def keeping_operations(keep: bool = True) -> AbstractContextManager[None]:
    """A block in which each Operation that is traced becomes one equation."""
    return set_to(_kept_whole, keep)


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """`function` under a name. It takes arrays or None by position, and options by keyword."""

    name: str
    function: Callable[..., Sequence[jax.Array]]

    def __call__(self, *arguments: Any, **options: Hashable) -> Arrays:
        if not _is_kept_whole():
            return tuple(self.function(*arguments, **options))
        call, arrays = self.applied_to(arguments, options)
        return tuple(operation_p.bind(*arrays, call=call))

    def applied_to(
        self, arguments: Sequence[Any], options: dict[str, Hashable]
    ) -> tuple["Call", list[Any]]:
        """The parameter and the operands of the equation that stands for this call."""
        operands, structure = jax.tree.flatten(tuple(arguments))
        return Call(self, structure, tuple(sorted(options.items()))), operands


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """An Operation with its options, as a function of just the arrays among its arguments."""

    operation: Operation
    structure: PyTreeDef
    options: tuple[tuple[str, Hashable], ...]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        arguments = self.structure.unflatten(arrays)
        with keeping_operations(False):
            return list(self.operation.function(*arguments, **dict(self.options)))

    def __repr__(self) -> str:
        return self.operation.name


def _is_kept_whole() -> bool:
    return _kept_whole.get() and records_equations(current_trace())


class _Inlined(Primitive):
    """Under any transform it gives way to its function, so it needs no rule for any of them."""

    multiple_results = True

    def bind(self, *arrays: jax.Array, call: Call) -> list[jax.Array]:  # type: ignore[override]
        return super().bind(*arrays, call=call) if _is_kept_whole() else call(*arrays)


def _types_and_effects(*kinds: ArrayType, call: Call) -> tuple[list[ArrayType], Effects]:
    traced = jax.make_jaxpr(call)(*kinds)
    return traced.out_avals, traced.effects


operation_p = _Inlined("fluxlet_operation")
# JAX asks for this under `jax.ensure_compile_time_eval`.
operation_p.def_impl(lambda *arrays, call: call(*arrays))
operation_p.def_effectful_abstract_eval(_types_and_effects)
mlir.register_lowering(operation_p, mlir.lower_fun(lambda *arrays, call: call(*arrays), True))

"""Computing once what depends only on weights, and sharing it among a model's programs."""

import hashlib
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from fluxlet._jax_internals import evaluate_part
from fluxlet.core import Value
from fluxlet.core.arrays import is_wide, x64_if
from fluxlet.core.handles.frames import Cell
from fluxlet.core.tracing.tokens import Same
from fluxlet.serving.program import Program, inputs_of, needed, variables


class Fixed(Cell):
    """A cell that nothing writes to. A program takes its array as an argument."""

    __slots__ = ("array",)

    def __init__(self, array: jax.Array) -> None:
        super().__init__(array)
        self.array = array

    def __repr__(self) -> str:
        return "A weight that fl.inference prepared"


class Store:
    """The constants of a model's programs. One lasts as long as a program that reads it.

    A constant's *name* is a number that stands for how it is computed, so that another program
    which computes it in the same way finds it.
    """

    def __init__(self) -> None:
        self._names: dict[Hashable, int] = {}
        self._cells = weakref.WeakValueDictionary[Hashable, Fixed]()

    def split(self, program: Program) -> tuple[list[JaxprEqn], dict[Var, Fixed]]:
        """The equations to run in each call, and the constants that they read. Call it eagerly."""
        equations = program.equations()
        fixed = [e for e in equations if e.outvars and program.is_constant(e.outvars[0])]
        is_fixed = set(map(id, fixed))
        varying = [equation for equation in equations if id(equation) not in is_fixed]
        each_call = needed([*_not_worth_storing(fixed), *varying], program.outputs)
        wanted = list(filter(program.is_constant, inputs_of(each_call, program.outputs)))
        return each_call, self._cells_for(program, needed(fixed, wanted), wanted)

    def _cells_for(
        self, program: Program, equations: list[JaxprEqn], wanted: list[Var]
    ) -> dict[Var, Fixed]:
        names = self._names_of(program, equations, wanted)
        cells = {names[v]: cell for v in wanted if (cell := self._cells.get(names[v]))}
        missing = {names[value]: value for value in wanted if names[value] not in cells}
        arrays = _computed(program, equations, list(missing.values()))
        cells |= {name: Fixed(arrays[value]) for name, value in missing.items()}
        self._cells.update(cells)
        return {value: cells[names[value]] for value in wanted}

    def _names_of(
        self, program: Program, equations: list[JaxprEqn], wanted: list[Var]
    ) -> dict[Var, Hashable]:
        names: dict[Var, Hashable] = {
            value: self._name(_identity(program.constants[value], value))
            for value in inputs_of(equations, wanted)
        }
        for equation in equations:
            operands = (
                _identity(v.val, v) if isinstance(v, Literal) else names[v] for v in equation.invars
            )
            name = self._name((equation.primitive, tuple(equation.params.items()), *operands))
            names |= {value: (name, place) for place, value in enumerate(equation.outvars)}
        return names

    def _name(self, recipe: Hashable) -> Hashable:
        try:
            return self._names.setdefault(recipe, len(self._names))
        except TypeError:  # A parameter cannot be hashed, so the value is not shared.
            return object()


def _identity(array: Any, value: Value) -> Hashable:
    """A JAX array is known by its identity; NumPy's by its contents, since each trace copies it."""
    if isinstance(array, jax.Array):
        return Same(array)
    return value.aval, hashlib.sha256(np.asarray(array).tobytes()).digest()


def _not_worth_storing(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Broadcasts, ranges and what is made mostly of those: XLA computes them where used."""
    spread: set[Var] = set()
    found = []
    for equation in equations:
        operands = variables(equation.invars)
        largest = max(map(_size, operands), default=0)
        grows = (
            equation.primitive is lax.broadcast_in_dim_p and _size(equation.outvars[0]) > largest
        )
        if grows or spread.issuperset(v for v in operands if _size(v) == largest):
            spread.update(equation.outvars)
            found.append(equation)
    return found


def _size(value: Any) -> int:
    return value.aval.size


def _computed(
    program: Program, equations: list[JaxprEqn], wanted: list[Var]
) -> Mapping[Var, jax.Array]:
    given = {value: _on_device(program, value) for value in wanted if value in program.constants}
    outputs = [value for value in wanted if value not in given]
    if not outputs:
        return given
    equations = needed(equations, outputs)
    inputs = inputs_of(equations, outputs)

    def prepare_weights(*arrays: jax.Array) -> list[jax.Array]:
        known = dict(zip(inputs, arrays, strict=True))
        return evaluate_part(program.jaxpr, equations, known, outputs)

    values = (value for equation in equations for value in (*equation.invars, *equation.outvars))
    with x64_if(any(is_wide(value.aval) for value in values)):
        arrays = jax.jit(prepare_weights)(*(program.constants[value] for value in inputs))
    return given | dict(zip(outputs, arrays, strict=True))


def _on_device(program: Program, value: Var) -> jax.Array:
    with x64_if(is_wide(value.aval)):
        return jnp.asarray(program.constants[value])

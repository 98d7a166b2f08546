"""Translating a traced rule into instructions for the elementwise kernel.

A rule mixes arithmetic on arrays with arithmetic on single numbers, such as `1 - beta` or a count
of steps. The second kind may be anything, and stays in JAX.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive

from fluxlet._jax_internals import AnyJaxpr, bodies_of, open_jaxpr
from fluxlet.ops.kernels.elementwise import OPERATIONS, Instruction
from fluxlet.optim.engine.instructions import Place, Steps, assembled


class _Scalar(NamedTuple):
    """How one number is computed from earlier ones. A constant has no primitive."""

    primitive: Primitive | None
    params: Any
    operands: tuple[int, ...] = ()


class Formula(NamedTuple):
    """A function of numbers, a gradient and arrays, which gives new numbers and arrays.

    It is equal for all the shapes on which a rule does the same thing.
    """

    scalars: tuple[_Scalar, ...]
    columns: tuple[int, ...]
    """The numbers that `instructions` read, after one that says whether to run them."""
    kept: tuple[int, ...]
    instructions: tuple[Instruction, ...]

    def numbers(self, *given: Array) -> tuple[list[Array], list[Array]]:
        """The kernel's columns, and the numbers that the function returns."""
        values: list[Any] = list(given)
        for primitive, params, operands in self.scalars:
            if primitive is None:
                values.append(np.frombuffer(*params)[0])
            else:
                values.append(primitive.bind(*(values[k] for k in operands), **dict(params)))
        return [values[k] for k in self.columns], [values[k] for k in self.kept]


def translated(jaxpr: ClosedJaxpr, numbers: int, arrays: int) -> Formula | None:
    """The formula, if any, of `(*numbers, gradient, *arrays) -> (*new arrays, *any numbers)`."""
    gradient: Any = jaxpr.in_avals[numbers]
    translation = _Translation(gradient.shape, numbers, 1 + arrays)
    inputs = [Place(False, k) for k in range(numbers)]
    try:
        outputs = translation.call(jaxpr, inputs + [Place(True, k) for k in range(1 + arrays)])
    except _NotElementwise:
        return None
    if any(place.is_array for place in outputs[arrays:]):
        return None
    return translation.finish(outputs[:arrays], outputs[arrays:])


class _NotElementwise(Exception):
    pass


_CALLS = {"jit", "closed_call", "custom_jvp_call"}
_SAME = {"copy", "copy_p", "stop_gradient", "real"}
_MIRRORED = {"gt": "lt", "ge": "le"}
_LOGICAL = {"and": "min", "or": "max", "xor": "ne"}


class _Translation:
    def __init__(self, shape: tuple[int, ...], numbers: int, arrays: int) -> None:
        self.shape, self.numbers, self.arrays = shape, numbers, arrays
        self.scalars: dict[_Scalar, Place] = {}
        self.steps: dict[tuple[str, tuple[Place, ...]], Place] = {}

    def call(self, body: AnyJaxpr, operands: Sequence[Place]) -> list[Place]:
        jaxpr = open_jaxpr(body)
        if jaxpr.constvars or jaxpr.effects:
            raise _NotElementwise
        places = dict(zip(jaxpr.invars, operands, strict=True))

        def read(value: Any) -> Place:
            is_literal = isinstance(value, Literal)
            return self._constant(value.val, value.aval.dtype) if is_literal else places[value]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            places.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def finish(self, arrays: Sequence[Place], kept: Sequence[Place]) -> Formula:
        # A result that is one of the inputs is copied, since that may be overwritten first.
        computed = set(self.steps.values())
        results = [place if place in computed else self._step("copy", place) for place in arrays]
        steps: Steps = {place: step for step, place in self.steps.items()}
        columns, instructions = assembled(steps, results)
        return Formula(tuple(self.scalars), columns, tuple(x.number for x in kept), instructions)

    def _equation(self, equation: JaxprEqn, operands: list[Place]) -> list[Place]:
        primitive, bodies = equation.primitive, bodies_of(equation)
        if primitive.name in _CALLS:
            return self.call(bodies[0], operands)
        if bodies or primitive.multiple_results:
            raise _NotElementwise
        types: list[Any] = [value.aval for value in (*equation.invars, *equation.outvars)]
        if not any(kind.shape for kind in types) and not any(x.is_array for x in operands):
            params = tuple(equation.params.items())
            return [self._scalar(_Scalar(primitive, params, tuple(x.number for x in operands)))]
        if any(t.shape not in ((), self.shape) or t.dtype not in (np.float32, bool) for t in types):
            raise _NotElementwise
        if primitive.name == "broadcast_in_dim" and not types[0].shape:
            return operands
        return [self._elementwise(primitive.name, equation.params, operands, types[-1].dtype)]

    def _elementwise(self, name: str, params: Any, operands: list[Place], dtype: Any) -> Place:
        if name in _SAME or (name == "convert_element_type" and dtype == np.float32):
            return operands[0]
        if name in _MIRRORED:
            return self._step(_MIRRORED[name], *operands[::-1])
        if name in _LOGICAL:
            return self._step(_LOGICAL[name], *operands)
        if name == "not":
            return self._step("sub", self._constant(1), *operands)
        if name == "rsqrt":
            return self._step("div", self._constant(1), self._step("sqrt", *operands))
        if name == "square" or (name == "integer_pow" and params["y"] == 2):
            return self._step("mul", *operands, *operands)
        if name in OPERATIONS and len(operands) == (3 if name == "select_n" else len(operands)):
            return self._step(name, *operands)
        raise _NotElementwise

    def _step(self, name: str, *operands: Place) -> Place:
        return self.steps.setdefault((name, operands), Place(True, self.arrays + len(self.steps)))

    def _scalar(self, scalar: _Scalar) -> Place:
        return self.scalars.setdefault(scalar, Place(False, self.numbers + len(self.scalars)))

    def _constant(self, value: Any, dtype: Any = np.float32) -> Place:
        if np.ndim(value):
            raise _NotElementwise
        return self._scalar(_Scalar(None, (np.asarray(value, dtype).tobytes(), dtype)))

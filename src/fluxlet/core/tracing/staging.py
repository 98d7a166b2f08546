"""Tracing a function once into a pure one, whatever handles it turns out to touch.

Nobody knows beforehand which handles a function will read. So it is traced inside a second trace,
which supplies a new tracer for each. JAX records those as constants of the function, and we put the
real values in their places whenever it is evaluated.
"""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
from jax.errors import UnexpectedTracerError
from jax.extend.core import ClosedJaxpr, Primitive

from fluxlet._jax_internals import (
    ArrayType,
    Trace,
    Tracer,
    current_trace,
    eval_jaxpr,
    has_local_derivative,
    on_trace,
    trace_of,
)
from fluxlet.core.arrays import array_signature, is_wide, type_of
from fluxlet.core.handles import frames, signals
from fluxlet.core.handles.frames import Cell, Frame
from fluxlet.core.rewriting.graph import Value
from fluxlet.core.rewriting.operation import keeping_operations
from fluxlet.core.rewriting.rewrite import rewriting_is_on, rewritten
from fluxlet.core.tracing.collector import collector_paused
from fluxlet.core.tracing.packing import Packing, pack
from fluxlet.core.types import ArraySignature, Contents, Operand, Outline
from fluxlet.tree import Tree

Signature: TypeAlias = tuple[ArraySignature | None, Hashable]
"""A cell's `array_signature` and its flags."""

Dependency: TypeAlias = tuple[object, str | None]
"""An object and the name of one of its attributes, or None for all of them."""

Outputs: TypeAlias = tuple[list[jax.Array], list[Contents]]
"""The arrays that a function returned, and what it wrote to cells."""

_unknown = Primitive("fluxlet_unknown")
_unknown.def_abstract_eval(lambda *, kind: kind)


class Pure:
    """A traced function: `pure(arguments, values read) -> (results, values written)`."""

    def __init__(
        self, closed: ClosedJaxpr, inputs: Sequence[Contents], outputs: Tree, *, outermost: bool
    ) -> None:
        places = {id(tracer): place for place, tracer in enumerate(inputs)}
        self.jaxpr = rewritten(closed.jaxpr, last=outermost) if rewriting_is_on() else closed.jaxpr
        self._structure = jax.tree.structure(outputs)
        self._sources = [places.get(id(constant)) for constant in closed.consts]
        self._constants = [None if id(c) in places else c for c in closed.consts]
        self.result_types, self.written_types = jax.tree.unflatten(
            self._structure, closed.out_avals
        )
        self.has_effects = bool(closed.effects)
        variables = (*self.jaxpr.constvars, *(v for eqn in closed.eqns for v in eqn.outvars))
        self.is_wide = any(is_wide(variable.aval) for variable in variables)

    def __call__(self, arguments: Sequence[Operand], values: Sequence[Contents]) -> Outputs:
        return self.evaluate(arguments, values)[0]

    def evaluate(
        self, arguments: Sequence[Operand], values: Sequence[Contents], also: Sequence[Value] = ()
    ) -> tuple[Outputs, list[jax.Array]]:
        """The outputs, and the arrays that some other values of `jaxpr` had."""
        inputs = [*arguments, *values]
        pairs = zip(self._sources, self._constants, strict=True)
        constants = [constant if source is None else inputs[source] for source, constant in pairs]
        outputs = self.jaxpr.outvars
        jaxpr = self.jaxpr.replace(outvars=[*outputs, *also]) if also else self.jaxpr
        arrays = eval_jaxpr(jaxpr, constants)
        return jax.tree.unflatten(self._structure, arrays[: len(outputs)]), arrays[len(outputs) :]

    def has_local_derivatives(self) -> bool:
        return any(map(has_local_derivative, self.jaxpr.eqns))

    def captured(self) -> list[Tracer]:
        """The values of other traces that the function used."""
        return [value for value in self._constants if isinstance(value, Tracer)]

    def uses_values_of(self, traces: Sequence[Trace]) -> bool:
        return any(trace_of(value) is trace for value in self._constants for trace in traces)


@dataclass
class Staged:
    """What tracing a function found."""

    pure: Pure
    packing: Packing
    """Makes the function's result from the arrays that `pure` returns."""
    reads: list[Cell]
    writes: list[Cell]
    assumed: dict[Cell, Signature]
    """The signature of each cell that was read, written or merely looked at."""
    noted: list[Dependency]
    """The objects, or attributes of them, on which the function said that it depends."""

    def run(self, pure: Callable[..., Outputs], arguments: Sequence[Operand]) -> Tree:
        """The result of `pure`, which is ours or a transform of it, on the cells as they are."""
        results, written = pure(arguments, [frames.read(cell) for cell in self.reads])
        frames.write(dict(zip(self.writes, written, strict=True)))
        return self.packing.unpack(results)


def stage(
    f: Callable[[list[jax.Array]], Tree],
    kinds: Sequence[ArrayType],
    *,
    numbers: tuple[type, ...] = (),
    resized: Mapping[Cell, ArrayType] | None = None,
) -> Staged:
    """Trace `f` on a list of arrays of the types `kinds`, running no arithmetic.

    Results of the types `numbers` become arrays. `resized` gives some cells another type.
    """
    outermost = running_pass.get() is None
    trace = functools.partial(_trace, f, kinds, numbers, resized or {}, outermost)
    with signals.tracing, collector_paused():
        return _under_the_pass(trace)


def _under_the_pass(trace: Callable[[], Staged]) -> Staged:
    if running_pass.get() or not rewriting_is_on():
        return trace()
    # `call_rewritten` ends a trace early. That breaks a custom derivative which closes over a
    # traced value, and a value that a loss passes out through a list. Those are traced again.
    with suppress(UnexpectedTracerError):
        rewriting = RunningPass(stages_ahead=True)
        staged = rewriting.run(trace)
        if not (rewriting.delayed_a_derivative or staged.pure.uses_values_of(rewriting.ended)):
            return staged
    return RunningPass(stages_ahead=False).run(trace)


@dataclass
class RunningPass:
    """The outermost `stage`, with the rewrite pass on."""

    stages_ahead: bool
    """Whether `call_rewritten` traces its function."""
    ended: list[Trace] = field(default_factory=list)
    """The traces that it made."""
    delayed_a_derivative: bool = False
    """Whether it made a custom derivative run late, when a loop may have changed its variables."""

    def run(self, trace: Callable[[], Staged]) -> Staged:
        def kept_whole() -> Staged:
            running_pass.set(self)
            with keeping_operations():
                return trace()

        return contextvars.copy_context().run(kept_whole)


running_pass = contextvars.ContextVar[RunningPass | None]("running_pass", default=None)


def _trace(
    f: Callable[[list[jax.Array]], Tree],
    kinds: Sequence[ArrayType],
    numbers: tuple[type, ...],
    resized: Mapping[Cell, ArrayType],
    outermost: bool,
) -> Staged:
    frame = StagingFrame(resized)
    found: list[Any] = []

    def evaluate(arguments: list[jax.Array]) -> tuple[list[Operand], list[Contents]]:
        arrays, packing = pack(f(arguments), numbers, frame)
        found.append(packing)
        return arrays, list(frame.written.values())

    def supply() -> None:
        frame.supplier = current_trace()
        arguments = [frame.unknown(kind) for kind in kinds]
        trace = jax.make_jaxpr(lambda: frame.run(evaluate, arguments), return_shape=True)
        closed, outputs = trace()
        inputs = [*arguments, *frame.reads.values()]
        found.append(Pure(closed, inputs, outputs, outermost=outermost))

    jax.make_jaxpr(supply)()
    packing, pure = found
    noted = [(holder, name) for (_, name), holder in frame.noted.items()]
    return Staged(pure, packing, list(frame.reads), list(frame.written), frame.assumed, noted)


def signature(cell: Cell) -> Signature:
    """All that a traced function can assume about `cell`."""
    return array_signature(frames.outline(cell)), cell._flags()


class StagingFrame(Frame):
    def __init__(self, resized: Mapping[Cell, ArrayType]) -> None:
        super().__init__()
        self.resized = resized
        self.supplier: Trace = None
        self.reads: dict[Cell, Contents] = {}
        self.assumed: dict[Cell, Signature] = {}
        # Weakly, so that Modules which the function makes and drops are forgotten.
        self.noted = weakref.WeakValueDictionary[tuple[int, str | None], object]()

    def unknown(self, kind: ArrayType | None) -> Contents:
        with on_trace(self.supplier):
            return None if kind is None else _unknown.bind(kind=kind)

    def fetch(self, cell: Cell) -> Contents:
        self.reads[cell] = self.unknown(type_of(self.outline(cell)))
        return self.reads[cell]

    def outline(self, cell: Cell) -> Outline:
        like = super().outline(cell)
        if cell not in self.values:
            # The flags as the function found them; the array as last seen, since `eagerly` may
            # have replaced it.
            flags = self.assumed[cell][1] if cell in self.assumed else cell._flags()
            self.assumed[cell] = array_signature(like), flags
        return like if cell in self.values else self.resized.get(cell, like)

    def note(self, holder: object, name: str | None) -> None:
        self.noted[id(holder), name] = holder
        super().note(holder, name)

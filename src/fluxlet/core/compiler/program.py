"""A traced function as an executable, and running it on the arrays in handles."""

import functools
import time
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from fluxlet._jax_internals import nans_are_debugged
from fluxlet.core.arrays import array_signature, placement, private_copy, unrounded, x64_if
from fluxlet.core.compiler.trained_layers import TrainedLayers
from fluxlet.core.handles import frames
from fluxlet.core.handles.frames import Cell, Revision
from fluxlet.core.handles.locking import ATOMIC, LOCK
from fluxlet.core.handles.random import PROCESS_STREAM
from fluxlet.core.model.module import Module
from fluxlet.core.tracing.collector import collector_paused
from fluxlet.core.tracing.dependencies import Watch
from fluxlet.core.tracing.snapshot import Snapshot
from fluxlet.core.tracing.staging import Staged, signature
from fluxlet.core.tracing.tokens import Token
from fluxlet.core.types import Contents, Function, MaybeNone, Operand
from fluxlet.tree import Tree

Platforms: TypeAlias = tuple[str, ...] | None
"""The platforms to lower for; None means that of the arrays."""

STALE = object()
"""What a `Binding` returns in place of a result when its program no longer fits the handles."""


class Program:
    """One trace of a function. It refers to cells by their positions in `assumed`.

    If the watch reaches all that the function touched, the program serves any tree of the same
    structure, and holds no handle. Otherwise it is anchored to the handles that it was traced with.
    One that `widens` takes Python's and NumPy's floats as float64.
    """

    def __init__(self, staged: Staged, watch: Watch, name: str, *, widens: bool) -> None:
        self.pure, self.packing, self.name = staged.pure, staged.packing, name
        self.widens = widens
        cells, self.assumed = list(staged.assumed), list(staged.assumed.values())
        numbers = {cell: number for number, cell in enumerate(cells)}
        self.reads = [numbers[cell] for cell in staged.reads]
        self.writes = [numbers[cell] for cell in staged.writes]
        self._plan_donation(numbers.get(PROCESS_STREAM))

        self._unreached = [(x, name) for x, name in staged.noted if name or not watch.has(x)]
        self._unreached_tokens = self.watch_unreached().tokens
        places = {id(member): place for place, member in enumerate(watch.members)}
        anchored = self._unreached or not self.packing.plain or set(map(id, cells)) - places.keys()
        self._anchors = self._anchors_of(watch) if anchored else None
        self._cells: list[Any] = cells if anchored else [places[id(cell)] for cell in cells]

        self.executable: Function | MaybeNone = None
        self.compile_seconds = 0.0
        self.changes_signatures: bool | None = None
        self.last_used = 0
        self.trained = TrainedLayers()

    def cells_in(self, watch: Watch) -> list[Cell] | None:
        """The cells to run on for the objects of `watch`, or None if they are not ours."""
        if self._anchors is None:
            return [watch.members[place] for place in self._cells]
        same = list(map(id, self._anchors)) == list(map(id, self._anchors_of(watch)))
        return self._cells if same else None

    def bind(self, watch: Watch) -> "Binding | None":
        """This program ready to run on the objects of `watch`, if it is right for them."""
        cells = self.cells_in(watch)
        if cells is None or not self.fits(cells):
            return None
        unreached = self.watch_unreached()
        if unreached.tokens != self._unreached_tokens:
            return None
        unreached.snapshot.extend(watch.snapshot)
        return Binding(self, cells, unreached.snapshot)

    def fits(self, cells: Sequence[Cell]) -> bool:
        return list(map(signature, cells)) == self.assumed

    def watch_unreached(self) -> Watch:
        """A watch on what the function depends on, but only tracing it could find."""
        watch = Watch()
        for holder, name in self._unreached:
            if name:
                watch.add_attribute(holder, name)
            else:
                watch.add(type(holder).__name__, holder)
        watch.complete()
        return watch

    def unreached_change(self) -> tuple[Watch, list[Token]]:
        return self.watch_unreached(), self._unreached_tokens

    @functools.cached_property
    def inner(self) -> Function:
        """The program as a function that other transforms can trace."""
        return self._taking_arguments(jax.jit(self.pure), 0)

    def compile(self, cells: Sequence[Cell], arguments: Sequence[Operand]) -> None:
        if self.executable is None:
            # Only a function that JAX compiles itself can trace a NaN back.
            debugging, start = nans_are_debugged(), time.perf_counter()
            function = self.jitted(cells) if debugging else self.lower(cells, arguments).compile()
            self.executable = self._taking_arguments(function, 2)
            self.compile_seconds = time.perf_counter() - start

    def call(
        self, donated: list[Contents], kept: list[Contents], arguments: Sequence[Operand]
    ) -> tuple[list[Contents], list[jax.Array]]:
        """What the executable computes: the contents of the `stored` cells, and the results."""
        values = dict(zip(self.donated + self.kept, donated + kept, strict=True))
        results, written = self.pure(arguments, [values[number] for number in self.reads])
        new = dict(zip(self.writes, written, strict=True))
        return [new[number] for number in self.stored], results

    def inputs(self, cells: Sequence[Cell]) -> list[list[Any]]:
        """What the `donated` and the `kept` among `cells` hold."""
        return [[cells[n]._stored() for n in group] for group in (self.donated, self.kept)]

    def jitted(self, cells: Sequence[Cell], call: Function | None = None) -> jax.stages.Wrapped:
        """`call`, by default ours, as a donating JAX function that leaves arrays where they are."""
        types = dict(zip(self.writes, self.pure.written_types, strict=True))
        shardings = [types[n] and placement(cells[n]._stored()) for n in self.stored]
        return self._donating(call or self.call, out_shardings=(shardings, None))

    @collector_paused()
    def lower(
        self,
        cells: Sequence[Cell],
        arguments: Sequence[Operand],
        platforms: Platforms = None,
        device: jax.Device | None = None,
    ) -> jax.stages.Lowered:
        """For where the arrays are, or as if they were all on `device`."""
        inputs = *self.inputs(cells), prepared(arguments, self.widens)
        if device is None:
            traced = self.jitted(cells).trace(*inputs)
        else:
            traced = self._donating(self.call).trace(*_types_on(device, inputs))
        # Some of JAX's lowering rules, such as argmax's, fail on float64 unless x64 is on.
        with x64_if(self.pure.is_wide):
            return traced.lower(lowering_platforms=platforms)

    def _donating(self, call: Function, **options: Any) -> jax.stages.Wrapped:
        def run(donated: Tree, kept: Tree, arguments: Tree) -> Tree:
            return call(donated, kept, arguments)

        run.__name__ = run.__qualname__ = self.name
        return jax.jit(run, donate_argnums=0, **options)

    def _taking_arguments(self, function: Function, place: int) -> Function:
        def widening(*inputs: Sequence[Operand]) -> Tree:
            return function(*inputs[:place], prepared(inputs[place], True), *inputs[place + 1 :])

        return widening if self.widens else function

    def _plan_donation(self, process_stream: int | None) -> None:
        types = dict(zip(self.writes, self.pure.written_types, strict=True))
        types.pop(process_stream, None)  # type: ignore[arg-type]
        replaced = () if self.pure.has_effects else (n for n in self.reads if types.get(n))
        self.donated = [number for number in replaced if self.assumed[number][0]]
        donated = set(self.donated)
        self.kept = [number for number in self.reads if number not in donated]
        # JAX pairs donated inputs with outputs in order, so each array is updated in place.
        self.stored = self.donated + [number for number in types if number not in donated]

    def _anchors_of(self, watch: Watch) -> list[Cell | Module]:
        return [m for m in watch.members if isinstance(m, Cell) or not self.packing.plain]


class Binding:
    """A program with the cells that it runs on, for as long as `snapshot` is intact.

    One that is not `reusable` serves only the call that traced it.
    """

    def __init__(self, program: Program, cells: list[Cell], snapshot: Snapshot) -> None:
        self.program, self.cells, self.snapshot = program, cells, snapshot
        self.guards: list[weakref.ref[Module]] = []
        self._donated = [cells[number] for number in program.donated]
        self._kept = [cells[number] for number in program.kept]
        self._stored = [cells[number] for number in program.stored]
        self._revision = -1
        self.reusable = True

    def run(self, arguments: Sequence[Operand]) -> Tree:
        """The function's result, having stored what it wrote."""
        program = self.program
        if program.pure.has_effects:
            return self._run_with_callbacks(arguments)
        results = self.dispatch(program.executable, arguments)
        return results if results is STALE else program.packing.unpack(results)

    def dispatch(self, executable: Function, arguments: Sequence[Operand]) -> Tree:
        """Run an executable of the program and store what it wrote, as one indivisible act."""
        with ATOMIC if self._stored else LOCK:
            if self._revision != Revision.number and not self._still_fits():
                return STALE
            donated = [_reclaimed(cell) if cell._lent else cell._array for cell in self._donated]
            kept = [cell._array for cell in self._kept]
            written, results = executable(donated, kept, arguments)
            for cell, array in zip(self._stored, written):  # noqa: B905  # Checking costs time.
                cell._array = array
            if self.program.changes_signatures is not False:
                self._note_changes(written)
        return results

    def run_nested(self, arguments: Sequence[Operand]) -> Tree:
        """Run under a transform that is not itself being compiled, such as an eager gradient."""
        program, cells = self.program, self.cells
        results, written = program.inner(arguments, [frames.read(cells[n]) for n in program.reads])
        frames.write({cells[n]: array for n, array in zip(program.writes, written, strict=True)})
        return program.packing.unpack(results)

    def _run_with_callbacks(self, arguments: Sequence[Operand]) -> Tree:
        """A callback may fail, or wait for a handle: so hold no lock, and store only on success."""
        program = self.program
        with LOCK:
            if self._revision != Revision.number and not self._still_fits():
                return STALE
            kept = [frames.read(cell) for cell in self._kept]
        written, results = jax.block_until_ready(program.executable([], kept, arguments))
        frames.write(dict(zip(self._stored, written, strict=True)))
        return program.packing.unpack(results)

    def _still_fits(self) -> bool:
        revision = Revision.number
        if fits := not self.reusable or self.program.fits(self.cells):
            self._revision = revision
        return fits

    def _note_changes(self, written: list[Contents]) -> None:
        """Learn whether the program changes a signature, as by filling a `.grad` slot."""
        program = self.program
        if program.changes_signatures is None:
            before = [program.assumed[number][0] for number in program.stored]
            program.changes_signatures = list(map(array_signature, written)) != before
        if program.changes_signatures:
            Revision.advance()


def prepared(arguments: Sequence[Operand], widens: bool) -> Sequence[Operand]:
    """The arguments as a program takes them."""
    return list(map(unrounded, arguments)) if widens else arguments


def _types_on(device: jax.Device, arrays: Tree) -> Tree:
    """Stand-ins for `arrays`, since a device that only compiles can hold none."""
    there = jax.sharding.make_single_device_sharding(device)

    def stand_in(array: Operand) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(array)
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, weak_type=kind.weak_type, sharding=there
        )

    return jax.tree.map(stand_in, arrays)


def _reclaimed(cell: Cell) -> jax.Array:
    """Give `cell` an array that is its alone, and so may be donated."""
    cell._array = private_copy(cell._array)
    cell._lent = False
    return cell._array

"""Running a compiled function on copies of the state that it changes."""

import functools
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from fluxlet._jax_internals import name_of, without_dead_code
from fluxlet.core.arrays import as_array
from fluxlet.core.compiler.jit import Jit, _Request
from fluxlet.core.compiler.program import Binding, Program, prepared
from fluxlet.core.handles.frames import Cell
from fluxlet.core.handles.random import PROCESS_STREAM
from fluxlet.core.types import Function
from fluxlet.tree import Tree


class Recording(NamedTuple):
    """A function's jaxpr, with arrays to run it on."""

    jaxpr: ClosedJaxpr
    inputs: list[jax.Array]
    sources: list[str | Cell]
    """Where each input is from: a path among the arguments, or a cell."""
    is_wide: bool


class Rehearsal(Jit):
    """Its calls cost what real ones do, but write to copies of the handles, which it keeps."""

    def compiled_text(self, /, *args: object) -> str:
        """Compile the program for calls with these arguments, and return XLA's optimised HLO."""
        request = _Request(self.function, args, {})
        binding = self._find(request)
        program = binding.program
        # JAX's cache on disk ignores the names of operations, but not that of the program.
        names = repr(list(map(name_of, program.pure.jaxpr.eqns)))
        program.name = f"{self._name}_{zlib.crc32(names.encode()):08x}"
        compiled = program.lower(binding.cells, request.arrays).compile()
        program.executable = program._taking_arguments(compiled, 2)
        return compiled.as_text() or ""

    def idler(self, /, *args: object) -> Callable[[], AbstractContextManager[None]]:
        """Makes blocks in which such calls pass their arrays to a program that computes nothing."""
        request = _Request(self.function, args, {})
        binding = self._find(request)
        program = binding.program
        inputs = *program.inputs(binding.cells), prepared(request.arrays, program.widens)
        types = dict(zip(program.writes, program.pure.written_types, strict=True))
        made = [types[n] for n in program.stored[len(program.donated) :]], program.pure.result_types

        def nothing(donated: list[jax.Array], *_: Tree) -> Tree:
            stored, results = jax.tree.map(jnp.zeros_like, made)
            return [*donated, *stored], results

        jitted = jax.jit(nothing, donate_argnums=0, keep_unused=True)
        idle = program._taking_arguments(jitted.lower(*inputs).compile(), 2)
        return functools.partial(_running, program, idle)

    def recording(self, pick: Function, /, *args: object) -> Recording:
        """A call that is not run. Its outputs are `pick(result, the new contents by cell)`."""
        request = _Request(self.function, args, {})
        binding = super()._find(request)
        program, count = binding.program, len(request.arrays)
        reads, writes = ([binding.cells[n] for n in ns] for ns in (program.reads, program.writes))
        filled = [cell for cell in reads if cell._stored() is not None]

        def call(*inputs: jax.Array) -> Tree:
            values = dict(zip(filled, inputs[count:], strict=True))
            results, written = program.pure(inputs[:count], list(map(values.get, reads)))
            return pick(program.packing.unpack(results), dict(zip(writes, written, strict=True)))

        arguments = prepared(request.arrays, program.widens)
        inputs = list(map(as_array, (*arguments, *(_Copy(cell)._array for cell in filled))))
        paths = [visit.path[2:] for visit in request.visits if request.taken[visit.index]]
        closed = jax.make_jaxpr(call)(*inputs)
        jaxpr = closed.replace(jaxpr=without_dead_code(closed.jaxpr))
        return Recording(jaxpr, inputs, [*paths, *filled], program.pure.is_wide)

    def _find(self, request: _Request) -> Binding:
        real = super()._find(request)
        changed = {PROCESS_STREAM, *(real.cells[number] for number in real.program.writes)}
        cells = [_Copy(cell) if cell in changed else cell for cell in real.cells]
        binding = Binding(real.program, cells, real.snapshot)
        binding.reusable = real.reusable
        return binding


@contextmanager
def _running(program: Program, executable: Function) -> Iterator[None]:
    own, program.executable = program.executable, executable
    try:
        yield
    finally:
        program.executable = own


class _Copy(Cell):
    """A cell that starts with the array of another, and passes for it in a signature."""

    __slots__ = ("_original",)

    def __init__(self, original: Cell) -> None:
        # Reading the process's stream would advance it.
        super().__init__(original._stored())
        self._original = original

    def _flags(self) -> Hashable:
        return self._original._flags()

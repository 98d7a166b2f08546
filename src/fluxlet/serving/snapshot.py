"""A model as it was at one moment, which can be traced again for each new shape."""

import contextlib
from collections.abc import Iterator, Sequence
from types import FunctionType

import jax
from jax.typing import DTypeLike

from fluxlet._jax_internals import ArrayType
from fluxlet.core import Handle, Module, RandomStream, atomic, mode, params_as
from fluxlet.core.arrays import type_of
from fluxlet.core.compiler.trace_checks import refuse_new_leaks, warn_of_unwatched
from fluxlet.core.handles.frames import Cell
from fluxlet.core.handles.random import current_stream
from fluxlet.core.model.module import restore_attributes
from fluxlet.core.tracing.dependencies import Watch
from fluxlet.core.tracing.host_random_check import Generators, refusing_global_draws
from fluxlet.core.tracing.packing import Packing, call_packed
from fluxlet.core.tracing.staging import Staged, stage
from fluxlet.core.types import Function
from fluxlet.serving.constants import Fixed
from fluxlet.serving.copying import Copier
from fluxlet.tree import Tree


class Snapshot:
    """A copy of a model, and the array of each handle within its reach.

    What cannot be copied, such as a plain object that holds a model, is watched instead.

    Attributes:
        is_whole: Whether `model` alone makes this again: nothing with weights is shared with the
            original, and no function was made anew.
    """

    def __init__(self, model: Function) -> None:
        copier = Copier()
        with atomic():
            self.model = copier(model)
            watch, own = self._watch(), set(map(id, copier.made))
            handles = [member for member in watch.members if isinstance(member, Handle)]
            self._streams = {h for h in handles if isinstance(h, RandomStream) and id(h) in own}
            self.arrays: dict[Cell, jax.Array] = {
                handle: handle.value for handle in handles if handle not in self._streams
            }
        has_functions = any(isinstance(copy, FunctionType) for copy in copier.made)
        self.is_whole = not has_functions and own.issuperset(map(id, handles))
        self._tokens = watch.tokens
        warn_of_unwatched("fl.inference", [watch], set())

    def array_of(self, cell: Cell) -> jax.Array | None:
        """The array for a cell that `stage` lists, or None for random state, which moves on."""
        return cell.array if isinstance(cell, Fixed) else self.arrays.get(cell)

    def stage(
        self, arguments: Packing, kinds: Sequence[ArrayType], dtype: DTypeLike | None
    ) -> Staged:
        """The model traced in test mode, with its Params read as `dtype`. Call it eagerly."""

        def call(arrays: list[jax.Array]) -> Tree:
            with mode(False), params_as(dtype):
                return call_packed(self.model, arguments, arrays)

        with self._unchanged(), refusing_global_draws(self.model):
            staged = stage(call, kinds, resized={c: type_of(a) for c, a in self.arrays.items()})
        streams = {*self._streams, current_stream()}
        if changed := [cell for cell in staged.writes if cell not in streams]:
            raise ValueError(
                f"fl.inference keeps its model's state fixed, but this one changes "
                f"{', '.join(map(repr, changed[:4]))}. Use fl.jit for a model that has a cache or "
                "writes to a Buffer, and fl.testmode for layers that are pinned to train mode."
            )
        for cell in staged.reads:
            if cell not in streams and self.array_of(cell) is None:
                raise ValueError(
                    f"fl.inference has no snapshot of {cell!r}, which it could not find from the "
                    "model. Hold it in a Module, or in a variable that the function names."
                )
        return staged

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Checks that nothing was edited before the block, and undoes what it does to Modules."""
        before = self._watch()
        self._refuse_edits(before)
        generators = Generators(before)
        saved = [(m, vars(m).copy()) for m in before.members if isinstance(m, Module)]
        try:
            yield
            after = self._watch()
            refuse_new_leaks(before, after)
            generators.refuse_draws(after)
        finally:
            for layer, original in saved:
                restore_attributes(layer, original)
            self._tokens = self._watch().tokens

    def _refuse_edits(self, watch: Watch) -> None:
        for position, (now, then) in enumerate(zip(watch.tokens, self._tokens, strict=False)):
            if now != then:
                raise ValueError(
                    f"These arguments need a new program, but {watch.label(position)} has changed "
                    "since fl.inference was called, and is not something that it can copy. Call "
                    "fl.inference again, or hold that in a Module."
                )

    def _watch(self) -> Watch:
        watch = Watch()
        watch.add("", self.model)
        watch.complete()
        return watch

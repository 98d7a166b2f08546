"""Where a handle's value is kept: in its cell, or in the frame of a running transform.

A transform never puts a tracer in a cell that is older than itself. It opens a frame, which answers
reads and collects writes; the writes leave the trace as outputs and are replayed on the frame
outside. So ties, nesting and other threads need no care, and a failed transform changes nothing.
"""

import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Self, TypeVar

from fluxlet._jax_internals import (
    EAGER,
    Trace,
    Tracer,
    current_trace,
    outside_traces,
    past_uncached,
)
from fluxlet.core.arrays import array_signature
from fluxlet.core.contexts import set_to
from fluxlet.core.handles.locking import LOCK, atomic
from fluxlet.core.types import Contents, Outline

_frame: contextvars.ContextVar["Frame | None"] = contextvars.ContextVar("frame", default=None)
_clock = itertools.count(1)

current_frame = _frame.get

Listener = Callable[[object, str | None], None]
_listeners = contextvars.ContextVar[tuple[Listener, ...]]("listeners", default=())

Result = TypeVar("Result")
CellT = TypeVar("CellT", bound="Cell")


class RawTransformError(TypeError):
    """A handle was used under one of JAX's own transforms."""


class Revision:
    """`number` moves whenever any cell's signature does, which spares compiled calls the check."""

    number = 0

    @classmethod
    def advance(cls) -> None:
        cls.number = next(_clock)


class Cell:
    """A place that holds an array, or None.

    `_lent` says that someone else may hold the array too, so that it must not be donated.
    """

    __slots__ = ("__weakref__", "_array", "_born", "_lent", "_trace")

    def __init__(self, array: Contents) -> None:
        self._array, self._lent = array, True
        self._trace = current_trace()
        self._born = 0 if self._trace is EAGER else next(_clock)

    def _stored(self) -> Contents:
        """Something with the shape, dtype and sharding of the stored array."""
        return self._array

    def _flags(self) -> Hashable:
        """What a traced function can tell about this cell, besides its array's type."""
        return None

    def _store(self, array: Contents, lent: bool = True) -> None:
        with LOCK:
            if not _interchangeable(self._stored(), array):
                Revision.advance()
            self._lent = True
            self._array = array
            self._lent = lent


class Frame:
    """The values of cells inside one transform. Make it outside the transform and `run` inside."""

    def __init__(self) -> None:
        self.parent, self.outer_trace = current_frame(), current_trace()
        self.trace, self.born = self.outer_trace, next(_clock)
        self.values: dict[Cell, Contents] = {}
        self.written: dict[Cell, Contents] = {}

    def run(self, f: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        """Call `f` in this frame. Nothing, not even an interrupt, can leave the frame open."""
        self.trace, context = current_trace(), contextvars.copy_context()
        context.run(_frame.set, self)
        return context.run(f, *args, **kwargs)

    def __enter__(self) -> Self:
        self._token = _frame.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _frame.reset(self._token)

    def fetch(self, cell: Cell) -> Contents:
        """The value of `cell` when it is first read here."""
        return _read(cell, self.parent, self.outer_trace)

    def outline(self, cell: Cell) -> Outline:
        """Something with the shape and dtype that `cell` has here."""
        return self.values[cell] if cell in self.values else _outline(cell, self.parent)

    def note(self, holder: object, name: str | None) -> None:
        """Learn that the traced code depends on `holder`, or on its attribute `name`."""
        if self.parent:
            self.parent.note(holder, name)


def read(cell: Cell) -> Contents:
    """The value of `cell` under the transforms now running."""
    return _read(cell, current_frame(), current_trace())


def outline(cell: Cell) -> Outline:
    """Something with the shape and dtype that `read(cell)` would have."""
    return _outline(cell, current_frame())


def is_shadowed(cell: Cell) -> bool:
    """Whether a frame stands between the running code and `cell`."""
    frame = current_frame()
    return frame is not None and cell._born < frame.born


def is_being_staged() -> bool:
    """Whether the running code is being recorded for later, by us or by JAX, rather than run."""
    return past_uncached(current_trace()) is not EAGER


def write(values: Mapping[CellT, Contents], *, lent: bool = True) -> None:
    """Give cells new arrays, all or none of them."""
    frame, trace = current_frame(), current_trace()
    for cell, value in values.items():
        if frame and cell._born < frame.born:
            allowed = trace is frame.trace
        else:
            allowed = trace is cell._trace or (trace is EAGER and not isinstance(value, Tracer))
        if not allowed:
            raise _raw_transform_error(cell, "changed", "the change would be lost")
    with atomic():
        for cell, value in values.items():
            if frame and cell._born < frame.born:
                frame.outline(cell)
                frame.values[cell] = frame.written[cell] = value
            else:
                cell._store(value, lent)


def depends_on(holder: object, *names: str) -> None:
    """Tell the function being compiled to watch these attributes of `holder`, or all of it."""
    if frame := current_frame():
        for name in names or (None,):
            frame.note(holder, name)
            for listener in _listeners.get():
                listener(holder, name)


def listening(listener: Listener) -> AbstractContextManager[None]:
    """Tell `listener` of each `depends_on` in the block, before the use that it announces."""
    return set_to(_listeners, (*_listeners.get(), listener))


@contextmanager
def eagerly() -> Iterator[None]:
    """Step outside every transform, for instance to make real weights."""
    with set_to(_frame, None), outside_traces():
        yield


def _read(cell: Cell, frame: Frame | None, trace: Trace) -> Contents:
    if frame is None or cell._born > frame.born:
        _check_readable(cell, trace, cell._trace)
        with LOCK:
            cell._lent = True
            return cell._array
    _check_readable(cell, trace, frame.trace)
    if cell not in frame.values:
        frame.values[cell] = frame.fetch(cell)
    return frame.values[cell]


def _outline(cell: Cell, frame: Frame | None) -> Outline:
    return cell._stored() if frame is None or cell._born > frame.born else frame.outline(cell)


def _check_readable(cell: Cell, trace: Trace, home: Trace) -> None:
    trace = past_uncached(trace, stop=home)
    if trace is not home and (trace is not EAGER or is_shadowed(cell)):
        raise _raw_transform_error(cell, "read", "it would keep an old value or lose its gradient")


def _raw_transform_error(cell: Cell, verb: str, harm: str) -> RawTransformError:
    return RawTransformError(
        f"{cell!r} was {verb} under one of JAX's own transforms, which cannot see handles, so "
        f"{harm}. Use fl.jit, fl.gradient, fl.vmap, fl.scan, fl.cond or fl.remat in place of "
        "jax.jit, jax.grad, jax.vmap, lax.scan, lax.cond or jax.checkpoint; or get a pure function "
        "from fl.functional(model)."
    )


def _interchangeable(old: Contents, new: Contents) -> bool:
    return array_signature(old) == array_signature(new)

"""Making the Python handlers of signals wait until the model is whole.

Python runs a handler in the main thread, between any two lines. A signal mask cannot stop it, since
one of XLA's threads would take the signal instead. So each handler is installed behind a stand-in,
which during a span only notes the signal; the end of the span calls the real one. Swapping handlers
for each span would cost system calls, and undo `siginterrupt` and handlers that C code has chained.
"""

import _signal  # `signal` calls into it each time, so `from signal import signal` is covered too.
import functools
import os
import threading
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, TypeAlias

Handler: TypeAlias = Callable[[int, FrameType | None], object]

_install, _installed = _signal.signal, _signal.getsignal


class Span:
    """A `with` block in which handlers wait, and `lock` is held. It may be entered many times."""

    __slots__ = ("lock",)

    def __init__(self, lock: "threading.RLock | None" = None) -> None:
        self.lock = lock

    def __enter__(self) -> None:
        if get_ident() == _main_thread:
            if _has_bare_handlers:
                _cover_handlers()
            try:
                _spans.append(self)
                if _pending and _spans in _FREE:
                    _deliver()
            except BaseException:
                del _spans[-1:]
                raise
        if self.lock:
            self.lock.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.lock:
            self.lock.release()
        if get_ident() != _main_thread:
            return
        del _spans[-1:]
        if _pending and _spans in _FREE:
            _deliver()


held = Span()
"""Handlers wait for the end of this block. Only a second Ctrl-C cuts in."""

tracing = Span()
"""As `held`, for code that changes nothing if it fails. The first Ctrl-C cuts in."""

finishing = Span()
"""As `held`, for the user's code that completes a step. Ctrl-C waits even if that code traces."""

window = Span()
"""Directly inside an outermost `held`: handlers run, beginning with those that have waited."""

_FREE: tuple[list[Span], ...] = ([], [held, window])


class _StandIn:
    """Outside any span it calls `handler` at once."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # An exception in the middle of opening or closing a span would leave it open for ever.
        at_an_edge = bool(_spans) and frame is not None and frame.f_globals is globals()
        is_free = _spans in _FREE
        if not (at_an_edge or is_free) and self._cuts_in(number):
            _pending.pop(number, None)
            self.handler(number, frame)
            return
        _pending[number] = self.handler, frame
        if is_free and not at_an_edge:
            _deliver()

    def _cuts_in(self, number: int) -> bool:
        """Python's own Ctrl-C reads no handle, so it may abandon a trace, or end a hang."""
        if self.handler is not _signal.default_int_handler or any(span.lock for span in _spans):
            return False
        return number in _pending or (_spans[-1] is tracing and finishing not in _spans)


_main_thread = threading.main_thread().ident
_spans: list[Span] = []
_pending: dict[int, tuple[Handler, FrameType | None]] = {}
_has_bare_handlers = True  # Those from before the import, which may not be in the main thread.


def _deliver() -> None:
    """Call the handlers that have waited, oldest first: all of them, even if one raises."""
    number = next(iter(_pending), 0)
    try:
        if waiting := _pending.pop(number, None):
            waiting[0](number, waiting[1])
    finally:
        if _pending:
            _deliver()


def _cover_handlers() -> None:
    global _has_bare_handlers
    for number in _signal.valid_signals():
        if callable(handler := _installed(number)) and not isinstance(handler, _StandIn):
            _install_covered(number, handler)
    _has_bare_handlers = False


def _uncovered(handler: object) -> object:
    return handler.handler if isinstance(handler, _StandIn) else handler


@functools.wraps(_install)
def _install_covered(number: int, handler: Any, /) -> object:
    return _uncovered(_install(number, _StandIn(handler) if callable(handler) else handler))


@functools.wraps(_installed)
def _installed_uncovered(number: int, /) -> object:
    return _uncovered(_installed(number))


def _start_afresh() -> None:
    """A forked worker never leaves the span that it was born in."""
    global _main_thread
    _main_thread = get_ident()
    _spans.clear()
    _pending.clear()


_signal.signal, _signal.getsignal = _install_covered, _installed_uncovered
if get_ident() == _main_thread:
    _cover_handlers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

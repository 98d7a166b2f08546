"""Making the Python handlers of signals wait until the model is whole.

Python runs a handler in the main thread, between any two lines. A signal mask cannot stop it, since
one of XLA's threads would take the signal instead. So for the length of a span, each handler is
replaced by a stand-in that notes the signal, and the end of the span calls the real one.
"""

import _signal  # `signal.signal` spends 5 us a call on enums; the function that it wraps, 0.3.
import functools
import os
import threading
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any, TypeAlias

Handler: TypeAlias = Callable[[int, FrameType | None], object]

_install = _signal.signal


class Span:
    """A `with` block in which handlers wait, and `lock` is held. It may be entered many times."""

    __slots__ = ("lock",)

    def __init__(self, lock: "threading.RLock | None" = None) -> None:
        self.lock = lock

    def __enter__(self) -> None:
        if get_ident() == _main_thread:
            is_outermost = not _spans
            try:
                _spans.append(self)
                if is_outermost:
                    _replace_handlers()
                elif _pending and _spans in _FREE:
                    _deliver()
            except BaseException:
                del _spans[-1:]
                if is_outermost:
                    _restore_handlers()
                raise
        if self.lock:
            self.lock.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.lock:
            self.lock.release()
        if get_ident() != _main_thread:
            return
        del _spans[-1:]
        if not _spans:
            _restore_handlers()
        elif self is window and _has_new_handlers:
            _replace_handlers()
        elif _pending and _spans in _FREE:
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
    """Outside any span it calls `handler` at once, so one that is left behind does no harm."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # An exception in the middle of opening or closing a span would leave it open for ever.
        at_an_edge = bool(_spans) and frame is not None and frame.f_globals is globals()
        if at_an_edge or not (_spans in _FREE or self._cuts_in(number)):
            _pending[number] = self.handler, frame
        else:
            _pending.pop(number, None)
            self.handler(number, frame)

    def _cuts_in(self, number: int) -> bool:
        """Python's own Ctrl-C reads no handle, so it may abandon a trace, or end a hang."""
        if self.handler is not _signal.default_int_handler or any(span.lock for span in _spans):
            return False
        return number in _pending or (_spans[-1] is tracing and finishing not in _spans)


_main_thread = threading.main_thread().ident
_spans: list[Span] = []
_pending: dict[int, tuple[Handler, FrameType | None]] = {}
_stand_ins: tuple[tuple[int, _StandIn], ...] = ()
_has_new_handlers = False


def handler_of(number: int) -> object:
    """The handler that the user's code installed for a signal, even during a span."""
    return _unwrapped(_signal.getsignal(number))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _StandIn) else handler


def _replace_handlers() -> None:
    global _has_new_handlers
    _has_new_handlers = False
    for number, stand_in in _stand_ins:
        if (found := _install(number, stand_in)) is not stand_in.handler:
            _install(number, found)  # A handler has just run, and installed another.


def _restore_handlers() -> None:
    try:
        for number, stand_in in _stand_ins:
            if (found := _install(number, stand_in.handler)) is not stand_in:
                _install(number, found)
    finally:
        if _pending:
            _deliver()


def _deliver() -> None:
    """Call the handlers that have waited, oldest first: all of them, even if one raises."""
    number = next(iter(_pending), 0)
    try:
        if waiting := _pending.pop(number, None):
            waiting[0](number, waiting[1])
    finally:
        if _pending:
            _deliver()


def _note(number: int, handler: Any) -> None:
    """Learn that a signal has a new handler."""
    global _stand_ins, _has_new_handlers
    own = ((number, _StandIn(handler)),) if callable(handler) else ()
    _stand_ins, _has_new_handlers = (
        (*(pair for pair in _stand_ins if pair[0] != number), *own),
        True,
    )


@functools.wraps(_install)
def _install_and_note(number: int, handler: Any, /) -> object:
    handler = _unwrapped(handler)
    previous = _install(number, handler)
    _note(int(number), handler)
    return _unwrapped(previous)


def _start_afresh() -> None:
    """A forked worker never leaves the span that it was born in."""
    global _main_thread
    _main_thread = get_ident()
    _spans.clear()
    _pending.clear()
    _restore_handlers()


# Asking after 62 signals would cost each step 3 us, so `signal.signal` tells us of a change.
_signal.signal = _install_and_note
for _number in _signal.valid_signals():
    _note(_number, handler_of(_number))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

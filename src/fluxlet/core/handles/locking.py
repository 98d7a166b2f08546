"""Spans of code that neither another thread nor Ctrl-C can cut into."""

import _signal  # `signal.signal` spends 5 us a call on enums; the function that it wraps, 0.4.
import threading
from collections.abc import Callable

LOCK = threading.RLock()
"""Guards every handle. It is held to swap arrays or to dispatch a program, never to compile one."""


class atomic:
    """A `with` block in which no other thread touches a handle, and Ctrl-C waits for the end."""

    __slots__ = ("_handler", "_interrupt")

    def __enter__(self) -> None:
        self._handler: Callable[..., object] | None = None
        self._interrupt: tuple[object, ...] = ()
        # Only the main thread is ever interrupted, and only by a handler written in Python.
        in_main = threading.get_ident() == threading.main_thread().ident
        if in_main and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._postpone)
        LOCK.acquire()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        LOCK.release()
        if self._handler:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._interrupt:
                self._handler(*self._interrupt)

    def _postpone(self, *interrupt: object) -> None:
        self._interrupt = interrupt

"""Spans of code that neither another thread nor a signal's handler can cut into."""

import threading

from fluxlet.core.handles.signals import Span

LOCK = threading.RLock()
"""Guards every handle. It is held to swap arrays or to dispatch a program, never to compile one."""

ATOMIC = Span(LOCK)


def atomic() -> Span:
    """A `with` block in which no other thread touches a handle, and every signal waits."""
    return ATOMIC

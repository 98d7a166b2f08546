"""Noticing every program that XLA compiles, whoever asks for it."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """A list that gains an item for each program compiled in the block."""
    events = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)

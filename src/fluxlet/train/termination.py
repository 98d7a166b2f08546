"""SIGTERM during `fit`: save, and only then let the signal end the process."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from fluxlet.core import signals
from fluxlet.train.parallel.single_device import Strategy

_SECONDS_BETWEEN_POLLS = 1.0


class Termination:
    """Handles SIGTERM for one call of `fit`, unless the user does.

    A lone process saves in the handler itself, which runs between steps. Several must all save
    after the same step, whichever of them was signalled, so they ask each other now and then.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._process = strategy, os.getpid()
        self._wind_up: Callable[[], None] | None = None
        self._requested = False
        self._steps, self._interval, self._polled = 0, 1, time.monotonic()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """A block in which our handler is installed. Outside `armed`, it only ends the process."""
        in_main = threading.current_thread() is threading.main_thread()
        if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            yield
            return
        try:
            signal.signal(signal.SIGTERM, self._on_signal)
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self._requested:
                _die()

    @contextmanager
    def armed(self, wind_up: Callable[[], None]) -> Iterator[None]:
        """A block in which `wind_up` is called before the process ends."""
        self._wind_up = wind_up
        try:
            yield
        finally:
            self._wind_up = None

    def after_step(self) -> None:
        """Call in every process after every step."""
        self._steps += 1
        if self._steps >= self._interval:
            self.poll()

    def poll(self) -> None:
        """Call in every process: end them all if any has been asked to."""
        if self._wind_up is None or not self._strategy.spans_processes:
            return
        step_time = (time.monotonic() - self._polled) / max(self._steps, 1)
        micros = min(int(step_time * 1e6) + 1, 10**9)
        requested, slowest = self._strategy.largest([self._requested, micros])
        if requested:
            self._end(self._wind_up)
        steps_in_time = int(_SECONDS_BETWEEN_POLLS * 1e6 / slowest)
        # It grows slowly, because the first steps of a GPU return before they have run.
        self._interval = min(steps_in_time, 2 * self._interval) or 1
        self._steps, self._polled = 0, time.monotonic()

    def _on_signal(self, *_: object) -> None:
        if self._wind_up is None or os.getpid() != self._process:  # Or in a forked worker.
            _die()
        self._requested = True
        if not self._strategy.spans_processes:
            self._end(self._wind_up)

    def _end(self, wind_up: Callable[[], None]) -> NoReturn:
        # Not by raising, which a loader's `except` or a destructor could swallow.
        with signals.finishing:
            try:
                wind_up()
                self._strategy.leave()
            except Exception:
                traceback.print_exc()
            finally:
                _die()


def _die() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # It may be closed, or be what the signal interrupted.
            stream.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process is immune to that.

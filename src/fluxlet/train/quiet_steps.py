"""Making many small steps in one dispatch.

A step is *quiet* if nothing follows it but the next: no callback, checkpoint or check. Only those
go into a loop, so all that a user can see still happens after a step that was made by itself.
"""

import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from fluxlet.core.compiler.cache_key import skimmed
from fluxlet.core.compiler.loop import Loop, room_in_loop
from fluxlet.core.compiler.program import STALE, Binding, Program
from fluxlet.train.batch_arguments import Arguments
from fluxlet.train.feeds import Feed, Stacks
from fluxlet.train.means import Outcome
from fluxlet.train.nonfinite import PATIENCE
from fluxlet.train.step import Step

_SAVED = 1e-4
"""About the seconds that a loop saves on each step."""

_SMALL = 1e-3
"""Steps of more seconds than this gain little from a loop, and would keep a signal waiting."""

_LEAST_STEPS = 3
"""Starting a loop costs as much as a step or two."""


class Group(NamedTuple):
    """Quiet steps that are ready to be made."""

    loop: Loop
    binding: Binding
    stacks: Stacks
    steps: int

    def run(self, step: Step) -> Outcome | None:
        """Inside `atomic`: make and count the steps, unless another thread has outdated them."""
        count = step.count
        if (outcomes := self.loop.run(self.binding, self.stacks, self.steps)) is STALE:
            return None
        step.note_count(count + self.steps)
        return Outcome(*outcomes)


@dataclass
class _Account:
    """What is known of one program: its loop's `room`, and the `steps` that it could have made."""

    room: int
    steps: int = 0
    loop: Loop | None = None


class QuietSteps:
    """Finds which of a Trainer's programs are small, and compiles a loop once that pays.

    Steps are timed in laps, from one check of the Guard to the next, since each waits for them.
    """

    def __init__(self) -> None:
        self._accounts = weakref.WeakKeyDictionary[Program, _Account]()
        self._lap_start = 0, 0.0  # A count of steps, and the time.
        self._has_fast_lap = self._has_loops = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def may_follow(self, count: int) -> bool:
        """Call after each step, with their `count`: whether to look for a group now."""
        if count % PATIENCE == 0:
            (first, start), now = self._lap_start, time.perf_counter()
            self._has_fast_lap = count - first == PATIENCE and now - start < PATIENCE * _SMALL
            self._lap_start = count, now
        elif count % PATIENCE > 1:  # A lap gets two chances: each may end where an epoch does.
            self._has_fast_lap = False
        return self._has_fast_lap or self._has_loops

    def find(self, step: Step, feed: Feed, like: Arguments, most: int, left: int) -> Group | None:
        """Up to `most` steps on batches of the form of `like`. `fit` plans `left` more in all."""
        most = min(most, step.unchecked_steps())
        if most < _LEAST_STEPS or (binding := step.train.binding_for(*like)) is None:
            return None
        account = self._account(binding, like)
        if account.room < _LEAST_STEPS or not (account.loop or self._has_fast_lap):
            return None
        steps, stacks = feed.peek(like, min(most, account.room), account.room)
        if steps < _LEAST_STEPS:
            return None
        if account.loop is None:
            self._credit(account, binding, stacks, left if feed.is_regular else 0)
        return Group(account.loop, binding, stacks, steps) if account.loop else None

    def _account(self, binding: Binding, batch: Arguments) -> _Account:
        if binding.program not in self._accounts:
            room = min(room_in_loop(binding, skimmed(batch)[1]), PATIENCE - 1)
            self._accounts[binding.program] = _Account(room)
        return self._accounts[binding.program]

    def _credit(self, account: _Account, binding: Binding, stacks: Stacks, to_come: int) -> None:
        """Count the lap, and compile a loop once it would save the program's own compile time."""
        account.steps, self._has_fast_lap = account.steps + PATIENCE, False
        if (account.steps + to_come) * _SAVED < binding.program.compile_seconds:
            return
        loop = Loop(binding, stacks, account.room)
        if loop.is_exact(binding, stacks):
            account.loop, self._has_loops = loop, True
        else:
            account.room = 0

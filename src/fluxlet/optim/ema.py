"""An exponential moving average of a model's weights."""

import copy
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import (
    Buffer,
    Handle,
    Jit,
    Names,
    Param,
    RandomStream,
    as_array,
    eagerly,
    flags,
    held_writes,
    load_flags,
    mirror,
    testmode,
)
from fluxlet.optim.engine.pipeline import Progress, latest_pipeline
from fluxlet.optim.engine.state import place_beside, working_dtype
from fluxlet.optim.rules.validation import Range
from fluxlet.tree import Tree

_DECAY = Range("from 0 to 1", lambda x: 0 <= x <= 1)


class EMA:
    """Keeps `.model`, a copy of `model` whose Params follow the original's slowly.

    Each `update()` moves them `1 - decay` of the way, and copies Buffers such as running
    statistics. `decay` can be set at any time, and nothing is compiled again.

    ```pycon
    >>> w = fl.Param(np.float32([0]))
    >>> average = optim.EMA([w], 0.75)
    >>> w.set_value(np.float32([8]))
    >>> average.update()
    >>> average.model[0].value.tolist()
    [2.0]

    ```
    """

    def __init__(self, model: Tree, decay: float = 0.999) -> None:
        self._share = Buffer(as_array(np.zeros(()), np.float32))
        self.decay = decay
        self.model = twin = testmode(copy.deepcopy(model))
        copies = Names(twin).handles
        self._pairs = [
            (handle.base, copies[path].base)
            for path, handle in Names(model).handles.items()
            if not isinstance(handle, RandomStream)
        ]
        if not self._pairs:
            raise ValueError(f"the {type(model).__name__} has no Param to average")
        self._sums: dict[Any, Buffer] = {}
        self._begin()

    @property
    def decay(self) -> float:
        """The part of the average that an update keeps."""
        return self._decay

    @decay.setter
    def decay(self, decay: float) -> None:
        _DECAY.check(decay, "EMA's decay")
        self._decay = float(decay)
        self._share.set_value(np.float32(1 - self._decay))

    def update(self) -> None:
        """Take the model's current weights into the average. Call it after each step.

        After a step that `AccumGrad` only gathered, it does nothing.
        """
        pipeline = next(filter(None, (latest_pipeline(param) for param, _ in self._pairs)), None)
        self._update(pipeline.progress() if pipeline and pipeline.accumulations else None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_update"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_seen" not in state:  # From the first release.
            _pin_the_rest_to_testing(self.model)
            self._seen = _no_progress()
        self._update = Jit(self._average, name="EMA.update")
        self._mirror(self._sums)

    def _begin(self) -> None:
        self._widen(average for _, average in self._pairs)
        self._seen = _no_progress()  # The optimiser's Progress at the last call.
        self._update = Jit(self._average, name="EMA.update")

    def _widen(self, averages: Iterable[Handle]) -> None:
        """Keep those in half precision in float32 too, or a step of 0.1% would be rounded away."""
        wide = {
            average: Buffer(as_array(average).astype(np.float32))
            for average in averages
            if _is_averaged(average) and working_dtype(average) != average.dtype
        }
        self._sums |= wide
        self._mirror(wide)

    @staticmethod
    def _mirror(sums: dict[Any, Buffer]) -> None:
        for average, precise in sums.items():
            mirror(average, precise)

    def _average(self, progress: Progress | None) -> None:
        with eagerly():
            place_beside(self._seen, self._pairs[0][0], whole=True)
            self._place(self._pairs)
        with held_writes() as writes:
            self._move(self._pairs)
        writes.commit(where=progress and ~self._is_gathering(progress))

    def _place(self, pairs: Iterable[tuple[Handle, Handle]]) -> None:
        place_beside(self._share, self._pairs[0][0], whole=True)
        for original, average in pairs:
            place_beside(average, original)
            place_beside(self._sums.get(average, average), original)

    def _is_gathering(self, now: Progress) -> Array:
        """Whether, since the last call, the optimiser has taken gradients but made no update."""
        held, updates = as_array(self._seen)
        self._seen.set_value(jnp.stack(now))
        return (now.held > 0) & (now.held != held) & (now.updates <= updates)

    def _move(self, pairs: Iterable[tuple[Handle, Handle]]) -> None:
        for original, average in pairs:
            new, precise = original.detach(), self._sums.get(average, average)
            if _is_averaged(average):
                old = precise.detach()
                new = old + as_array(self._share) * (new.astype(old.dtype) - old)
            average.set_value(new)
            precise.set_value(new)


def _no_progress() -> Buffer:
    return Buffer(np.array([0, np.iinfo(np.int32).max], np.int32))


def _pin_the_rest_to_testing(model: Tree) -> None:
    """Put in test mode the layers that the user has not pinned to a mode."""
    pinned = flags(model)["modes"]
    now = flags(testmode(model))
    load_flags(model, {"frozen": now["frozen"], "modes": now["modes"] | pinned})


def _is_averaged(handle: Handle) -> bool:
    return isinstance(handle, Param) and jnp.issubdtype(handle.dtype, jnp.inexact)

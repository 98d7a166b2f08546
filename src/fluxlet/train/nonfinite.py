"""Noticing steps that are not finite, and keeping float16 gradients in range."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, Param, as_array
from fluxlet.ops.kernels.adam import norms

PATIENCE = 50
"""This many skipped steps in a row are an error: more than any search for a loss scale takes."""


class Counts(NamedTuple):
    """What has become of the steps so far: ints on the host, arrays inside the step."""

    steps: Any
    skipped: Any
    overflows: Any
    """Those of `skipped` that only found the loss scale too high, which is routine."""
    in_a_row: Any
    culprit: Any
    """The first Param with a non-finite gradient when the latest run of skips began."""


class Guard:
    """Judges each step on the device, and counts there, so that no step waits for the host."""

    def __init__(self, owned: Sequence[tuple[str, Param]], scales_loss: bool) -> None:
        self.owned, self.scales_loss = owned, scales_loss
        self.counters = Buffer(np.zeros(len(Counts._fields), np.int32))

    def judge(self, loss: Array, gradients: Mapping[int, Array], replicated: bool) -> Array:
        """Inside the step: whether `loss` and `gradients` are all finite. Counts the step."""
        nobody = np.int32(len(self.owned))
        first_bad: Any = nobody
        if gradients:
            sizes = norms(list(gradients.values()), replicated=replicated)
            positions = np.array(list(gradients), np.int32)
            first_bad = jnp.min(jnp.where(jnp.isfinite(sizes), nobody, positions))
        finite = jnp.isfinite(loss) & (first_bad == nobody)
        old = Counts(*jnp.unstack(as_array(self.counters)))
        new = Counts(
            steps=old.steps + 1,
            skipped=old.skipped + ~finite,
            overflows=old.overflows + (~finite & jnp.isfinite(loss) & self.scales_loss),
            in_a_row=jnp.where(finite, 0, old.in_a_row + 1),
            culprit=jnp.where(old.in_a_row == 0, first_bad, old.culprit),
        )
        self.counters.set_value(jnp.stack(new))
        return finite

    def counts(self) -> Counts:
        """The counts, once the steps under way have finished."""
        return Counts(*np.asarray(self.counters.value).tolist())

    def check(self) -> Counts:
        """The counts; `FloatingPointError` if training has stopped making finite steps."""
        counts = self.counts()
        if counts.in_a_row >= PATIENCE:
            raise FloatingPointError(
                f"the last {counts.in_a_row} steps were not finite, and were skipped: "
                f"{self._cause(counts.culprit)}. Look for NaN in the data, or lower the rate."
            )
        return counts

    def _cause(self, culprit: int) -> str:
        for path, param in self.owned:
            if not jnp.isfinite(param.value).all():
                return f"the value of {path or 'the Param'} is not finite"
        if culprit == len(self.owned):
            return "the loss was not finite, though every gradient was"
        return f"the first non-finite gradient was that of {self.owned[culprit][0] or 'the Param'}"


class LossScale:
    """The factor that lifts float16 gradients clear of underflow.

    It halves when they overflow, and doubles after 2,000 steps on which they did not.
    """

    # The first is the largest power of two that float16 holds.
    FIRST, LEAST, MOST, STEPS_TO_GROW = 2.0**15, 2.0**-14, 2.0**24, 2000

    def __init__(self) -> None:
        self.state = Buffer(np.array([self.FIRST, 0], np.float32))

    @property
    def factor(self) -> Array:
        """The factor for the next step."""
        return as_array(self.state)[0]

    def adapt(self, loss: Array, finite: Array) -> None:
        """Inside the step: learn from it. A loss that is not finite says nothing about scale."""
        factor, good = jnp.unstack(old := as_array(self.state))
        grow = good + 1 >= self.STEPS_TO_GROW
        factor = jnp.clip(factor * jnp.where(finite, 1 + grow, 0.5), self.LEAST, self.MOST)
        new = jnp.stack([factor, jnp.where(finite & ~grow, good + 1, 0)])
        self.state.set_value(jnp.where(jnp.isfinite(loss), new, old))

"""Noticing and counting the steps whose loss or gradient is not finite."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, Param, as_array
from fluxlet.ops.kernels.norms import norms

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

    @property
    def faults(self) -> int:
        """The skipped steps that the user should hear about."""
        return self.skipped - self.overflows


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

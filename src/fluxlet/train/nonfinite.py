"""Noticing and counting the steps whose loss, gradient or new statistics are not finite."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, Param, as_array, atomic, held_writes, peek
from fluxlet.core.arrays import is_inexact
from fluxlet.core.handles import frames
from fluxlet.core.handles.frames import Cell
from fluxlet.core.types import Contents
from fluxlet.ops.kernels.norms import norms
from fluxlet.ops.kernels.statistics import are_statistics, chosen, scaled_where_finite

PATIENCE = 50
"""This many skipped steps in a row are an error: more than any search for a loss scale takes."""

# So that the norm of finite numbers is finite however large they are.
_SCALE = 2.0**-24


Search = Callable[[], Any]
"""`find_nan` for one batch."""


class Counts(NamedTuple):
    """What has become of the steps so far: ints on the host, arrays inside the step."""

    steps: Any
    skipped: Any
    overflows: Any
    """Those of `skipped` that only found the loss scale too high, which is routine."""
    in_a_row: Any
    culprit: Any
    """The first Param with a non-finite gradient when the latest run of skips began.

    The number of Params stands for the loss, and one more for a Buffer.
    """

    @property
    def faults(self) -> int:
        """The skipped steps that the user should hear about."""
        return self.skipped - self.overflows


class Guard:
    """Judges each step on the device, and counts there, so that no step waits for the host."""

    _search: Search | None = None
    """`find_nan` for a batch of the present run of skips, kept from the latest `check` with one."""

    def __init__(self, owned: Sequence[tuple[str, Param]], scales_loss: bool) -> None:
        self.owned, self.scales_loss = owned, scales_loss
        self.counters = Buffer(np.zeros(len(Counts._fields), np.int32))

    def judge(
        self,
        loss: Array,
        gradients: Mapping[int, Array],
        writes: Mapping[Cell, Contents],
        replicated: bool,
        unused: Array | bool,
    ) -> Array:
        """Inside the step: whether `loss`, `gradients` and `writes` are finite. Counts the step.

        Gradients that are `unused` may hold anything.
        """
        nobody = np.int32(len(self.owned))
        first_bad: Any = nobody
        if gradients:
            sizes = norms(list(gradients.values()), replicated=replicated)
            positions = np.array(list(gradients), np.int32)
            first_bad = jnp.min(jnp.where(jnp.isfinite(sizes) | unused, nobody, positions))
        overflowed = (first_bad < nobody) & jnp.isfinite(loss) & self.scales_loss
        if replacing := _replacing_finite_numbers(writes, replicated):
            # One call for all: XLA would compile a reduction for each.
            spoilt = ~jnp.isfinite(norms(replacing, replicated=replicated)).all()
            only_buffers = spoilt & jnp.isfinite(loss) & (first_bad == nobody)
            first_bad = jnp.where(only_buffers, nobody + 1, first_bad)
        finite = jnp.isfinite(loss) & (first_bad == nobody)
        old = Counts(*jnp.unstack(as_array(self.counters)))
        new = Counts(
            steps=old.steps + 1,
            skipped=old.skipped + ~finite,
            overflows=old.overflows + overflowed,
            in_a_row=jnp.where(finite, 0, old.in_a_row + 1),
            culprit=jnp.where(old.in_a_row == 0, first_bad, old.culprit),
        )
        self.counters.set_value(jnp.stack(new))
        return finite

    def counts(self) -> Counts:
        """The counts, once the steps under way have finished."""
        with atomic():
            return Counts(*np.asarray(peek(self.counters)).tolist())

    def check(self, search: Search | None = None, counters: np.ndarray | None = None) -> Counts:
        """The counts, now or in `counters`; `FloatingPointError` if no step is finite any more."""
        counts = self.counts() if counters is None else Counts(*counters.tolist())
        self._search = (search or self._search) if counts.in_a_row else None
        if counts.in_a_row >= PATIENCE:
            error = FloatingPointError(f"the last {counts.in_a_row} steps were not finite")
            try:
                found = self._search and self._search()
            except Exception as failure:  # For lack of memory, say. It must not hide the error.
                found, error.__cause__ = None, failure
            cause = found.reason if found else self._symptom(counts.culprit)
            error.args = (
                f"{error}, and were skipped: {cause}. Look for NaN in the data, or lower the rate; "
                "trainer.find_nan(*batch) examines any one batch.",
            )
            raise error
        return counts

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_search"}

    def _symptom(self, culprit: int) -> str:
        for path, param in self.owned:
            if not jnp.isfinite(param.value).all():
                return f"the value of {path or 'the Param'} is not finite"
        if culprit == len(self.owned):
            return "the loss was not finite, though every gradient was"
        if culprit > len(self.owned):
            return "a Buffer, such as a running variance, would have become NaN or infinite"
        return "a gradient was not finite"


def commit_if(finite: Array, writes: held_writes, replicated: bool) -> None:
    """`writes.commit(where=finite)`, with one call for all the running statistics."""
    cells, old, new = _statistics(writes.written)
    for cell in cells:
        del writes.written[cell]
    frames.write(dict(zip(cells, chosen(finite, new, old, replicated=replicated), strict=True)))
    writes.commit(where=finite)


def _statistics(writes: Mapping[Cell, Contents]) -> tuple[list[Buffer], list[Array], list[Any]]:
    """The Buffers that `are_statistics`, with their old contents and their new."""
    buffers = (cell for cell in writes if isinstance(cell, Buffer))
    cells = [cell for cell in buffers if are_statistics(frames.read(cell), writes[cell])]
    return cells, [as_array(cell) for cell in cells], [writes[cell] for cell in cells]


def _replacing_finite_numbers(writes: Mapping[Cell, Contents], replicated: bool) -> list[Array]:
    """Each Buffer's new contents, or zero: a running minimum may begin as infinity, and stay so."""
    cells, before, after = _statistics(writes)
    taken = set(map(id, cells))
    return scaled_where_finite(before, after, _SCALE, replicated=replicated) + [
        _zero_unless_finite(as_array(cell), new)
        for cell, new in writes.items()
        if isinstance(cell, Buffer)
        and id(cell) not in taken
        and new is not None
        and is_inexact(cell)
    ]


@jax.jit
def _zero_unless_finite(old: Array, new: Array) -> Array:
    return jnp.where(jnp.isfinite(old), new, 0) * _SCALE

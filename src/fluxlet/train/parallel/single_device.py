"""Where a Trainer's arrays live: this is the plain case, of a model on one device."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from fluxlet.core import Handle, Param, params_as
from fluxlet.data import DataLoader
from fluxlet.data.collate import ready_for_jax
from fluxlet.placement.target import traced_platform
from fluxlet.train.batch_arguments import Arguments, as_arguments, batch_size, check_first_batch
from fluxlet.tree import Tree

Batches = Generator[tuple[int, Arguments], None, None]
"""Each batch's size, and its arguments."""


class Strategy:
    """Leaves every array where it is. `MeshStrategy` spreads them over several devices."""

    is_main = True
    spans_processes = False

    def place(self, model: Tree) -> None:
        """Move `model`, in place, to where it trains."""

    def replicate(self, handles: Sequence[Handle]) -> None:
        """Give every device the same whole copy of each of `handles`."""

    def put(self, batch: Arguments) -> tuple[int, Arguments]:
        """The size of `batch`, and the batch where a step wants it."""
        return batch_size(batch), batch

    def call(self, compiled: Callable[..., Tree], *batch: Tree) -> Tree:
        """Run `compiled` on a batch from `put`."""
        return compiled(*batch)

    def batches(self, loader: Iterable[Any], done: int = 0) -> Batches:
        """One pass over `loader`, of which `done` batches were used before a checkpoint."""
        if not isinstance(loader, DataLoader):
            for number, batch in enumerate(_fast_forward(loader, done)):
                if number == 0:
                    check_first_batch(loader, batch)
                yield self.put(as_arguments(ready_for_jax(batch)))
            return
        with contextlib.closing(iter(loader)) as own_batches:
            for batch in own_batches:
                yield self.put(as_arguments(batch))

    def align(self, loader: object) -> None:
        """Make `loader` give its batches in the same order in every process."""

    def agree(self, value: bool, question: str) -> bool:
        """`value`, having checked that every process answers `question` with it."""
        return value

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The largest that any process has, for each of `numbers`."""
        return list(numbers)

    def leave(self) -> None:
        """Part from the other processes, so that none takes our end for a crash."""

    # The rest are for inside a compiled call.

    def reading_params(self, dtype: DTypeLike | None) -> contextlib.AbstractContextManager:
        """A context in which Params read whole, and as `dtype` unless that is `None`."""
        if dtype is None:
            return contextlib.nullcontext()
        return params_as(dtype, marked=traced_platform() == "gpu")

    def split(self, batch: Arguments) -> Arguments:
        """`batch`, with its rows shared among the devices."""
        return batch

    def scatter(self, gradient: Array, param: Param) -> Array:
        """`gradient`, spread over the devices as `param` is."""
        return gradient

    def whole(self, results: Tree) -> Tree:
        """`results`, whole on every device."""
        return results


def _fast_forward(loader: Iterable[Any], done: int) -> Iterable[Any]:
    if done:
        warnings.warn(
            f"Resuming by reading and dropping {done} batches. Unless this loader repeats its "
            "order, the epoch will differ from an unbroken one; fluxlet.data.DataLoader resumes "
            "exactly.",
            stacklevel=2,
        )
    return itertools.islice(loader, done, None)

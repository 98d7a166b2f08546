"""One call of a kernel, as it stands in a traced program."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import jax

from fluxlet.core.arrays import is_wide, x64_if
from fluxlet.ops.kernels.dispatch.backend import Backend, Implementation
from fluxlet.ops.kernels.dispatch.shards import Split

Item = TypeVar("Item")


class Definition(Protocol):
    """The parts of a `Kernel` that its uses read."""

    @property
    def name(self) -> str: ...
    @property
    def portable(self) -> Implementation: ...
    @property
    def backends(self) -> Sequence[Backend]: ...
    @property
    def outline(self) -> Implementation | None: ...


@dataclasses.dataclass(frozen=True, repr=False)
class Use:
    """A kernel with its options. Calling it with the arrays that are `present` runs `portable`."""

    kernel: Definition
    arity: int
    present: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]
    split: Split | None

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        # Parts of `lax` narrow their constants unless x64 is on.
        with x64_if(any(map(is_wide, arrays))):
            return self.run(self.kernel.portable, *arrays)

    def run(self, implementation: Implementation, *arrays: jax.Array) -> Sequence[jax.Array]:
        return implementation(*self.by_position(arrays), **dict(self.options))

    def by_position(self, items: Sequence[Item]) -> tuple[Item | None, ...]:
        """An item for each array that is present, with None in the places of the others."""
        return tuple(map(dict(zip(self.present, items, strict=True)).get, range(self.arity)))

    def __repr__(self) -> str:
        options = (f"{name}={getattr(value, '__name__', value)}" for name, value in self.options)
        return f"{self.kernel.name}({', '.join(options)})"

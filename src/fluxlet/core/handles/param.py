"""The handles that models hold: Params, their transposed views, and Buffers."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from fluxlet.core.arrays import is_inexact
from fluxlet.core.handles import frames
from fluxlet.core.handles.frames import Cell, Revision
from fluxlet.core.handles.handle import Handle, conformed
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.types import ArrayLike, Contents, Function


class GradientSlot(Cell):
    """Where a Param keeps its `.grad`. As a cell of its own, it works under every transform."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "A Param's .grad"


class Param(Handle):
    """A trainable array. Every holder of the handle sees one value, one gradient and one flag.

    NumPy data is copied, and takes JAX's default precision. Handles work in arithmetic. With
    `full_precision` it stays at least float32 under `fl.f16`, `fl.bf16` and mixed precision.

    ```pycon
    >>> p = fl.Param([1.0, 2.0])
    >>> float(fl.backward(lambda p: (p * p).sum(), p)), p.grad.tolist()
    (5.0, [2.0, 4.0])

    ```
    """

    __slots__ = ("_full_precision", "_grad", "_mirrors", "_view")
    _mirrors: tuple[weakref.ref[Handle], ...]
    _view: weakref.ref["Transposed"] | None
    if TYPE_CHECKING:

        @property
        def base(self) -> "Param": ...

    def __init__(self, array: ArrayLike, *, full_precision: bool = False) -> None:
        if isinstance(array, int | list | tuple):
            array = jax.tree.map(lambda x: float(x) if type(x) is int else x, array)
        self._set_up(array)
        self._full_precision = bool(full_precision)

    @property
    def full_precision(self) -> bool:
        """Whether casts and mixed precision leave this Param at least float32. It can be set."""
        return self.base._full_precision

    @full_precision.setter
    def full_precision(self, full: bool) -> None:
        if self.full_precision != bool(full):
            self.base._full_precision = bool(full)
            Revision.advance()

    @property
    def trainable(self) -> bool:
        """Whether gradients reach this Param: it is not frozen, and not of whole numbers."""
        return not self.frozen and is_inexact(self)

    @property
    def grad(self) -> jax.Array | None:
        """What `fl.backward` has added up since the last `zero_grad`; None if nothing."""
        return frames.read(self._grad)

    def set_grad(self, gradient: ArrayLike | None) -> None:
        """Replace `.grad` with an array of this Param's shape, or with None."""
        if gradient is not None:
            if not self.trainable:
                raise ValueError(f"{self!r} does not train, so it takes no gradient.")
            gradient = conformed(gradient, self, "gradient")
        frames.write({self._grad: gradient})

    def zero_grad(self) -> None:
        """Set `.grad` back to None."""
        self.set_grad(None)

    def freeze(self) -> Self:
        """Stop training this Param, and drop its gradient."""
        self.base._set_frozen(True)
        return self

    def unfreeze(self) -> Self:
        """Train this Param again."""
        self.base._set_frozen(False)
        return self

    @property
    def T(self) -> "Param":
        """A live transposed view, tied to this Param."""
        with LOCK:
            view = self._view() if self._view else None
            if view is None:
                view = Transposed(self)
                self._view = weakref.ref(view)
            return view

    def _set_up(self, array: ArrayLike) -> None:
        super()._set_up(array)
        self._grad = GradientSlot(None)
        self._view = None
        self._mirrors = ()
        self._full_precision = False

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"_full_precision": self.full_precision}

    def _flags(self) -> Hashable:
        return self._frozen, tuple(map(id, self._mirrors)), self._full_precision

    def _set_frozen(self, frozen: bool) -> None:
        if frozen and frames.outline(self._grad) is not None:
            self.zero_grad()
        super()._set_frozen(frozen)

    def _after_move(self, array: jax.Array) -> dict[Cell, Contents]:
        return {self: array, self._grad: None}

    def _followers(self) -> Iterable[Handle]:
        return [buffer for weak in self._mirrors if (buffer := weak()) is not None]


class Transposed(Param):
    """`param.T`: the same Param, seen with its axes reversed."""

    __slots__ = ("_base",)

    def __init__(self, base: Param) -> None:
        self._base = base

    @property
    def base(self) -> Param:
        return self._base

    @property
    def T(self) -> Param:
        return self._base

    @property
    def shape(self) -> tuple[int, ...]:
        return self._base.shape[::-1]

    @property
    def value(self) -> jax.Array:
        return self._base.value.T

    @property
    def grad(self) -> jax.Array | None:
        gradient = self._base.grad
        return None if gradient is None else gradient.T

    def set_grad(self, gradient: ArrayLike | None) -> None:
        transpose: Function = jnp.transpose if isinstance(gradient, jax.Array) else np.transpose
        self._base.set_grad(None if gradient is None else transpose(gradient))

    def to_device(self, device: jax.Device | Sharding) -> Self:
        self._base.to_device(device)
        return self

    def __repr__(self) -> str:
        return f"{self._base!r}.T"

    def __copy__(self) -> Param:  # type: ignore[override]
        return copy.copy(self._base).T

    def __deepcopy__(self, memo: dict[int, object]) -> Param:  # type: ignore[override]
        return copy.deepcopy(self._base, memo).T

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self._base, "T")


class Buffer(Handle):
    """State that is saved and moved with a model, but never trained.

    Outside transforms, `set_value` may change its shape. With `full_precision`, as for running
    statistics, it stays at least float32 under `fl.f16` and `fl.bf16`.

    ```pycon
    >>> calls = fl.Buffer(0)
    >>> fl.jit(lambda: calls.set_value(calls + 1))()
    >>> int(calls)
    1

    ```
    """

    __slots__ = ("_load_check", "full_precision")
    _load_check: Callable[[np.ndarray], str | None]  # Set only by `check_loads`.

    def __init__(self, array: ArrayLike, *, full_precision: bool = False) -> None:
        super().__init__(array)
        self.full_precision = full_precision

    @property
    def trainable(self) -> bool:
        """Always false."""
        return False

    def _settings(self) -> dict[str, object]:
        return super()._settings() | {"full_precision": self.full_precision}

    def _may_resize(self) -> bool:
        return not frames.is_shadowed(self)


def mirror(param: Param, buffer: Buffer) -> None:
    """Write every later value of `param` to `buffer` too, for as long as that lives."""
    with LOCK:
        param._mirrors = (*map(weakref.ref, param._followers()), weakref.ref(buffer))
        Revision.advance()


def check_loads(buffer: Buffer, fault_in: Callable[[np.ndarray], str | None]) -> None:
    """Make `fl.load` and `fl.load_state` refuse a value for `buffer` that has a fault."""
    buffer._load_check = fault_in


def load_fault(handle: Handle, read: Callable[[], ArrayLike]) -> str | None:
    """Why `handle` refuses to be loaded with what `read` gives, if it does."""
    fault_in = getattr(handle, "_load_check", None)
    return fault_in(np.asarray(read())) if fault_in else None

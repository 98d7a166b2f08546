"""The arrays that an optimiser keeps for a Param, and where they live."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from fluxlet.core import Buffer, Handle, Param, as_array, assign, mirror
from fluxlet.core.arrays import from_host
from fluxlet.core.handles.part import Part
from fluxlet.optim.rules.base import State


def working_dtype(param: Handle) -> np.dtype:
    """The precision of a Param's updates and state: its own, or float32 for half precision."""
    return np.dtype(jnp.promote_types(param.dtype, np.float32))


def sharding_beside(param: Handle, *, whole: bool) -> Sharding:
    """On the devices of `param`: `whole` on each, or else split like it."""
    sharding = param.sharding
    if whole and isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def place_beside(buffer: Handle, param: Handle, *, whole: bool = False) -> None:
    """Put `buffer` on the devices of `param`, split like it if it has its shape and not `whole`."""
    whole = whole or isinstance(buffer, Part) or buffer.shape != param.shape
    sharding = sharding_beside(param, whole=whole)
    if not buffer.sharding.is_equivalent_to(sharding, buffer.ndim):
        buffer.to_device(sharding)


def is_on_cpu(param: Handle) -> bool:
    devices: Any = param.sharding.device_set
    return all(device.platform == "cpu" for device in devices)


def empty(dtype: np.dtype) -> Array:
    """What a Buffer of state holds until its Param first trains."""
    return from_host(np.zeros(0, dtype), dtype)


class Slot:
    """A tree of arrays about one Param, as Buffers. They stay empty until it is first trainable.

    That is why a frozen backbone takes no memory for moments. `by_shape` says that `init` needs
    only the Param's shape and dtype, and returns new arrays, so that neither has to be copied.
    """

    by_shape = False

    def __init__(self, param: Param, init: Callable[[Any], State], by_shape: bool = False) -> None:
        self.param, self.init, self.by_shape = param, init, by_shape
        leaves, self.structure = self._initial()
        self.shapes = [leaf.shape for leaf in leaves]
        self.buffers = [Buffer(empty(leaf.dtype)) for leaf in leaves]
        if param.trainable:
            self._fill(leaves)

    @property
    def in_use(self) -> bool:
        """Whether the Buffers have been filled."""
        return self.shapes == [buffer.shape for buffer in self.buffers]

    def prepare(self) -> None:
        """Outside any transform: fill the Buffers if they are now needed, beside the Param."""
        if self.param.trainable and not self.in_use:
            self.reset()
        for buffer in self.buffers:
            place_beside(buffer, self.param)

    def reset(self) -> None:
        """Go back to the state before the first update."""
        self._fill(self._initial()[0])

    def read(self) -> State:
        """The tree of arrays."""
        return self.structure.unflatten(map(as_array, self.buffers))

    def write(self, state: State) -> None:
        """Replace the tree of arrays."""
        for buffer, leaf in zip(self.buffers, jax.tree.leaves(state), strict=True):
            buffer.set_value(leaf)

    def _initial(self) -> tuple[list[Any], Any]:
        dtype = working_dtype(self.param)
        x = jax.ShapeDtypeStruct(self.param.shape, dtype)
        initial = self.init(x if self.by_shape else as_array(self.param, dtype))
        leaves, structure = jax.tree.flatten(initial)
        scalars: dict[type, Any] = {float: jnp.finfo(dtype).dtype, int: np.int32, bool: np.bool_}
        typed = [np.asarray(v, scalars[type(v)]) if type(v) in scalars else v for v in leaves]
        return typed, structure

    def _fill(self, leaves: list[Any]) -> None:
        for buffer, leaf in zip(self.buffers, leaves, strict=True):
            fresh = not isinstance(leaf, Array)
            copy = None if self.by_shape else True
            assign({buffer: from_host(leaf, leaf.dtype, copy=copy) if fresh else leaf}, owned=fresh)
            place_beside(buffer, self.param)


class Master(Slot):
    """The float32 copy of a half-precision Param. A write to the Param resets it."""

    def __init__(self, param: Param) -> None:
        super().__init__(param, _same)
        self._mirrored = False

    def prepare(self) -> None:
        super().prepare()
        if self.in_use and not self._mirrored:
            mirror(self.param, self.buffers[0])
            self._mirrored = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _mirrored=False)  # The Param is a copy too, and has no mirror.
        self.prepare()


def _same(x: Array) -> Array:
    return x

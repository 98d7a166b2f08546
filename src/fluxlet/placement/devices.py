"""Copies of a tree on another device."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from fluxlet.core import Handle
from fluxlet.core.arrays import is_wide
from fluxlet.core.handles.handle import checked_sharding, moved_to
from fluxlet.core.tracing.dependencies import HOST_GENERATORS
from fluxlet.placement.conversion import converted
from fluxlet.placement.gpu_preference import gpu_device
from fluxlet.placement.precision import in_precision
from fluxlet.tree import Tree, TreeT, walk


def to_device(tree: TreeT, device: jax.Device | Sharding) -> TreeT:
    """A new tree on `device`, which is one of `jax.devices()` or a sharding.

    Ties, flags and random state carry over, arrays that are there already are not copied, and
    gradients flow through the move. Given a `DataLoader`, this returns one that moves each batch.
    """
    return _moved(tree, device, narrow=False)


def cpu(tree: TreeT) -> TreeT:
    """A new tree on the CPU; see `fl.to_device`."""
    return to_device(tree, jax.local_devices(backend="cpu")[0])


def gpu(tree: TreeT, *, keep_dtype: bool = False) -> TreeT:
    """A new tree on the GPU, with float64 narrowed to float32 unless `keep_dtype`.

    With no GPU this returns `tree` itself, and logs a notice once. See `fl.to_device`.
    """
    device = gpu_device()
    return tree if device is None else _moved(tree, device, narrow=not keep_dtype, to_gpu=True)


def _moved(
    tree: Tree, device: jax.Device | Sharding, *, narrow: bool, to_gpu: bool = False
) -> Tree:
    targets: set[Any] = checked_sharding(device).device_set
    if to_gpu or any(target.platform != "cpu" for target in targets):
        _refuse_host_generators(tree)

    def move(array: jax.Array | np.ndarray, handle: Handle | None) -> jax.Array:
        if is_wide(array) and (narrow or to_gpu):
            array = in_precision(array, np.float32 if narrow else np.float64)
        return moved_to(array, device)

    return converted(tree, move)


def _refuse_host_generators(tree: Tree) -> None:
    for visit in walk(tree):
        if isinstance(visit.node, HOST_GENERATORS):
            raise TypeError(
                f"The {type(visit.node).__name__} at {visit.place} cannot move to a GPU. "
                "Draw with jax.random and fl.next_key() instead."
            )

"""Moving one array between the host and wherever a model keeps it."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from fluxlet.core import Handle, peek
from fluxlet.core.arrays import from_host, is_key


def storable(array: Any) -> jax.Array | np.ndarray:
    """What a file holds for `array`: a random key's integers, or else itself.

    A handle's array is only borrowed, so hold the lock for as long as it is in use.
    """
    array = peek(array) if isinstance(array, Handle) else array
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    return jax.random.key_data(array) if is_key(array) else array


def spans_processes(array: Any) -> bool:
    """Whether part of the array is held only by another process."""
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def to_host(array: Any) -> np.ndarray:
    """The whole array. If it spans processes, all of them must make this call."""
    if not isinstance(array, jax.Array):
        return array
    if spans_processes(array):
        sharding: Any = array.sharding  # Only a NamedSharding can span processes.
        array = jax.device_put(array, NamedSharding(sharding.mesh, PartitionSpec()))
    if array.is_fully_replicated:
        return _shard_to_host(array.addressable_data(0))
    whole = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        whole[shard.index] = _shard_to_host(shard.data)
    return whole


def _shard_to_host(shard: jax.Array) -> np.ndarray:
    # An array on an accelerator keeps its host copy for as long as it lives, which would add up to
    # the whole model; so the host copy is taken from a short-lived twin.
    on_cpu = all(device.platform == "cpu" for device in shard.devices())
    return np.asarray(shard if on_cpu else jax.device_put(shard, may_alias=False))


def placed_like(host: np.ndarray, like: jax.Array) -> jax.Array:
    """`host`, whose memory it may take over, with the dtype and on the devices of `like`."""
    if is_key(like):
        data = placed_like(host, jax.random.key_data(like))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    # Committing an array that was free to follow others would recompile the programs that use it.
    placed = from_host(host, like.dtype, like.sharding if like.committed else None, copy=None)
    # Transfers that queued up would each hold their host array.
    return placed.block_until_ready()

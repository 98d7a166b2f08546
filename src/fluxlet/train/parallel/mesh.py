"""A Trainer on several devices, in one process or many.

The step stays one program over whole arrays, and XLA adds the communication. That is why
BatchNorm sees the whole batch, and why any loss function gives what it would on one device.
"""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from fluxlet.core import Handle, Names, Param, params, params_as
from fluxlet.core.arrays import from_host, is_numeric, is_wide, x64_if
from fluxlet.data import DataLoader
from fluxlet.data.loader import between_epochs, read_parts, stream_checksum
from fluxlet.placement.mesh import DATA_AXIS, data_mesh
from fluxlet.train.batch_arguments import Arguments, arrays_in, as_arguments, batch_size, map_arrays
from fluxlet.train.parallel import collectives
from fluxlet.train.parallel.single_device import Batches, Strategy
from fluxlet.tree import Tree


def new_strategy(devices: object, shard: str) -> Strategy:
    """The strategy for a Trainer's `devices` and `shard`."""
    if shard not in ("data", "params"):
        raise ValueError(f"shard must be 'data' or 'params', got {shard!r}")
    if devices is None:
        if shard == "params":
            raise ValueError("shard='params' needs devices to split over: pass devices='all'")
        return Strategy()
    chosen = _checked_devices(devices)
    processes = {device.process_index for device in chosen}
    if processes == {jax.process_index()}:
        return MeshStrategy(chosen, shard)
    if len(processes) != jax.process_count():
        raise ValueError("devices must be this process's own, or include some of every process")
    return ClusterStrategy(chosen, shard)


def _checked_devices(devices: object) -> list[jax.Device]:
    wanted = "devices must be 'all' or a list of JAX devices, such as jax.devices()[:2]"
    if isinstance(devices, str):
        if devices != "all":
            raise ValueError(f"{wanted}; got {devices!r}")
        return jax.devices()
    if not isinstance(devices, Iterable):
        raise TypeError(f"{wanted}; got {devices!r}")
    chosen = list(devices)
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"{wanted}; got {chosen!r}")
    if not chosen or len(set(chosen)) != len(chosen):
        raise ValueError(f"devices must name one or more devices, each once; got {chosen!r}")
    return sorted(chosen, key=lambda device: device.process_index)


class MeshStrategy(Strategy):
    """Splits each batch over `devices`, and with `shard="params"` each Param too."""

    def __init__(self, devices: Sequence[jax.Device], shard: str) -> None:
        self.mesh, self.splits_params = data_mesh(devices), shard == "params"
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(DATA_AXIS))
        self.wide = False  # Whether the model is in float64, so that batches may be too.

    def place(self, model: Tree) -> None:
        self.wide = any(map(is_wide, params(model)))
        for handle in Names(model).handles.values():
            self._move(handle.base, self._sharding_for(handle.base))

    def replicate(self, handles: Sequence[Handle]) -> None:
        for handle in handles:
            self._move(handle, self.everywhere)

    def put(self, batch: Arguments) -> tuple[int, Arguments]:
        size = batch_size(batch)
        return size, map_arrays(lambda array: self._put_whole(array, size), batch)

    def call(self, compiled: Callable[..., Tree], *batch: Tree) -> Tree:
        with jax.set_mesh(self.mesh):
            return compiled(*batch)

    def reading_params(self, dtype: DTypeLike | None) -> contextlib.AbstractContextManager:
        if not self.splits_params:
            return super().reading_params(dtype)
        # Left to itself, XLA may keep a weight split and gather the batch instead.
        return params_as(dtype, self.whole)

    def split(self, batch: Arguments) -> Arguments:
        # An argument must split evenly, but a value inside the program need not: XLA pads it.
        size, constrain = batch_size(batch), jax.lax.with_sharding_constraint
        return map_arrays(lambda x: constrain(x, self.by_rows) if _rows(x, size) else x, batch)

    def scatter(self, gradient: Array, param: Param) -> Array:
        return jax.lax.with_sharding_constraint(gradient, param.sharding)

    def whole(self, results: Tree) -> Tree:
        return jax.lax.with_sharding_constraint(results, self.everywhere)

    def _sharding_for(self, handle: Handle) -> NamedSharding:
        even = [axis for axis, length in enumerate(handle.shape) if length % self.mesh.size == 0]
        if not (self.splits_params and isinstance(handle, Param) and even and handle.size):
            return self.everywhere
        return NamedSharding(self.mesh, PartitionSpec(*[None] * even[0], DATA_AXIS))

    def _batch_sharding(self, array: Any, size: int) -> NamedSharding:
        return self.by_rows if _rows(array, size) and not size % self.mesh.size else self.everywhere

    def _move(self, handle: Handle, sharding: NamedSharding) -> None:
        handle.to_device(sharding)

    def _put_whole(self, array: Any, size: int) -> Any:
        if not is_numeric(array):
            return array
        sharding = self._batch_sharding(array, size)
        if isinstance(array, jax.Array) and sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        return from_host(array, array.dtype if self.wide and is_wide(array) else None, sharding)


class ClusterStrategy(MeshStrategy):
    """A mesh over several processes, each of which holds only its own part of a batch."""

    spans_processes = True

    def __init__(self, devices: Sequence[jax.Device], shard: str) -> None:
        super().__init__(devices, shard)
        self.is_main = jax.process_index() == 0
        self.device_counts = np.bincount([device.process_index for device in devices])

    def place(self, model: Tree) -> None:
        handles = Names(model).handles.items()
        described = repr([(path, h.shape, str(h.dtype), h.frozen) for path, h in handles])
        if not collectives.same_everywhere(zlib.crc32(described.encode())):
            raise ValueError("the processes' models differ in their names, shapes or freezing")
        super().place(model)

    def put(self, batch: Arguments) -> tuple[int, Arguments]:
        if not all(getattr(array, "is_fully_addressable", True) for array in arrays_in(batch)):
            return batch_size(batch), batch  # Already one array across the processes.
        sizes = self._part_sizes(batch)
        size = int(sizes.sum())
        each, rest = divmod(size, self.mesh.size)
        if not rest and np.array_equal(sizes, each * self.device_counts):
            return size, self._join(batch, size)
        own = batch_size(batch)
        with x64_if(self.wide):
            batch = map_arrays(
                lambda x: collectives.concatenate(x, sizes) if _rows(x, own) else x, batch
            )
        return super().put(batch)

    def batches(self, loader: Iterable[Any], done: int = 0) -> Batches:
        if not isinstance(loader, DataLoader):
            yield from super().batches(loader, done)
            return
        with contextlib.closing(read_parts(loader, self._own_rows)) as parts:
            for number, (size, part) in enumerate(parts):
                if number == 0:
                    _compare_streams(loader)
                batch = as_arguments(part)
                if size % self.mesh.size:
                    yield super().put(batch)
                    continue
                if loader.collate is not None:
                    self._part_sizes(batch)
                yield size, self._join(batch, size)

    def align(self, loader: object) -> None:
        if isinstance(loader, DataLoader):
            state = between_epochs(loader.state_dict())
            loader.load_state_dict(collectives.value_of_main(state))

    def agree(self, value: bool, question: str) -> bool:
        if not collectives.same_everywhere(value):
            raise ValueError(f"the processes disagree about {question}")
        return value

    def largest(self, numbers: Sequence[int]) -> list[int]:
        return collectives.gather(numbers).max(axis=0).tolist()

    def leave(self) -> None:
        jax.distributed.shutdown()

    def _own_rows(self, size: int) -> slice:
        """What this process reads of a batch. Each reads all of one that does not divide."""
        each, rest = divmod(size, self.mesh.size)
        rank = jax.process_index()
        before, own = int(self.device_counts[:rank].sum()), int(self.device_counts[rank])
        return slice(None) if rest else slice(before * each, (before + own) * each)

    def _part_sizes(self, part: Arguments) -> np.ndarray:
        """The rows in each process's part. Parts of unequal form would hang or corrupt a step."""
        size = batch_size(part)
        numeric = filter(is_numeric, arrays_in(part))
        form = [(x.shape[_rows(x, size) :], str(x.dtype)) for x in numeric]
        sizes, forms = collectives.gather([size, zlib.crc32(repr(form).encode())]).T
        if len(set(forms)) > 1:
            raise ValueError(
                f"the processes' parts of a batch differ in more than their rows (ours is {form}); "
                "pad every part to one length"
            )
        return sizes.astype(np.int64)

    def _join(self, part: Arguments, size: int) -> Arguments:
        own = batch_size(part)

        def join(array: Any) -> Any:
            if not _rows(array, own):
                return self._put_whole(array, -1)
            shape = (size, *array.shape[1:])
            # A copy, since JAX may read it after a loop has refilled the caller's array.
            with x64_if(self.wide):
                return jax.make_array_from_process_local_data(self.by_rows, np.array(array), shape)

        return map_arrays(join, part)

    def _move(self, handle: Handle, sharding: NamedSharding) -> None:
        if handle.sharding.is_fully_addressable:
            handle.set_value(collectives.array_of_main(np.asarray(handle.value)))
        handle.to_device(sharding)


def _compare_streams(loader: DataLoader) -> None:
    checksum = stream_checksum(loader)
    if checksum is not None and not collectives.same_everywhere(checksum):
        warnings.warn(
            "The processes' streams begin differently, but each process keeps only its rows of a "
            "batch and drops the rest. Give all of them the whole stream, in the same order.",
            stacklevel=2,
        )


def _rows(array: Any, size: int) -> bool:
    """Whether `array` has a row of numbers for each of `size` examples."""
    return array.shape[:1] == (size,) and is_numeric(array)

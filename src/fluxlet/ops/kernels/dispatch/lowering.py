"""Choosing, as a program is lowered, between a kernel and plain XLA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from fluxlet.ops.kernels.cpu import library
from fluxlet.placement.mesh import DATA_AXIS

FlatFunction = Callable[..., Sequence[jax.Array]]


def new_primitive(name: str, *, multiple_results: bool) -> Primitive:
    """A primitive that runs eagerly by compiling itself."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results

    @functools.lru_cache(maxsize=1024)
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run(*arrays: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*arrays)

    primitive.def_impl(run)
    return primitive


def has_typed_sharding(*arrays: Any) -> bool:
    """Whether we are in a `shard_map` or among Explicit axes, whose rules only `lax` knows."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    return any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes)


def lower_on_cpu(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    *,
    native: FlatFunction,
    portable: FlatFunction,
    split_inputs: Sequence[bool] | None,
    split_outputs: Sequence[bool],
) -> Any:
    """Lower to `native`, on each shard if the batch is sharded, or else to `portable`.

    The `split_` flags tell which arrays have the batch as their first axis; None means that the
    kernel cannot run on shards.
    """
    chosen = portable
    if _kernels_apply(ctx):
        in_float32 = functools.partial(_in_float32, native, ctx.avals_out)
        if _device_count(ctx) == 1:
            chosen = in_float32
        elif split_inputs is not None and _splits_evenly(ctx.avals_in, split_inputs):
            chosen = _on_each_shard(in_float32, split_inputs, split_outputs)
    return mlir.lower_fun(chosen, multiple_results=True)(ctx, *operands)


def lower_on_cuda(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    *,
    native: FlatFunction,
    portable: FlatFunction,
    split_inputs: Sequence[bool] | None,
    split_outputs: Sequence[bool],
) -> Any:
    """Like `lower_on_cpu`, for a `native` that calls cuDNN.

    JAX's cuDNN calls need a list of devices that it gathers before lowering, unless they are in a
    `shard_map`. So there is one even on a single device.
    """
    chosen = portable
    if split_inputs is not None and not ctx.module_context.lowering_parameters.for_export:
        if _splits_evenly(ctx.avals_in, split_inputs):
            chosen = _on_each_shard(native, split_inputs, split_outputs)
        elif _device_count(ctx) == 1 and jax.sharding.get_abstract_mesh().empty:
            alone = AbstractMesh((1,), (DATA_AXIS,), (AxisType.Auto,))
            chosen = _on_each_shard(native, split_inputs, split_outputs, alone)
    return mlir.lower_fun(chosen, multiple_results=True)(ctx, *operands)


def shard_count() -> int:
    """In a `native` function: the number of shards of the batch."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.shape[DATA_AXIS] if DATA_AXIS in mesh.manual_axes else 1


def sum_over_shards(partial_sums: Any) -> Any:
    """In a `native` function: the total of each shard's arrays."""
    return jax.lax.psum(partial_sums, DATA_AXIS) if shard_count() > 1 else partial_sums


def _kernels_apply(ctx: mlir.LoweringRuleContext) -> bool:
    if ctx.module_context.lowering_parameters.for_export:
        return False
    arrays: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if any(a.size == 0 or (_is_inexact(a) and a.dtype.itemsize > 4) for a in arrays):
        return False
    return library.status().isa is not None


def _device_count(ctx: mlir.LoweringRuleContext) -> int | None:
    return getattr(ctx.module_context.axis_context, "num_devices", None)


def _splits_evenly(arrays: Sequence[Any], split: Sequence[bool]) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names != (DATA_AXIS,) or mesh.manual_axes:
        return False
    batches = [array.shape[0] for array, is_split in zip(arrays, split, strict=True) if is_split]
    return all(batch % mesh.size == 0 for batch in batches)


def _on_each_shard(
    f: FlatFunction, inputs: Sequence[bool], outputs: Sequence[bool], mesh: Any = None
) -> FlatFunction:
    return jax.shard_map(
        f, mesh=mesh, in_specs=_specs(inputs), out_specs=_specs(outputs), check_vma=False
    )


def _specs(split: Sequence[bool]) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(DATA_AXIS) if is_split else PartitionSpec() for is_split in split)


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _in_float32(
    native: FlatFunction, expected: Sequence[Any], *arrays: jax.Array
) -> tuple[jax.Array, ...]:
    results = native(*(a.astype(jnp.float32) if _is_inexact(a) else a for a in arrays))
    return tuple(result.astype(like.dtype) for result, like in zip(results, expected, strict=True))

"""An array function with two implementations: native on the CPU, and plain JAX everywhere else."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fluxlet._jax_internals import ArrayType
from fluxlet.core.arrays import is_wide, x64_if
from fluxlet.ops.kernels.dispatch.lowering import (
    has_typed_sharding,
    lower_on_cpu,
    lower_on_cuda,
    new_primitive,
)


@dataclasses.dataclass(frozen=True, repr=False)
class Kernel:
    """Call it with arrays or None by position, and hashable options by keyword.

    Both implementations take those arguments and return a tuple of arrays. `portable` defines the
    shapes, the derivatives and the behaviour under `vmap`. `native` calls `library.call`, and sees
    only non-empty arrays, with half precision widened to float32.

    `split_inputs` and `split_outputs` are the positions of arrays whose first axis is the batch.
    With them, `native` runs on each shard of a sharded batch, and must make its other outputs
    equal on all shards with `sum_over_shards`. `cuda`, if given, takes the place of `native` on
    NVIDIA GPUs, with half precision left as it is; it needs `split_inputs`.

    `separable` promises that all outputs are split, and that no example affects another. `vmap`
    then joins its axis to the batch, unless it maps an input that is not split.

    `outline` returns arrays with the results' shapes and dtypes. It shortens the first step where
    `portable` is slow to trace.
    """

    portable: Callable[..., tuple[jax.Array, ...]]
    native: Callable[..., Sequence[jax.Array]]
    split_inputs: tuple[int, ...] = ()
    split_outputs: tuple[int, ...] = ()
    cuda: Callable[..., Sequence[jax.Array]] | None = None
    separable: bool = False
    outline: Callable[..., Sequence[jax.Array]] | None = None

    def __call__(self, *arguments: Any, **options: Any) -> tuple[jax.Array, ...]:
        present = tuple(index for index, array in enumerate(arguments) if array is not None)
        arrays = [arguments[index] for index in present]
        if has_typed_sharding(*arrays):
            return self.portable(*arguments, **options)
        use = _Use(self, len(arguments), present, tuple(sorted(options.items())))
        return tuple(_kernel_p.bind(*arrays, function=use))

    def __repr__(self) -> str:
        return self.portable.__name__


@dataclasses.dataclass(frozen=True)
class _Use:
    """A kernel with its options, as a function of just the arrays that are present."""

    kernel: Kernel
    arity: int
    present: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        # Parts of `lax` narrow their constants unless x64 is on.
        with x64_if(any(map(is_wide, arrays))):
            return self.run(self.kernel.portable, *arrays)

    def run(self, implementation: Callable[..., Any], *arrays: jax.Array) -> Sequence[jax.Array]:
        by_position = dict(zip(self.present, arrays, strict=True))
        return implementation(*map(by_position.get, range(self.arity)), **dict(self.options))


def behave_like_function(primitive: Primitive) -> None:
    """Take the jvp, batching and default lowering of `primitive` from its parameter `function`."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], *, function: Any) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def of_moving(*values: jax.Array) -> list[jax.Array]:
            moved = dict(zip(moving, values, strict=True))
            return list(function(*(moved.get(i, primal) for i, primal in enumerate(primals))))

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = _map_function
    mlir.register_lowering(
        primitive, mlir.lower_fun(lambda *arrays, function: function(*arrays), True)
    )


def _map_function(arrays: Sequence[Any], axes: Sequence[int | None], *, function: Any) -> Any:
    results = jax.vmap(function, in_axes=tuple(axes))(*arrays)
    return results, [0] * len(results)


def _map_kernel(arrays: Sequence[Any], axes: Sequence[int | None], *, function: _Use) -> Any:
    split = [index in function.kernel.split_inputs for index in function.present]
    mapped = [position for position, axis in enumerate(axes) if axis is not None]
    if not function.kernel.separable or not all(split[position] for position in mapped):
        return _map_function(arrays, axes, function=function)
    size, joined = arrays[mapped[0]].shape[axes[mapped[0]]], list(arrays)
    for position in itertools.compress(range(len(arrays)), split):
        stacked = batching.bdim_at_front(arrays[position], axes[position], size)
        leading, joined[position] = stacked.shape[:2], jax.lax.collapse(stacked, 0, 2)
    results = _kernel_p.bind(*joined, function=function)
    return [result.reshape(*leading, *result.shape[1:]) for result in results], [0] * len(results)


def _result_types(*types: Any, function: _Use) -> Sequence[Any]:
    # Tracing would narrow a ShapeDtypeStruct's float64 to float32.
    shapes = (ArrayType(t.shape, t.dtype, weak_type=t.weak_type) for t in types)
    outline = function.kernel.outline
    results = jax.eval_shape(
        functools.partial(function.run, outline) if outline else function, *shapes
    )
    return [ArrayType(r.shape, r.dtype) for r in results]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, function: _Use, on_cuda: bool) -> Any:
    kernel = function.kernel
    lower, native = (lower_on_cuda, kernel.cuda) if on_cuda else (lower_on_cpu, kernel.native)
    if native is None:
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)
    split_inputs = [index in kernel.split_inputs for index in function.present]
    return lower(
        ctx,
        operands,
        native=functools.partial(function.run, native),
        portable=function,
        split_inputs=split_inputs if kernel.split_inputs else None,
        split_outputs=[index in kernel.split_outputs for index in range(len(ctx.avals_out))],
    )


_kernel_p = new_primitive("fluxlet_kernel", multiple_results=True)
_kernel_p.def_abstract_eval(_result_types)
behave_like_function(_kernel_p)
batching.primitive_batchers[_kernel_p] = _map_kernel
mlir.register_lowering(_kernel_p, functools.partial(_lower, on_cuda=False), platform="cpu")
mlir.register_lowering(_kernel_p, functools.partial(_lower, on_cuda=True), platform="cuda")

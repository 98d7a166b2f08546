"""Choosing how the CPU computes one pass of a convolution."""

import dataclasses
import functools
import math
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import ArrayType
from fluxlet.ops import activations
from fluxlet.ops.dtypes import repeated_over, widened
from fluxlet.ops.kernels.conv import cpu_rewrites
from fluxlet.ops.kernels.conv.problem import Convolution, Pass, with_xla
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import in_float32

# The lanes of the widest vector. With half as many channels or fewer, most of it would be idle.
_LANES = 16
_FEW_CHANNELS = _LANES // 2
# Below this many channels, moving a dilated input into lattices costs what Winograd saves.
_MANY_CHANNELS = 64
# The bfloat16 tiles read channels in runs of up to this many, and keep a bit for each tap.
_RUN, _MOST_TAPS = 32, 64


def with_kernels(
    conv: Convolution,
    output: Pass,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
    relu: bool = False,
) -> jax.Array:
    """One pass on the CPU. `bias` and `relu` finish the pass "y"."""
    batch = a.shape[0]
    if conv.algorithm == "search":
        conv = _using(_fastest(conv, output, batch), conv)
    bias = in_float32(bias)
    if _tiles_pay(conv, output, a):
        b = b.astype(a.dtype)
        return _call("tiled", conv, output, a, b, bias, relu=relu, **library.product_options(a))
    if rewriter := _rewriter(conv, output, batch):
        if bias is not None or conv.algorithm == "xla":
            a, b = widened(a), widened(b)  # XLA does some of the sums, so round after them.
        return with_bias_relu(rewriter(output, a, b), bias, relu)
    b = b if output == "dw" else widened(b)  # These take the filter in float32.
    method = "winograd" if _takes_winograd(conv, batch) else "direct"
    return _call(method, conv, output, a, b, bias, relu=relu)


def method_of(conv: Convolution, x: ArrayType) -> str | None:
    """The kernel that computes y from such an `x`; None if `conv` is rewritten or timed first."""
    if _tiles_pay(conv, "y", x):
        return "tiled"
    if conv.algorithm == "search" or _rewriter(conv, "y", x.shape[0]):
        return None
    return "winograd" if _takes_winograd(conv, x.shape[0]) else "direct"


def _takes_winograd(conv: Convolution, batch: int) -> bool:
    return conv.algorithm == "winograd" or _winograd_pays(conv, batch)


def _call(
    method: str,
    conv: Convolution,
    output: Pass,
    a: jax.Array,
    *others: jax.Array | None,
    **options: Any,
) -> jax.Array:
    shape = conv.shapes(output, len(a))[-1]
    result = shape if output == "dw" else library.like(a, shape)
    options |= {"groups": conv.groups, "flip": bool(conv.flip)}
    options |= library.window_options(conv.window)
    return library.call(f"{method}_conv_{output}", [a, *others], [result], **options)[0]


def _tiles_pay(conv: Convolution, output: Pass, a: jax.Array | ArrayType) -> bool:
    """Whether to multiply in bfloat16. Only AMX is so much faster as to beat Winograd."""
    read = conv.out_channels if output == "dx" else conv.in_channels
    fits = (
        conv.groups == 1
        and read % _RUN == 0
        and math.prod(conv.window.each("kernel")) <= _MOST_TAPS
    )
    if a.dtype != jnp.bfloat16 or not fits or conv.algorithm not in ("auto", "direct"):
        return False
    instructions = library.bf16_instructions()
    batch = a.shape[0]
    return instructions == "amx" or (instructions != "none" and not _winograd_pays(conv, batch))


def with_bias_relu(y: jax.Array, bias: jax.Array | None, relu: bool) -> jax.Array:
    y = y if bias is None else y + repeated_over(bias, y)
    return activations.relu(y) if relu else y


def _using(algorithm: str, conv: Convolution) -> Convolution:
    return dataclasses.replace(conv, algorithm=algorithm)


def _rewriter(conv: Convolution, output: Pass, batch: int) -> Callable[..., jax.Array] | None:
    """A function of `(output, a, b)`, unless a kernel should take this convolution as it is."""
    inputs, outputs = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    if conv.algorithm == "xla":
        return functools.partial(with_xla, conv)
    if conv.algorithm == "winograd":
        return None
    if conv.groups > 1 and inputs == 1 < outputs <= _FEW_CHANNELS:
        return functools.partial(cpu_rewrites.without_multiplier, with_kernels, conv)
    few_outputs = conv.groups == 1 and outputs <= _FEW_CHANNELS < inputs
    if few_outputs and conv.has_unit_stride and output != "dx" and not _winograd_pays(conv, batch):
        return functools.partial(cpu_rewrites.mirrored, with_kernels, conv)
    wide = cpu_rewrites.merged(conv, _LANES)
    if wide != conv and inputs > 1 and _winograd_pays(wide, batch):
        return functools.partial(cpu_rewrites.with_merged_groups, with_kernels, conv, wide)
    lattices = math.prod(conv.window.each("dilation"))
    if lattices > 1 and conv.has_unit_stride and min(inputs, outputs) >= _MANY_CHANNELS:
        plain = cpu_rewrites.undilated(conv)
        if _winograd_pays(plain, batch * lattices, batch * math.prod(conv.window.each("output"))):
            return functools.partial(cpu_rewrites.on_lattices, with_kernels, conv)
    return None


def _winograd_pays(conv: Convolution, batch: int, pixels: int | None = None) -> bool:
    """Whether "auto" prefers it to a direct convolution of `pixels` outputs."""
    channels = min(conv.in_channels, conv.out_channels) // conv.groups
    if conv.algorithm != "auto" or not conv.suits_winograd or channels < _FEW_CHANNELS:
        return False
    *depth, height, width = conv.window.each("output")
    images = batch * math.prod(depth)
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    # In multiplications for each pair of channels, with the measured cost of the transforms.
    return 52 * tiles + 200 < 9 * (pixels or images * height * width)


@functools.cache
def _fastest(conv: Convolution, output: Pass, batch: int) -> str:
    def seconds(algorithm: str) -> float:
        run = jax.jit(functools.partial(with_kernels, _using(algorithm, conv), output))
        arrays = [np.ones(shape, np.float32) for shape in conv.shapes(output, batch)[:2]]
        operands = jax.device_put(arrays, jax.local_devices(backend="cpu")[0])
        return min(timeit.repeat(lambda: run(*operands).block_until_ready(), number=1, repeat=4))

    candidates = ["direct", "xla", *(["winograd"] if conv.suits_winograd else [])]
    if conv.groups > 1 or set(conv.window.each("dilation")) != {1}:
        candidates.append("auto")  # It may rewrite these for Winograd.
    # A new thread is outside the trace and the mesh of the program that is being lowered.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(min, candidates, key=seconds).result()

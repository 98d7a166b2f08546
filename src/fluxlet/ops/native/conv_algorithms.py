"""The ways to compute one pass of a convolution, and the choice among them."""

import dataclasses
import functools
import math
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.ops import activations
from fluxlet.ops.geometry import Window
from fluxlet.ops.native import library

Pass = Literal["y", "dx", "dw"]
"""What is computed: y from (x, w), dx from (dy, w), or dw from (x, dy)."""

ALGORITHMS = ("auto", "search", "winograd", "direct", "xla")

# With this many channels or fewer, most lanes of a vector would be idle.
_FEW_CHANNELS = 8


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Everything about a convolution but its batch size, which may be symbolic or sharded."""

    window: Window
    in_channels: int
    out_channels: int
    groups: int
    flip: bool
    algorithm: str

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (*self.window.each("kernel"), self.in_channels // self.groups, self.out_channels)

    def x_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.window.each("input"), self.in_channels)

    def y_shape(self, batch: int) -> tuple[int, ...]:
        return (batch, *self.window.each("output"), self.out_channels)

    def shapes(self, output: Pass, batch: int) -> tuple[tuple[int, ...], ...]:
        """The shapes of a pass's two operands, then that of its result."""
        x, w, y = self.x_shape(batch), self.w_shape, self.y_shape(batch)
        return {"y": (x, w, y), "dx": (y, w, x), "dw": (x, y, w)}[output]

    @property
    def has_unit_stride(self) -> bool:
        return set(self.window.each("stride")) == {1}

    @property
    def suits_winograd(self) -> bool:
        last_two = [(axis.kernel, axis.dilation) for axis in self.window.axes[-2:]]
        return self.has_unit_stride and last_two == [(3, 1), (3, 1)]


def check_algorithm(conv: Convolution) -> None:
    if conv.algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {ALGORITHMS}, but got {conv.algorithm!r}")
    if conv.algorithm == "winograd" and not conv.suits_winograd:
        kernel, stride, dilation = map(conv.window.each, ("kernel", "stride", "dilation"))
        raise ValueError(
            'algorithm="winograd" serves only kernels that end in 3x3, with stride and dilation 1, '
            f"but got kernel {kernel}, stride {stride} and dilation {dilation}"
        )


def with_xla(conv: Convolution, output: Pass, a: jax.Array, b: jax.Array) -> jax.Array:
    """The plain convolutions that XLA hands to cuDNN or MIOpen on a GPU."""
    forward = functools.partial(_xla_forward, conv)
    if output == "y":
        return forward(a, b)
    unknown = jnp.zeros_like(a, shape=conv.shapes(output, a.shape[0])[-1])
    if output == "dx":
        return jax.vjp(lambda x: forward(x, b), unknown)[1](a)[0]
    return jax.vjp(lambda w: forward(a, w), unknown)[1](b)[0]


def with_kernels(
    conv: Convolution,
    output: Pass,
    a: jax.Array,
    b: jax.Array,
    bias: jax.Array | None = None,
    relu: bool = False,
) -> jax.Array:
    """One pass in float32 on the CPU. `bias` and `relu` finish the pass "y"."""
    batch = a.shape[0]
    algorithm = _chosen(conv, output, batch)
    if algorithm == "xla":
        return with_bias_relu(with_xla(conv, output, a, b), bias, relu)
    if algorithm == "direct" and conv.in_channels == conv.groups < conv.out_channels:
        if conv.groups > 1 and conv.out_channels <= _FEW_CHANNELS * conv.groups:
            return _with_repeated_input(conv, output, a, b, bias, relu)
    elif algorithm == "direct" and output != "dx" and _gains_from_mirroring(conv):
        return with_bias_relu(_mirrored(conv, output, a, b), bias, relu)
    sizes = [batch, conv.in_channels, conv.out_channels, conv.groups, conv.flip, relu]
    ints = [*sizes, *library.window_ints(conv.window)]
    shape = conv.shapes(output, batch)[-1]
    return library.call(f"{algorithm}_conv_{output}", [a, b, bias], [shape], ints)[0]


def with_bias_relu(y: jax.Array, bias: jax.Array | None, relu: bool) -> jax.Array:
    y = y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)
    return activations.relu(y) if relu else y


def _xla_forward(conv: Convolution, x: jax.Array, w: jax.Array) -> jax.Array:
    rank = len(conv.window.axes)
    spatial = "DHW"[-rank:]
    return jax.lax.conv_general_dilated(
        x,
        jnp.flip(w, range(rank)) if conv.flip else w,
        conv.window.each("stride"),
        conv.window.padding,
        rhs_dilation=conv.window.each("dilation"),
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=conv.groups,
    )


def _chosen(conv: Convolution, output: Pass, batch: int) -> str:
    if conv.algorithm == "search":
        return _fastest(conv, output, batch)
    if conv.algorithm == "auto":
        return "winograd" if _winograd_pays(conv, batch) else "direct"
    return conv.algorithm


def _winograd_pays(conv: Convolution, batch: int) -> bool:
    channels = min(conv.in_channels, conv.out_channels) // conv.groups
    if not conv.suits_winograd or channels < _FEW_CHANNELS:
        return False
    *depth, height, width = conv.window.each("output")
    images = batch * math.prod(depth)
    tiles = images * math.ceil(height / 4) * math.ceil(width / 4)
    # In multiplications for each pair of channels, with the measured cost of the transforms.
    return 56 * tiles + 200 < 9 * images * height * width


@functools.cache
def _fastest(conv: Convolution, output: Pass, batch: int) -> str:
    def seconds(algorithm: str) -> float:
        candidate = dataclasses.replace(conv, algorithm=algorithm)
        run = jax.jit(functools.partial(with_kernels, candidate, output))
        arrays = [np.ones(shape, np.float32) for shape in conv.shapes(output, batch)[:2]]
        operands = jax.device_put(arrays, jax.local_devices(backend="cpu")[0])
        return min(timeit.repeat(lambda: run(*operands).block_until_ready(), number=1, repeat=4))

    candidates = ["direct", "xla", *(["winograd"] if conv.suits_winograd else [])]
    # A new thread is outside the trace and the mesh of the program that is being lowered.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(min, candidates, key=seconds).result()


def _with_repeated_input(
    conv: Convolution, output: Pass, a: jax.Array, b: jax.Array, bias: jax.Array | None, relu: bool
) -> jax.Array:
    """A depthwise convolution with a channel multiplier, as one without."""
    channels, multiplier = conv.out_channels, conv.out_channels // conv.groups
    plain = dataclasses.replace(conv, in_channels=channels, groups=channels, algorithm="direct")
    if output != "dx":
        return with_kernels(plain, output, jnp.repeat(a, multiplier, -1), b, bias, relu)
    dx = with_kernels(plain, output, a, b)
    return dx.reshape(*dx.shape[:-1], conv.groups, multiplier).sum(-1)


def _gains_from_mirroring(conv: Convolution) -> bool:
    few_outputs = conv.out_channels <= _FEW_CHANNELS < conv.in_channels
    return few_outputs and conv.groups == 1 and conv.has_unit_stride


def _mirrored(conv: Convolution, output: Pass, x: jax.Array, b: jax.Array) -> jax.Array:
    """Through the convolution from y to x, since the kernels are better at few input channels."""
    axes = tuple(
        a._replace(input=a.output, before=a.extent - 1 - a.before, after=a.extent - 1 - a.after)
        for a in conv.window.axes
    )
    mirror = Convolution(
        Window(axes), conv.out_channels, conv.in_channels, 1, not conv.flip, "direct"
    )
    if output == "y":
        return with_kernels(mirror, "dx", x, b.swapaxes(-1, -2))
    return with_kernels(mirror, "dw", b, x).swapaxes(-1, -2)

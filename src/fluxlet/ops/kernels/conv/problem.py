"""The description of a convolution, and its passes as plain XLA operations."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp

from fluxlet.ops.windows import Window

Pass = Literal["y", "dx", "dw"]
"""What is computed: y from (x, w), dx from (dy, w), or dw from (x, dy)."""

ALGORITHMS = ("auto", "search", "winograd", "direct", "xla")

_Ints = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Everything about a convolution but its batch size, which may be symbolic or sharded."""

    window: Window
    in_channels: int
    out_channels: int
    groups: int
    flip: bool
    algorithm: str
    mapped: int = 1
    """The groups are those of this many unrelated convolutions, which `vmap` has joined."""
    wide_filter: bool = False
    """The filter and its gradient are float32, and stand for their casts to the data's type."""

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
        return _suits_winograd(*self.window.steps)


def _suits_winograd(kernel: _Ints, stride: _Ints, dilation: _Ints) -> bool:
    return set(stride) == {1} and kernel[-2:] == (3, 3) and dilation[-2:] == (1, 1)


def check_algorithm(algorithm: str, kernel: _Ints, stride: _Ints, dilation: _Ints) -> None:
    """Raises unless `algorithm` exists and serves such a filter, whatever the input's size."""
    if algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be one of {ALGORITHMS}, but got {algorithm!r}")
    if algorithm == "winograd" and not _suits_winograd(kernel, stride, dilation):
        raise ValueError(
            'algorithm="winograd" serves only kernels that end in 3x3, with stride and dilation 1, '
            f"but got kernel {kernel}, stride {stride} and dilation {dilation}"
        )


def with_xla(conv: Convolution, output: Pass, a: jax.Array, b: jax.Array) -> jax.Array:
    """The plain convolutions that XLA hands to cuDNN or MIOpen on a GPU."""
    if conv.wide_filter:
        narrow = dataclasses.replace(conv, wide_filter=False)
        result = with_xla(narrow, output, a, b.astype(a.dtype))
        return result.astype(jnp.float32) if output == "dw" else result
    forward = functools.partial(_xla_forward, conv)
    if output == "y":
        return forward(a, b)
    unknown = jnp.zeros_like(a, shape=conv.shapes(output, a.shape[0])[-1])
    if output == "dx":
        return jax.vjp(lambda x: forward(x, b), unknown)[1](a)[0]
    return jax.vjp(lambda w: forward(a, w), unknown)[1](b)[0]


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

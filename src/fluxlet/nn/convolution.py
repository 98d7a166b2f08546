"""Convolutions of `(N, *spatial, C)` in one, two or three dimensions."""

from collections.abc import Sequence
from typing import Any

import jax

from fluxlet._checks import checked_size
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import checked_activation, checked_window, spatial_input
from fluxlet.nn._layer import Bias, Init, InputSize, Weighted, activated
from fluxlet.nn.init import glorot_uniform
from fluxlet.ops.activations import Activation
from fluxlet.ops.convolution import conv_bias_act, conv_transpose
from fluxlet.ops.kernels.conv.problem import check_algorithm
from fluxlet.ops.windows import Padding, Sizes, checked_output_padding, checked_padding, per_axis


class _Convolution(Weighted):
    def _configure(
        self,
        kernel: Any,
        in_channels: InputSize,
        out_channels: Any,
        activation: Activation | None,
        **options: Any,
    ) -> None:
        self.kernel = checked_window(self, "kernel", kernel)
        self.in_channels = checked_size(self, "in_channels", in_channels, inferable=True)
        self.out_channels = out_channels
        self.activation = checked_activation(self, activation)
        self.stride, self.padding = options["stride"], options["padding"]
        self.dilation, self.groups = options["dilation"], options["groups"]
        self.flip, self.algorithm = options["flip"], options["algorithm"]
        stride = per_axis(self.stride, len(self.kernel), "stride")
        dilation = per_axis(self.dilation, len(self.kernel), "dilation")
        check_algorithm(self.algorithm, self.kernel, stride, dilation)
        checked_padding(self.padding, len(self.kernel))

    def _build(self, in_channels: int, init: Init, bias: Bias) -> None:
        out = self.out_channels = checked_size(self, "out_channels", self.out_channels)
        groups = self.groups = checked_size(self, "groups", self.groups)
        if in_channels % groups or out % groups:
            raise ValueError(
                f"{type(self).__name__} expects channels that are multiples of its {groups} "
                f"groups; got {in_channels} in and {out} out."
            )
        self.in_channels = in_channels
        self._create(init, (*self.kernel, in_channels // groups, out), bias, (out,))

    def _images(self, x: ArrayLike) -> jax.Array:
        x = self._input(x)
        *kernel, per_group, _ = self.weight.shape
        return spatial_input(x, len(kernel), per_group * self.groups)

    def _options(self) -> dict[str, Any]:
        names = ("stride", "padding", "dilation", "groups", "flip", "algorithm")
        return {name: getattr(self, name) for name in names}


class Conv(_Convolution):
    """`activation(conv(x, weight) + bias)`, with the options of `ops.conv`.

    `kernel` is a tuple, whose length is the number of spatial axes. The weight has shape
    `(*kernel, in_channels // groups, out_channels)`. `bias` and `init` are as in `Dense`.

    >>> nn.Conv((3, 3), 1, 8, ops.relu, stride=2, padding="same")(np.ones((4, 9, 9, 1))).shape
    (4, 5, 5, 8)
    """

    def __init__(
        self,
        kernel: Sequence[int],
        in_channels: InputSize,
        out_channels: int,
        activation: Activation | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        flip: bool = False,
        bias: Bias = True,
        algorithm: str = "auto",
        init: Init = glorot_uniform,
    ) -> None:
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options = {"flip": flip, "algorithm": algorithm}
        self._configure(kernel, in_channels, out_channels, activation, **geometry, **options)
        self._build_or_wait(self.in_channels, init=init, bias=bias)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = self._images(x)
        return conv_bias_act(x, self.weight, self.bias, self.activation, **self._options())


class DepthwiseConv(Conv):
    """A `Conv` with one group for each input channel.

    `out_channels` is a multiple of `in_channels`, and by default equal to it.
    """

    def __init__(
        self,
        kernel: Sequence[int],
        in_channels: InputSize,
        out_channels: int | None = None,
        activation: Activation | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        flip: bool = False,
        bias: Bias = True,
        algorithm: str = "auto",
        init: Init = glorot_uniform,
    ) -> None:
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": None}
        options = {"flip": flip, "algorithm": algorithm}
        self._configure(kernel, in_channels, out_channels, activation, **geometry, **options)
        self._build_or_wait(self.in_channels, init=init, bias=bias)

    def _build(self, in_channels: int, init: Init, bias: Bias) -> None:
        self.groups = in_channels
        if self.out_channels is None:
            self.out_channels = in_channels
        super()._build(in_channels, init, bias)


class ConvTranspose(_Convolution):
    """The transpose of a convolution, which enlarges its input by `stride`.

    `padding` crops the result and `output_padding` extends its end, as in PyTorch; `"same"` gives
    exactly `stride` times the input's size. The weight's shape is a `Conv`'s.

    >>> nn.ConvTranspose((4, 4), 8, 3, stride=2, padding="same")(np.ones((1, 5, 5, 8))).shape
    (1, 10, 10, 3)
    """

    def __init__(
        self,
        kernel: Sequence[int],
        in_channels: InputSize,
        out_channels: int,
        activation: Activation | None = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        flip: bool = False,
        bias: Bias = True,
        algorithm: str = "auto",
        init: Init = glorot_uniform,
    ) -> None:
        rank = len(checked_window(self, "kernel", kernel))
        checked_output_padding(output_padding, rank, stride, dilation)
        self.output_padding = output_padding
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options = {"flip": flip, "algorithm": algorithm}
        self._configure(kernel, in_channels, out_channels, activation, **geometry, **options)
        self._build_or_wait(self.in_channels, init=init, bias=bias)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = self._images(x)
        y = conv_transpose(x, self.weight, output_padding=self.output_padding, **self._options())
        return activated(y, self.bias, self.activation)

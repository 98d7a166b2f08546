"""Convolutions that suit no kernel, written in terms of ones that do.

Each function takes `run(conv, output, a, b)`, which computes a pass of the new convolution.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.conv.problem import Convolution, Pass
from fluxlet.ops.windows import Axis, Window

Run = Callable[[Convolution, Pass, jax.Array, jax.Array], jax.Array]


def without_multiplier(
    run: Run, conv: Convolution, output: Pass, a: jax.Array, b: jax.Array
) -> jax.Array:
    """Depthwise with several outputs for each input: repeat the inputs."""
    multiplier = conv.out_channels // conv.groups
    plain = dataclasses.replace(conv, in_channels=conv.out_channels, groups=conv.out_channels)
    if output != "dx":
        return run(plain, output, jnp.repeat(a, multiplier, -1), b)
    dx = run(plain, output, widened(a), b)  # It is rounded only after the sum.
    return dx.reshape(*dx.shape[:-1], conv.groups, multiplier).sum(-1)


def mirrored(run: Run, conv: Convolution, output: Pass, x: jax.Array, b: jax.Array) -> jax.Array:
    """y or dw with stride 1, through the convolution from y to x, which swaps the channels."""
    axes = tuple(
        a._replace(input=a.output, before=a.extent - 1 - a.before, after=a.extent - 1 - a.after)
        for a in conv.window.axes
    )
    mirror = Convolution(
        Window(axes), conv.out_channels, conv.in_channels, 1, not conv.flip, conv.algorithm
    )
    if output == "y":
        return run(mirror, "dx", x, b.swapaxes(-1, -2))
    return run(mirror, "dw", b, x).swapaxes(-1, -2)


def merged(conv: Convolution, channels: int) -> Convolution:
    """`conv` with as many groups made one as have at most `channels` together."""
    widest = max(conv.in_channels, conv.out_channels) // conv.groups
    # A NaN spreads through merged groups, so they stay within one mapped convolution.
    related = conv.groups // conv.mapped
    count = max(n for n in range(1, max(channels // max(widest, 1), 1) + 1) if related % n == 0)
    return dataclasses.replace(conv, groups=conv.groups // count)


def with_merged_groups(
    run: Run, conv: Convolution, wide: Convolution, output: Pass, a: jax.Array, b: jax.Array
) -> jax.Array:
    """As `wide`, which has fewer groups, with a block-diagonal filter."""
    count = conv.groups // wide.groups
    block_of_output = np.arange(conv.out_channels) // (conv.out_channels // conv.groups) % count
    on_diagonal = np.arange(count)[:, None, None] == block_of_output
    in_blocks = (*conv.w_shape[:-2], count, *conv.w_shape[-2:])
    on_diagonal = jnp.broadcast_to(on_diagonal, in_blocks)
    if output == "dw":
        return jnp.where(on_diagonal, run(wide, output, a, b).reshape(in_blocks), 0).sum(-3)
    w = jnp.where(on_diagonal, b[..., None, :, :], 0)
    return run(wide, output, a, w.reshape(wide.w_shape))


def undilated(conv: Convolution) -> Convolution:
    """What `conv`, with stride 1, does to each lattice of padded inputs a dilation apart."""
    axes = [
        Axis(math.ceil(a.output / a.dilation) + a.kernel - 1, a.kernel, 1, 1, 0, 0)
        for a in conv.window.axes
    ]
    return dataclasses.replace(conv, window=Window(tuple(axes)))


def on_lattices(run: Run, conv: Convolution, output: Pass, a: jax.Array, b: jax.Array) -> jax.Array:
    """With each of those lattices as an example of its own."""
    plain, steps = undilated(conv), conv.window.each("dilation")
    inputs, outputs = (np.multiply(plain.window.each(side), steps) for side in ("input", "output"))
    x_padding = [
        (x.before, n - x.before - x.input)
        for x, n in zip(conv.window.axes, inputs.tolist(), strict=True)
    ]
    y_padding = [(0, n - x.output) for x, n in zip(conv.window.axes, outputs.tolist(), strict=True)]
    a = _split(a, y_padding if output == "dx" else x_padding, steps)
    if output == "dw":
        return run(plain, output, a, _split(b, y_padding, steps))
    return _join(run(plain, output, a, b), x_padding if output == "dx" else y_padding, steps)


def _split(array: jax.Array, padding: list[tuple[int, int]], steps: tuple[int, ...]) -> jax.Array:
    array, rank = jnp.pad(array, [(0, 0), *padding, (0, 0)]), len(steps)
    sizes = [n // step for n, step in zip(array.shape[1:-1], steps, strict=True)]
    paired = array.reshape(len(array), *np.ravel([sizes, steps], "F").tolist(), -1)
    lattices = jnp.moveaxis(paired, range(2, 2 * rank + 1, 2), range(1, rank + 1))
    return jax.lax.collapse(lattices, 0, rank + 1)


def _join(array: jax.Array, padding: list[tuple[int, int]], steps: tuple[int, ...]) -> jax.Array:
    lattices, rank = array.reshape(-1, *steps, *array.shape[1:]), len(steps)
    paired = jnp.moveaxis(lattices, range(1, rank + 1), range(2, 2 * rank + 1, 2))
    sizes = np.multiply(array.shape[1:-1], steps).tolist()
    inside = [slice(before, n - after) for n, (before, after) in zip(sizes, padding, strict=True)]
    return paired.reshape(len(paired), *sizes, -1)[:, *inside]

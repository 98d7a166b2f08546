"""Times the three passes of convolutions from real networks, beside PyTorch's."""

import argparse
import functools
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import OURS, Contender, compare_each, lead, print_machine, write_results
from benchmarks.worker import Case

PASSES = ("y", "dx", "dw")


class Shape(NamedTuple):
    """A convolution with a square filter, padded by half of its extent."""

    batch: int
    sizes: tuple[int, ...]
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1

    @property
    def options(self) -> dict[str, int]:
        padding = 0 if self.kernel == self.stride else self.dilation * (self.kernel - 1) // 2
        return {
            "stride": self.stride,
            "padding": padding,
            "groups": self.groups,
            "dilation": self.dilation,
        }

    @property
    def array_shapes(self) -> list[tuple[int, ...]]:
        """Those of x, w and y, in Fluxlet's layout."""
        shrink = self.dilation * (self.kernel - 1) + 1 - 2 * self.options["padding"]
        outputs = [(size - shrink) // self.stride + 1 for size in self.sizes]
        w = (*[self.kernel] * len(self.sizes), self.inputs // self.groups, self.outputs)
        return [(self.batch, *self.sizes, self.inputs), w, (self.batch, *outputs, self.outputs)]

    @property
    def flops(self) -> int:
        """Of one pass, computed directly."""
        _, w, y = self.array_shapes
        return 2 * math.prod(y[:-1]) * math.prod(w)

    @property
    def is_dense_3x3(self) -> bool:
        plain = (len(self.sizes), self.kernel, self.stride, self.groups, self.dilation)
        return plain == (2, 3, 1, 1, 1) and min(self.inputs, self.outputs) >= 16

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in self.array_shapes]


SHAPES = {
    "resnet50 stem": Shape(8, (224, 224), 3, 64, 7, 2),
    "resnet50 56 3x3": Shape(8, (56, 56), 64, 64, 3),
    "resnet50 56 expand": Shape(8, (56, 56), 64, 256, 1),
    "resnet50 56 shortcut": Shape(8, (56, 56), 256, 512, 1, 2),
    "resnet50 56 strided": Shape(8, (56, 56), 128, 128, 3, 2),
    "resnet50 28 3x3": Shape(8, (28, 28), 128, 128, 3),
    "resnet50 14 3x3": Shape(8, (14, 14), 256, 256, 3),
    "resnet50 14 reduce": Shape(8, (14, 14), 1024, 256, 1),
    "resnet50 7 3x3": Shape(8, (7, 7), 512, 512, 3),
    "resnet50 7 expand": Shape(8, (7, 7), 512, 2048, 1),
    "resnext 28 grouped": Shape(8, (28, 28), 256, 256, 3, groups=32),
    "cifar 32 3x3": Shape(64, (32, 32), 16, 16, 3),
    "vgg stem": Shape(4, (224, 224), 3, 64, 3),
    "vgg 112 3x3": Shape(4, (112, 112), 128, 128, 3),
    "vgg 28 3x3": Shape(4, (28, 28), 512, 512, 3),
    "unet 250 3x3": Shape(2, (250, 250), 32, 32, 3),
    "unet upsampling": Shape(2, (128, 128), 64, 128, 2, 2),
    "unet head": Shape(2, (250, 250), 32, 3, 3),
    "dcgan 4x4": Shape(32, (32, 32), 64, 128, 4, 2),
    "deeplab dilated": Shape(2, (33, 33), 256, 256, 3, dilation=6),
    "vit patches": Shape(8, (224, 224), 3, 384, 16, 16),
    "mobilenet 112 depthwise": Shape(8, (112, 112), 32, 32, 3, groups=32),
    "mobilenet 56 strided": Shape(8, (56, 56), 144, 144, 3, 2, groups=144),
    "mobilenet 56 pointwise": Shape(8, (56, 56), 24, 144, 1),
    "convnext 56 depthwise": Shape(8, (56, 56), 96, 96, 7, groups=96),
    "convnext 14 depthwise": Shape(8, (14, 14), 384, 384, 7, groups=384),
    "audio waveform": Shape(4, (16000,), 1, 512, 10, 5),
    "audio wavenet": Shape(4, (8000,), 64, 128, 3, dilation=128),
    "audio conformer": Shape(8, (500,), 256, 256, 31, groups=256),
    "3-D unet": Shape(1, (32, 32, 32), 32, 32, 3),
    "3-D strided": Shape(1, (16, 56, 56), 32, 64, 3, 2),
    "batch 1 56 3x3": Shape(1, (56, 56), 64, 64, 3),
    "batch 1 14 3x3": Shape(1, (14, 14), 256, 256, 3),
    "batch 1 14 reduce": Shape(1, (14, 14), 1024, 256, 1),
}


def in_fluxlet(name: str, output: str) -> Case:
    import jax

    from fluxlet import ops

    options = SHAPES[name].options
    x, w, dy = jax.device_put(SHAPES[name].arrays())
    function, operands = {
        "y": (ops.conv, (x, w)),
        "dx": (functools.partial(ops.conv_grad_data, x_shape=x.shape), (dy, w)),
        "dw": (functools.partial(ops.conv_grad_filter, w_shape=w.shape), (x, dy)),
    }[output]
    compiled = jax.jit(functools.partial(function, **options))
    return Case(lambda: compiled(*operands).block_until_ready())


def in_torch(name: str, output: str, channels_last: bool) -> Case:
    import torch

    shape = SHAPES[name]
    x, w, dy = map(torch.from_numpy, shape.arrays())
    tensors = [x.movedim(-1, 1), w.movedim((-1, -2), (0, 1)), dy.movedim(-1, 1)]
    stride, padding, dilation = (
        [shape.options[key]] * len(shape.sizes) for key in ("stride", "padding", "dilation")
    )
    if channels_last and len(shape.sizes) == 1:
        # Only images have this format, so a sequence becomes an image one row high.
        tensors = [tensor[:, :, None] for tensor in tensors]
        stride, padding, dilation = [1, *stride], [0, *padding], [1, *dilation]
    last = torch.channels_last_3d if len(stride) == 3 else torch.channels_last
    layout = last if channels_last else torch.contiguous_format
    x, w, dy = (tensor.clone(memory_format=layout) for tensor in tensors)
    options = (stride, padding, dilation, False, [0] * len(stride), shape.groups)
    if output == "y":
        return Case(lambda: torch.ops.aten.convolution(x, w, None, *options))
    wanted = [output == "dx", output == "dw", False]
    return Case(lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *options, wanted))


def peak_gflops() -> float:
    """The rate of the faster of XLA's and PyTorch's large matrix products."""
    contenders = {
        name: Contender(f"benchmarks.operators:{name}_product") for name in ("xla", "torch")
    }
    (results,) = compare_each(contenders, [{"size": 2048}], rounds=3, seconds=0.3)
    return 2 * 2048**3 / 1e6 / min(ms for result in results.values() for ms in result["round_ms"])


def xla_product(size: int) -> Case:
    import jax

    square = jax.numpy.ones((size, size))
    return Case(lambda: (square @ square).block_until_ready())


def torch_product(size: int) -> Case:
    import torch

    image, weight = torch.ones(1, size, size, 1), torch.ones(size, size, 1, 1)
    image = image.contiguous(memory_format=torch.channels_last)
    # As a convolution it runs in oneDNN, which is faster than MKL on AMD's processors.
    return Case(lambda: torch.nn.functional.conv2d(image, weight))


def measure(names: list[str], rounds: int, seconds: float) -> dict[str, dict[str, Any]]:
    contenders = {
        OURS: Contender("benchmarks.operators:in_fluxlet", {}, {"JAX_PLATFORMS": "cpu"}),
        "torch": Contender("benchmarks.operators:in_torch", {"channels_last": False}),
        "torch-channels-last": Contender("benchmarks.operators:in_torch", {"channels_last": True}),
    }
    cases = [{"name": name, "output": output} for name in names for output in PASSES]
    comparisons = compare_each(contenders, cases, rounds=rounds, seconds=seconds)
    rows: dict[str, dict[str, Any]] = {name: {} for name in names}
    for case, results in zip(cases, comparisons, strict=True):
        row, milliseconds = rows[case["name"]], results[OURS]["step_ms"]
        gflops = SHAPES[case["name"]].flops / milliseconds / 1e6
        row[case["output"]] = {"ms": milliseconds, "gflops": gflops, "ratio": lead(results)[1]}
        if case["output"] == PASSES[-1]:
            passes = [row[output] for output in PASSES]
            row["ratio"] = sum(p["ms"] * p["ratio"] for p in passes) / sum(p["ms"] for p in passes)
            cells = "".join("{gflops:9.0f}{ratio:6.2f}x".format(**p) for p in passes)
            print(f"{case['name']:24}{cells}{row['ratio']:9.2f}x", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the shapes' names")
    parser.add_argument("--rounds", type=int, default=4, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=0.06, help="length of a turn")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    options = parser.parse_args()
    names = [name for name in SHAPES if any(part in name for part in options.only)]
    if not names or options.rounds < 1:
        parser.error("there is nothing to time")

    print_machine()
    peak = peak_gflops()
    print(f"Peak, as a large matrix product: {peak:.0f} GFLOP/s")
    print("Our GFLOP/s, counted as for a direct convolution, and PyTorch's best time over ours:")
    print(f"{'':24}{''.join(f'{name:>16}' for name in PASSES)}{'all three':>10}")
    rows = measure(names, options.rounds, options.seconds)
    if dense := [row["ratio"] for name, row in rows.items() if SHAPES[name].is_dense_3x3]:
        print(f"3x3 with stride 1, on average: {statistics.mean(dense):.2f}x")
    write_results(options.json, peak_gflops=peak, rows=rows)


if __name__ == "__main__":
    main()

"""What XLA would be given on a GPU, checked without one."""

import functools
import re

import jax
import pytest

import fluxlet as fl
from fluxlet import ops
from tests.gpu.cases import (
    CALLS,
    FILTER,
    IMAGE,
    NETWORKS,
    call,
    convolutional,
    transformer,
    with_gradients,
)
from tests.gpu.lowering import custom_calls, lowered, lowered_step

on_each_gpu = pytest.mark.parametrize("platform", ["cuda", "rocm"])


def lowered_both_ways(f, arrays, platform):
    """The text of `f` with its gradients."""
    return lowered(functools.partial(with_gradients, f), *arrays, platform=platform)


def convolutions(text):
    """The layouts, window, groups and types of each convolution, less those that XLA drops.

    Those are forward passes, left unused by the derivation of a backward one.
    """
    return set(re.findall(r"stablehlo\.convolution\(.*?\)(.*)", text))


def test_every_op_has_a_case():
    assert {each.name for calls in CALLS.values() for each in calls} == set(ops.__all__)


@on_each_gpu
@pytest.mark.parametrize("calls", CALLS.values(), ids=CALLS)
def test_ops_and_their_gradients_are_plain_xla(calls, platform):
    for each in calls:
        assert custom_calls(lowered_both_ways(each, each.arrays, platform)) == set(), each.name


def test_our_cpu_calls_would_be_noticed():
    conv = call("conv", IMAGE, FILTER)
    targets = custom_calls(lowered_both_ways(conv, conv.arrays, "cpu"))
    assert any(name.startswith("fluxlet") for name in targets) == bool(fl.info().isa)


@on_each_gpu
@pytest.mark.parametrize(
    "conv",
    [
        call("conv", IMAGE, FILTER, padding=((1, 1), (1, 1)), algorithm="winograd"),
        call("conv", IMAGE, (3, 2, 4, 6), stride=2, padding=((0, 1), (2, 0)), groups=2),
        call("conv", IMAGE, (5, 5, 1, 8), groups=8),
        call("conv", (2, 12, 4), (3, 4, 8), dilation=2),
        call("conv", (2, 4, 4, 4, 2), (2, 2, 2, 2, 4)),
        call("conv_bias_act", IMAGE, FILTER, (16,), activation=ops.relu),
    ],
)
def test_the_three_passes_are_the_convolutions_that_jax_itself_gives_xla(conv, platform):
    def plain(x, w):
        axes, option = "DHW"[5 - x.ndim :], conv.options.get
        return jax.lax.conv_general_dilated(
            x,
            w,
            window_strides=[option("stride", 1)] * len(axes),
            padding=option("padding", "VALID"),
            rhs_dilation=[option("dilation", 1)] * len(axes),
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=option("groups", 1),
        )

    ours = convolutions(lowered_both_ways(conv, conv.arrays, platform))
    assert len(ours) == 3
    assert ours == convolutions(lowered_both_ways(plain, conv.arrays[:2], platform))


@on_each_gpu
@pytest.mark.parametrize("network", NETWORKS)
def test_a_training_step_is_plain_xla(network, platform):
    text = lowered_step(network, platform)
    assert custom_calls(text) == set()
    # Three passes for each of two layers, less the gradient of the images.
    assert len(convolutions(text)) == (5 if network is convolutional else 0)


@on_each_gpu
def test_a_sharded_step_is_plain_xla(platform):
    text = lowered_step(convolutional, platform, devices=jax.devices("cpu")[:2], shard="params")
    assert "num_partitions = 2" in text
    assert (custom_calls(text), len(convolutions(text))) == (set(), 5)


def test_an_exported_model_calls_nothing_outside_xla():
    model, x = transformer()
    assert custom_calls(fl.export(fl.bf16(model), x).mlir_module()) <= {"shape_assertion"}


@pytest.mark.parametrize("count", [1, 2])
def test_only_a_single_gpu_finishes_a_filters_gradient_with_its_layer(count):
    devices = jax.devices("cpu")[:count] if count > 1 else None
    text = lowered_step(convolutional, "cuda", devices=devices)
    tied = re.search(r"optimization_barrier .* : tensor<8x4x4x8xf32>, tensor<3x3x8x8xf32>", text)
    assert bool(tied) == (count == 1)

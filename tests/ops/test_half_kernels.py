"""The CPU kernels on half-precision arrays, with each kind of bfloat16 instructions."""

import functools
import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import losses, ops
from fluxlet.ops.dense import dense
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.recurrent import lstm
from tests.oracle import assert_close, kernels_in, normal, value_and_gradients

pytestmark = pytest.mark.usefixtures("quick_compilation")


def in_bf16(*arrays):
    return [array.astype(jnp.bfloat16) for array in arrays]


def recur(x, w, u):
    zeros = jnp.zeros((len(x), len(u)), x.dtype)
    return lstm(x, (zeros, zeros), w, u, None)[0]


CASES = {
    "dense": (
        lambda x, w, b: dense(x, w, b, ops.gelu),
        in_bf16(normal(70, 300), normal(300, 45) / 17, normal(45)),
    ),
    "conv": (
        lambda x, w: ops.conv(x, w, stride=2, padding=1),
        in_bf16(normal(3, 9, 9, 32), normal(3, 3, 32, 64) / 17),
    ),
    "attention": (
        lambda q, k, v: ops.attention(q, k, v, causal=True),
        in_bf16(*(normal(2, 70, 2, 24, seed=seed) for seed in range(2, 5))),
    ),
    "lstm": (recur, in_bf16(normal(9, 6, 20), normal(20, 160) / 4, normal(40, 160) / 6)),
}


@functools.cache
def in_float64(name):
    f, arrays = CASES[name]
    (dy,) = in_bf16(normal(*jax.eval_shape(f, *arrays).shape, seed=1))

    @jax.jit
    def run(dy, *arrays):
        y, pull_back = jax.vjp(f, *arrays)
        return y, *pull_back(dy)

    return run(*(jnp.asarray(array, np.float64) for array in (dy, *arrays)))


@pytest.fixture(params=library.BF16_INSTRUCTIONS)
def instructions(request, monkeypatch):
    if request.param not in library.supported_bf16_instructions(library.status().isa):
        pytest.skip("this processor lacks them")
    monkeypatch.setenv("FLUXLET_BF16", request.param)
    return request.param


def test_each_kind_of_instructions(instructions):
    def everything(inputs):
        return {name: value_and_gradients(f, *inputs[name]) for name, (f, _) in CASES.items()}

    inputs = {name: arrays for name, (_, arrays) in CASES.items()}
    program = jax.jit(everything).lower(inputs).compile()
    assert set(re.findall(r'instructions = "(\w+)"', program.as_text())) == {instructions}
    assert ("tiled_conv_dw" in kernels_in(program)) == (instructions != "none")
    for name, results in program(inputs).items():
        for ours, theirs in zip(results, in_float64(name), strict=True):
            assert_close(ours, theirs, 1e-2)


def in_torch(torch, name, x, w, other=None):
    functional = torch.nn.functional
    if name == "dense":
        return functional.gelu(functional.linear(x, w.T, other))
    if name == "conv":
        y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), stride=2, padding=1)
        return y.permute(0, 2, 3, 1)
    if name == "attention":
        heads = (array.transpose(1, 2) for array in (x, w, other))
        return functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
    h = c = x.new_zeros(len(x), len(other))
    outputs = []
    for step in x.unbind(1):
        h, c = torch.lstm_cell(step, (h, c), w.T, other.T)
        outputs.append(h)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("name", CASES)
def test_errors_are_no_larger_than_pytorchs_under_autocast(name):
    torch = pytest.importorskip("torch")
    f, arrays = CASES[name]
    tensors = [torch.tensor(np.float32(array), requires_grad=True) for array in arrays]
    with torch.autocast("cpu", torch.bfloat16):
        y = in_torch(torch, name, *tensors).bfloat16()
    y.backward(torch.tensor(normal(*y.shape, seed=1)).bfloat16())
    peer = [y.detach().float(), *(tensor.grad.bfloat16().float() for tensor in tensors)]
    for *both, truth in zip(value_and_gradients(f, *arrays), peer, in_float64(name), strict=True):
        ours, theirs = (np.linalg.norm(np.float64(np.asarray(a)) - np.asarray(truth)) for a in both)
        # Even two ways with the same roundings differ by chance: allow two standard deviations.
        assert ours <= theirs * (1 + 2 / np.sqrt(truth.size))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_large_arrays_reach_the_kernels_with_no_widened_copy(dtype):
    def loss(x, w):
        y = ops.batch_norm(ops.layer_norm(dense(x, w)), activation=ops.relu)
        return losses.cross_entropy(y, np.zeros(24, np.int32))

    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((24, 40), (40, 56)))
    text = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().as_text()
    assert "f32[40,56]" in text  # The weight's gradient, which shards may have to add up.
    assert "f32[24,40]" not in text
    assert "f32[24,56]" not in text


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_attention_pooling_and_depthwise_convolution_read_half_precision(dtype, monkeypatch):
    monkeypatch.setenv("FLUXLET_BF16", "none")

    def f(x, w):
        y = ops.conv(ops.attention(x, x, x), w, groups=24, padding=1)
        return ops.mean_pool(ops.group_norm(y, 3), (3, 3), stride=1)

    arrays = [jnp.asarray(a, dtype) for a in (normal(2, 9, 7, 24), normal(3, 3, 1, 24))]
    run = jax.jit(functools.partial(value_and_gradients, f))
    lines = run.lower(*arrays).as_text().splitlines()
    operands = [re.search(r": \((.*)\) ->", line)[1] for line in lines if "@fluxlet_" in line]
    assert len(operands) == 9
    assert not re.search(r"2x\dx\dx24xf32", "".join(operands))
    exact = run(*(jnp.asarray(array, np.float64) for array in arrays))
    for ours, theirs in zip(run(*arrays), exact, strict=True):
        assert_close(ours, theirs, 3 * float(jnp.finfo(dtype).eps))


CONVOLUTIONS = {
    "pointwise": ((2, 9, 7, 300), (1, 1, 300, 70), {}),
    "strided": ((2, 9, 7, 24), (3, 3, 24, 70), {"stride": 2, "padding": 1}),
    "stride past the filter": ((2, 9, 7, 24), (2, 2, 24, 20), {"stride": 3}),
    "few inputs": ((2, 9, 7, 3), (5, 5, 3, 6), {"padding": 2}),
    "few outputs": ((2, 9, 7, 24), (5, 5, 24, 3), {"padding": 2}),
    "groups": ((2, 9, 7, 60), (3, 2, 20, 33), {"groups": 3}),
    "dilated": ((2, 24, 24, 64), (3, 3, 64, 64), {"dilation": 2, "padding": 2}),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_read_and_write_half_precision(name, dtype, monkeypatch):
    monkeypatch.setenv("FLUXLET_BF16", "none")
    x_shape, w_shape, options = CONVOLUTIONS[name]
    arrays = [jnp.asarray(normal(*shape) / 4, dtype) for shape in (x_shape, w_shape)]
    run = jax.jit(functools.partial(value_and_gradients, functools.partial(ops.conv, **options)))
    calls = [line for line in run.lower(*arrays).as_text().splitlines() if "@fluxlet_" in line]
    assert len(calls) == 3
    # The one float32 array of each pass is the filter, or its gradient.
    assert [line.split(" : ")[-1].count("xf32>") for line in calls] == [1, 1, 1]
    exact = run(*(jnp.asarray(array, np.float64) for array in arrays))
    for ours, theirs in zip(run(*arrays), exact, strict=True):
        assert_close(ours, theirs, float(jnp.finfo(dtype).eps))


def test_a_confident_prediction_keeps_its_small_gradient():
    (logits,) = in_bf16(np.array([[8.0, 0.0]]))
    gradient = jax.grad(lambda x: losses.cross_entropy(x, np.array([0])))(logits)
    assert_close(gradient, np.array([[-1, 1]]) / (1 + np.exp(8)), 4e-3)


def test_a_tiny_second_derivative_does_not_pass_through_float16():
    def curvature(x, w):
        def steepness(w):
            return 2.0**-40 * jax.grad(lambda x: dense(x, w, None, ops.gelu).sum())(x).sum()

        return jax.grad(steepness)(w)

    arrays = in_bf16(normal(5, 4), normal(4, 3))
    expected = jax.jit(curvature)(*(jnp.asarray(array, np.float64) for array in arrays))
    assert_close(jax.jit(curvature)(*arrays), expected, 2e-2)


def test_instructions_that_cannot_run_are_refused_by_name(monkeypatch):
    monkeypatch.setenv("FLUXLET_BF16", "abacus")
    with pytest.raises(ValueError, match=r"FLUXLET_BF16 is 'abacus'.*none"):
        library.bf16_instructions()


def test_instructions_that_get_a_product_wrong_are_not_used(unloaded, caplog):
    ask, (best, *others) = library._ask, library.supported_instruction_sets()

    def faulty(isa, question, name):
        wrong = question == "multiplies_correctly" and (isa == best or name != "none")
        return not wrong and ask(isa, question, name)

    unloaded.setattr(library, "_ask", faulty)
    unloaded.setenv("FLUXLET_BF16", "software_vectors")
    with caplog.at_level(logging.WARNING):
        assert library.status().isa == next(iter(others), None)
        assert library.bf16_instructions() == "none"
    assert f"offers {best}, but got a trial product wrong" in caplog.text

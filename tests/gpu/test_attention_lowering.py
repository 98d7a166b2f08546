"""Which route attention takes on a GPU, and what it says about it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import fluxlet as fl
from fluxlet import nn, ops
from fluxlet.ops.kernels.dispatch.choices import recorded_choices
from fluxlet.ops.kernels.gpu import attention_routes, cudnn_attention
from fluxlet.placement.mesh import DATA_AXIS, data_mesh
from fluxlet.placement.target import tracing_for
from tests.gpu.attention_cases import FOR_CUDNN, problem
from tests.gpu.cases import LABELS, transformer
from tests.gpu.lowering import custom_calls, lowered, lowered_step

pytestmark = pytest.mark.usefixtures("with_cudnn")
FORWARD, BIASED_FORWARD = "__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax"


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    attention_routes._say_once.cache_clear()


def lowered_problem(case, dtype=jnp.bfloat16, platform="cuda"):
    return lowered(case.results, *case.arrays(dtype), platform=platform)


@pytest.mark.parametrize(
    ("name", "call"),
    [("a mask of the keys", FORWARD), ("a shared bias, causal and odd", BIASED_FORWARD)],
)
def test_cudnn_serves_in_silence(name, call, caplog):
    assert custom_calls(lowered_problem(FOR_CUDNN[name])) == {call, f"{call}Backward"}
    assert not caplog.records


def test_a_cache_is_given_to_cudnn_with_its_length_and_one_query():
    layer = fl.bf16(nn.MultiHeadAttention(16, 2))
    cache = layer.new_cache(3, 25)
    step = fl.jit(lambda x: layer(x, causal=True, cache=cache))
    text = step.lower(np.ones((3, 1, 16), np.float32), platforms=("cuda",)).as_text()
    (operands,) = re.findall(r"custom_call @.*fmha.* : \((.*?)\)", text)
    stores, lengths = ["3x25x2x8xbf16"] * 2, ["3xi32"] * 2
    assert re.findall(r"<(.*?)>", operands) == ["3x1x2x8xbf16", *stores, *lengths]


def said_about(case, caplog, **options):
    with recorded_choices() as choices:
        assert custom_calls(lowered_problem(case, **options)) == set()
    assert [choice.backend for choice in choices] == ["blocks of queries"] * 2
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("fluxlet", "WARNING")
    return record.getMessage()


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        (problem(), {"dtype": np.float32}, "not float32.*precision='bf16'"),
        (problem(dropout=0.1, key=jax.random.key(0)), {}, "dropout on the.*dropout to 0"),
        (problem(2, 2, 4, 8, 136), {}, "up to 128 features, not 136.*more heads"),
        (problem(), {"platform": "rocm"}, "NVIDIA's GPUs only"),
    ],
)
def test_blocks_come_with_a_reason_and_a_remedy_once(case, options, words, caplog):
    assert re.search(words, said_about(case, caplog, **options))


@pytest.mark.parametrize(("capability", "size", "words"), [(7.5, 8, "Ampere"), (10, 256, "128")])
def test_a_card_that_cudnn_does_not_serve(capability, size, words, caplog, monkeypatch):
    monkeypatch.setattr(cudnn_attention, "_compute_capabilities", lambda: [capability])
    assert words in said_about(problem(2, 2, 4, size), caplog)


def test_without_cudnn(caplog, monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.cuda_versions", None)
    assert "cuDNN is not detected" in said_about(problem(), caplog)


def test_a_batch_that_the_devices_cannot_share(caplog):
    with jax.set_mesh(data_mesh(jax.devices("cpu")[:2])):
        assert "3 does not divide among 2" in said_about(problem(), caplog)


def test_a_shard_map_of_the_users_stores_the_scores_and_says_so(caplog):
    rows, mesh = PartitionSpec(DATA_AXIS), data_mesh(jax.devices("cpu")[:3])
    by_hand = jax.shard_map(ops.attention, mesh=mesh, in_specs=rows, out_specs=rows)
    with tracing_for("gpu"):
        lowered(by_hand, *problem().arrays(jnp.bfloat16)[1:4])
    assert "stores all its scores" in caplog.text


def test_a_vmap_says_so_only_if_it_stores_the_scores(caplog):
    q, bias = jnp.ones((2, 3, 4, 2, 8), jnp.bfloat16), jnp.ones((2, 1, 2, 4, 4))
    with tracing_for("gpu"):
        lowered(jax.vmap(ops.attention), q, q, q)
        assert not caplog.text
        lowered(jax.vmap(lambda q, bias: ops.attention(q, q, q, bias=bias)), q, bias)
    assert "stores all its scores, since no back end runs under a vmap" in caplog.text


def largest_array(length, dtype, **options):
    x = jax.ShapeDtypeStruct((2, length, 4, 8), dtype)
    text = lowered(problem(**options).results, x, x, x, x, None)
    return max(np.prod([int(n) for n in s.split("x")]) for s in re.findall(r"<([\dx]+)x\w+>", text))


@pytest.mark.parametrize("causal", [False, True])
def test_no_block_grows_with_the_square_of_the_length(causal):
    assert largest_array(2**16, np.float32, causal=causal) <= 2**26


def test_a_mask_too_large_to_give_to_cudnn_goes_in_blocks(caplog):
    assert largest_array(2**16, jnp.bfloat16, window=100) <= 2**26
    assert "over 2 GiB" in caplog.text


def test_a_small_problem_has_no_loop():
    assert "stablehlo.while" not in lowered_problem(problem(300, 300, causal=True), np.float32)


@pytest.mark.parametrize("count", [1, 2])
def test_a_mixed_precision_step_gives_cudnn_each_shard_of_the_batch(count):
    devices = jax.devices("cpu")[:count] if count > 1 else None
    text = lowered_step(transformer, "cuda", precision="bf16", devices=devices)
    assert custom_calls(text) == {FORWARD, f"{FORWARD}Backward"}
    batches = re.findall(r"custom_call @.*fmha.* : \(tensor<(\d+)x", text)
    assert set(batches) == {str(len(LABELS) // count)}

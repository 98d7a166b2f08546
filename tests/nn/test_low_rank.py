"""LoRA on the built-in layers. `tests/models/test_lora.py` has the pretrained models."""

import copy
import operator
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from fluxlet.optim.optimizer import pipeline_of
from tests.nn.adapters import moved, training

X = np.random.default_rng(0).standard_normal((4, 5, 8), np.float32)


def blocks():
    return nn.Chain(*[nn.TransformerBlock(8, 2, causal=True, rotary=True) for _ in range(2)])


def loss(model, x):
    return losses.mse(model(x), x)


def test_the_formula():
    layer = moved(nn.lora(nn.Dense(8, 3, ops.tanh, bias=np.ones(3)), rank=2, alpha=6))
    w, a, b = (np.asarray(p.value, np.float64) for p in (layer.weight, layer.lora.a, layer.lora.b))
    np.testing.assert_allclose(layer(X), np.tanh(X @ (w + 3 * a @ b) + 1), atol=1e-5)
    assert training(layer) == ["lora.a", "lora.b"]


def tied_pair():
    first = nn.Dense(8, 8)
    return nn.Chain(first, nn.Dense(8, 8, init=first.weight.T), first)


def weight_norm():
    layer = nn.WeightNorm(nn.Dense(8, 3))
    layer.gain.set_value([0.5, 2, -3])
    return layer


@pytest.mark.parametrize(
    "build",
    [
        blocks,
        tied_pair,
        weight_norm,
        lambda: nn.MultiHeadAttention(8, 4, key_heads=2, bias=False),
        lambda: nn.SkipConnection(
            nn.Maxout(nn.Dense(8, 8), fl.remat(nn.Dense(8, 8))), operator.add
        ),
    ],
)
def test_adapters_start_at_nothing_and_merge_into_plain_layers(build):
    plain = build()
    model = nn.lora(copy.deepcopy(plain), rank=2, alpha=3)
    fresh = copy.deepcopy(model)
    merged = nn.merge_lora(moved(model))
    twin = pickle.loads(pickle.dumps(model))
    run = fl.jit(lambda *models: [each(X) for each in models])
    before, at_first, after, *same = run(plain, fresh, model, merged, twin)
    np.testing.assert_allclose(at_first, before, atol=1e-5)
    assert np.abs(after - before).max() > 0.1
    np.testing.assert_allclose(same, [after, after], atol=1e-4)
    assert list(map(type, fl.modules(merged).values())) == list(
        map(type, fl.modules(plain).values())
    )
    assert not set(fl.params(merged)) & set(fl.params(model))


def test_a_cache_gives_what_the_whole_sequence_does():
    block = moved(nn.lora(blocks()[0], rank=2))

    def in_two(x):
        cache = block.new_cache(4, 5)
        return jnp.hstack([block(x[:, :3], cache=cache), block(x[:, 3:], cache=cache)]), block(x)

    np.testing.assert_allclose(*fl.jit(in_two)(X), atol=1e-5)


def test_a_compiled_model_sees_its_adapters():
    layer = nn.Dense(8, 3)
    predict = fl.jit(layer)
    predict(X)
    np.testing.assert_allclose(predict(X), layer(X), atol=1e-5)
    moved(nn.lora(layer))
    np.testing.assert_allclose(predict(X), layer(X), atol=1e-5)


def test_printing_shows_the_adapters():
    block = nn.lora(nn.TransformerBlock(8, 2), 2, alpha=4, dropout=0.1, where="attention.query")
    assert "query=lora(Dense(8, 8), rank=2, alpha=4, dropout=0.1)," in repr(block)
    assert "Total: 2 arrays, 32 parameters" in repr(block)
    assert repr(nn.lora(nn.Dense(2, 3, ops.relu))).startswith("lora(Dense(2, 3, relu), rank=8)")
    assert repr(nn.merge_lora(block)).startswith("TransformerBlock(8, 2)")


def test_dropout_touches_only_the_adapter_and_only_in_training():
    layer = nn.Dense(8, 3)
    before = layer(X)
    moved(nn.lora(layer, dropout=1.0))
    assert np.abs(layer(X) - before).max() > 0.1
    np.testing.assert_allclose(fl.trainmode(layer)(X), before, atol=1e-6)


def test_a_second_call_keeps_the_first_adapters_training():
    model = nn.Chain(nn.Dense(8, 8), nn.Dense(8, 8), nn.Dense(8, 8))
    nn.lora(nn.lora(model, 2, where=model[0]), 4, where=lambda path, _: path == "layers.2")
    assert training(model) == [f"layers.{i}.lora.{name}" for i in (0, 2) for name in "ab"]


@pytest.mark.parametrize(
    ("options", "remat", "tolerance"),
    [
        ({}, True, 1e-5),
        ({"devices": "all", "shard": "params"}, False, 1e-5),
        ({"precision": "bf16"}, False, 2e-2),
    ],
)
def test_every_way_of_training_makes_the_same_step(options, remat, tolerance):
    model = moved(nn.lora(blocks()[:1], rank=4))
    gradients, before = fl.jit(lambda: fl.gradient(lambda m: loss(m, X), model))(), fl.state(model)
    expected = [
        param.value - gradients[param] if param.trainable else param.value
        for param in fl.params(model)
    ]
    assert len(gradients) == 12 < len(before)
    if remat:
        fl.replace(model, "layers.*", fl.remat)
    fl.Trainer(model, loss, optim.Descent(1.0), **options).step(X)
    for param, value in zip(fl.params(model), expected, strict=True):
        np.testing.assert_allclose(param.value, value, atol=tolerance * param.trainable)


def test_a_half_precision_base_has_float32_adapters():
    model = moved(nn.lora(fl.bf16(nn.Dense(8, 3))))
    assert (model.lora.a.dtype, model(X).dtype) == (jnp.float32, jnp.bfloat16)
    assert nn.merge_lora(model).weight.dtype == jnp.bfloat16


def test_adapters_are_made_on_their_layer_s_device():
    device = jax.devices()[-1]
    assert nn.lora(fl.to_device(nn.Dense(8, 3), device)).lora.a.device == device


def wide_stack():
    sizes = (8, 23, 29, 31, 8)
    return nn.Chain(*[nn.Dense(*sizes[i : i + 2]) for i in range(4)])


def test_the_step_computes_nothing_for_a_frozen_weight():
    model = nn.lora(wide_stack(), rank=2, where="layers.1")
    program = fl.Trainer(model, loss, optim.AdamW()).lower(X).compile().as_text()
    made = re.findall(r"^\s*(?:ROOT )?\S+ = (.*?) ([\w-]+)\(", program, re.MULTILINE)
    results = " ".join(shape for shape, op in made if op not in ("parameter", "get-tuple-element"))
    assert "f32[23,2]" in results
    for layer in model:
        assert "f32[{},{}]".format(*layer.weight.shape) not in results
    # The forward pass makes one; nothing below the adapter needs the gradient of its input.
    assert sum("f32[4,5,23]" in shape and op == "custom-call" for shape, op in made) <= 1


def test_no_activation_is_kept_for_a_frozen_weight():
    def temporary_bytes(depth):
        model = nn.Chain(*[nn.Dense(64, 64) for _ in range(depth)])
        trainer = fl.Trainer(nn.lora(model, where="layers.0"), loss, optim.Descent())
        return trainer.lower(x).compile().memory_analysis().temp_size_in_bytes

    x = np.zeros((1024, 64), np.float32)
    assert temporary_bytes(12) < temporary_bytes(4) + x.nbytes


@pytest.mark.parametrize("cast", [fl.f32, fl.bf16])
def test_a_frozen_weight_has_no_optimiser_state_and_is_never_copied(cast):
    model = nn.lora(cast(wide_stack()), rank=2)
    addresses = [layer.weight.value.unsafe_buffer_pointer() for layer in model]
    trainer = fl.Trainer(model, loss, optim.AdamW())
    trainer.step(X)
    assert [layer.weight.value.unsafe_buffer_pointer() for layer in model] == addresses
    slots = pipeline_of(trainer.optimizer).slots().values()
    assert {slot.param.trainable for slot in slots if any(b.size for b in slot.buffers)} == {True}


class Mine(nn.Dense):
    pass


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be at least 1"),
        ({"rank": 2.0}, TypeError, "rank must be an integer"),
        ({"alpha": float("nan")}, ValueError, "alpha to be a positive number"),
        ({"dropout": 2}, ValueError, "dropout"),
        ({"where": "q_proj"}, ValueError, "'q_proj' selects no Dense layer.*'layers.0'"),
        ({"where": "layers.2"}, ValueError, "selects no Dense layer"),
        ({}, TypeError, "Mine at 'layers.1' is a subclass"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, error, message):
    model = nn.Chain(nn.Dense(2, 2), Mine(2, 2), nn.LayerNorm(2))
    before = repr(model)
    with pytest.raises(error, match=message):
        nn.lora(model, **options)
    assert repr(model) == before


def test_models_that_cannot_be_adapted_or_merged():
    with pytest.raises(ValueError, match="has an adapter already"):
        nn.lora(nn.lora(nn.Dense(2, 2)))
    with pytest.raises(ValueError, match="no Dense layer to adapt"):
        nn.lora(nn.LayerNorm(2))
    with pytest.raises(ValueError, match="autosize"):
        nn.lora(nn.Dense(..., 2))
    with pytest.raises(ValueError, match="no adapters to merge"):
        nn.merge_lora(nn.Dense(2, 2))

"""`nn.quantize`, beside NumPy's product of the codes and scales."""

import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from fluxlet.nn.quantization import dequantized
from tests.nn.adapters import moved, training
from tests.oracle import assert_close, kernels_in, normal

IDS = np.random.default_rng(0).integers(40, size=(4, 6))


class Tied(fl.Module):
    def __init__(self, vocab=40):
        self.embed = nn.Embedding(vocab, 16)
        self.block = nn.TransformerBlock(16, 2, causal=True)
        self.head = nn.Dense(16, vocab, bias=False, init=self.embed.weight.T)

    def __call__(self, ids):
        return self.head(self.block(self.embed(ids)))


def floats(weight):
    parts = (weight.codes, weight.row_scales, weight.column_scales)
    codes, rows, columns = (np.asarray(part.value, np.float64) for part in parts)
    return codes * rows[..., None] * columns[..., None, :]


def predict(model, x=IDS):
    return _predict(model, x)


_predict = fl.jit(lambda model, x: model(x))
_predict.options["warn_after"] = None


def loss(model, ids):
    return losses.cross_entropy(model(ids), np.roll(IDS, 1, 1))


def test_rows_and_columns_of_any_size_keep_their_digits():
    weight = normal(64, 48) * np.logspace(-4, 4, 64)[:, None] * np.logspace(-12, 25, 48)
    weight[3] = weight[:, 5] = 0
    quantized = nn.quantize(nn.Dense(64, 48, init=weight.astype(np.float32))).weight
    assert quantized.codes.dtype == np.int8
    errors = abs(floats(quantized) - weight) / np.outer(
        np.logspace(-4, 4, 64), np.logspace(-12, 25, 48)
    )
    assert errors.max() < 0.06
    assert not floats(quantized)[3].any()
    assert not floats(quantized)[:, 5].any()
    assert not floats(nn.quantize(nn.Dense(2, 3, init=nn.init.zeros)).weight).any()


def test_it_is_a_copy_that_computes_with_its_codes_and_keeps_ties():
    model = Tied()
    before = {path: np.array(array) for path, array in fl.state(model).items()}
    quantized = nn.quantize(model)
    quantized.block.norm1.bias.set_value(np.full(16, 1e-9))
    np.testing.assert_equal({p: np.array(a) for p, a in fl.state(model).items()}, before)
    assert all(param.trainable for param in fl.params(model))
    assert sum(array.dtype == np.int8 for array in fl.state(quantized).values()) == 7
    assert quantized.head.weight.codes is quantized.embed.weight.codes.T
    assert kernels_in(_predict.lower(quantized, IDS)) == {
        "quantized_dense",
        "layer_norm",
        "attention",
    }
    assert_close(predict(quantized), predict(model), 2e-2)
    for path, param in fl.params(model).items():
        if path.endswith("weight") and param.ndim == 2:
            param.set_value(floats(fl.modules(quantized)[path.removesuffix(".weight")].weight))
    assert_close(predict(quantized), predict(model))
    assert_close(predict(nn.quantize(quantized)), predict(model))


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: nn.Dense(8, 5, jnp.tanh), normal(8)),
        (lambda: nn.Dense(8, 5, ops.gelu), normal(0, 8)),
        (lambda: fl.f64(nn.Dense(8, 5, ops.relu)), normal(2, 8)),
        (lambda: nn.WeightNorm(nn.Dense(8, 5)), normal(2, 8)),
        (lambda: nn.Embedding(40, 8, padding_idx=int(IDS[0, 0])), IDS),
        (lambda: nn.Embedding(40, 8, init=fl.Param(normal(8, 40)).T), IDS),
        (lambda: nn.EmbeddingBag(40, 8, mode="max"), IDS),
    ],
)
def test_each_layer_gives_what_its_floats_do(layer, x):
    layer = layer()
    quantized = nn.quantize(layer)
    y = predict(quantized, x)
    assert y.dtype == predict(layer, x).dtype
    assert_close(y, predict(dequantized(quantized), x))
    assert_close(y, predict(layer, x), 2e-2)


def test_an_index_out_of_range_raises_or_gives_nan():
    table = nn.quantize(nn.Embedding(4, 2))
    with pytest.raises(ValueError, match="0 to 3"):
        table(np.array([4]))
    assert np.isnan(predict(table, np.array([-1, 3, 4]))).all(1).tolist() == [True, False, True]


def test_code_that_reads_the_weight_gets_its_floats():
    table, x = nn.quantize(nn.Embedding(2048, 64)), normal(2, 64)
    weight = floats(table.weight)
    head = fl.jit(lambda x: x @ table.weight.T)
    assert kernels_in(head.lower(x)) == {"quantized_dense"}
    assert head.lower(x).compile().memory_analysis().temp_size_in_bytes < weight.size
    for y in (head(x), x @ table.weight.T, jnp.einsum("nd,vd->nv", x, table.weight)):
        assert_close(y, x @ weight.T)
    assert_close(fl.jit(lambda: fl.gradient(lambda x: head(x).sum(), x))()[0], weight.sum(0))
    for read in (np.asarray, jnp.asarray, jnp.positive, lambda w: w[:], lambda w: w.value * 1):
        assert_close(read(table.weight), weight)
    for change in (lambda w: w.set_value(weight), lambda w: w.unfreeze()):
        with pytest.raises(TypeError, match="frozen in int8"):
            change(table.weight)
    assert training(fl.unfreeze(table)) == []


def test_arithmetic_on_codes_or_scales_warns():
    first, second = (nn.quantize(nn.Dense(8, 8)) for _ in range(2))
    with pytest.warns(UserWarning, match=r"weight\.codes.*quantized"):
        fl.fmap(lambda a, b: 0.5 * a + 0.5 * b, first, second)
    with pytest.warns(UserWarning, match=r"weight\.row_scales"):
        fl.fmap(lambda a: a / 2 if a.dtype == np.float32 else a, first)


def test_copies_casts_masks_and_an_average_over_one_base_do_not_warn():
    layer = nn.quantize(nn.Dense(8, 8))
    for f in (jnp.copy, jnp.zeros_like, jnp.isnan, jnp.sum, lambda a: a.astype(jnp.bfloat16)):
        fl.fmap(f, layer)
    average = fl.fmap(lambda a, b: 0.3 * a + 0.7 * b, layer, layer)
    assert_close(average.weight.value, layer.weight.value)


def test_a_stack_of_layers_runs_in_a_scan():
    layers, x = [nn.Dense(8, 8) for _ in range(3)], normal(2, 8)
    stack = nn.quantize(fl.fmap(lambda *arrays: jnp.stack(arrays), *layers))
    y, _ = fl.scan(lambda x, layer: (layer(x), None), x, stack)
    assert_close(y, x @ np.linalg.multi_dot(list(floats(stack.weight))))


@pytest.mark.parametrize(("cast", "dtype"), [(fl.bf16, jnp.bfloat16), (fl.f16, jnp.float16)])
def test_a_cast_changes_the_type_of_the_results_and_no_weight(cast, dtype):
    quantized = nn.quantize(Tied())
    half = cast(quantized)
    np.testing.assert_array_equal(fl.f32(half).head.weight.value, quantized.head.weight.value)
    assert half.block.new_cache(1, 4).keys.dtype == predict(half).dtype == dtype
    assert_close(predict(half), predict(quantized), 3e-2)
    assert nn.quantize(cast(Tied())).head.weight.dtype == dtype


def test_files_pickles_and_copies_keep_every_bit_and_the_tie(tmp_path):
    model, path = nn.quantize(Tied(vocab=16)), tmp_path / "model.safetensors"
    fl.save(path, model)
    untied = Tied(vocab=16)
    untied.head = nn.Dense(16, 16, bias=False)
    np.testing.assert_array_equal(
        fl.load(path, nn.quantize(untied)).head.weight.value, model.head.weight.value
    )
    loaded = fl.load(path, nn.quantize(Tied(vocab=16)))
    for twin in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert (
            twin.head.weight.codes.base is twin.embed.weight.codes is not model.embed.weight.codes
        )
        np.testing.assert_array_equal(predict(twin, IDS % 16), predict(model, IDS % 16))
        assert training(twin) == training(model)
    with pytest.raises(ValueError, match=r"missing: embed.weight\n"):
        fl.load(path, Tied(vocab=16))
    fl.save(path, Tied(vocab=16))
    with pytest.raises(ValueError, match=r"missing: embed.weight.codes"):
        fl.load(path, model)


def test_it_prints_its_int8_numbers():
    model = nn.quantize(Tied())
    assert "Embedding(40, 16),  # 640 int8" in " ".join(str(model).split()).replace(" #", "  #")
    assert "# 640 tied" in str(model)
    assert "7 int8 arrays, 3,712 numbers" in str(model)
    assert repr(model.head.weight).startswith("QuantizedWeight(float32[16, 40])")
    assert fl.summary(nn.quantize(nn.Dense(8, 5)), (1, 8)).splitlines()[1].endswith(" 45")


def test_adapters_have_the_gradients_of_the_floats_and_merge_exactly():
    model = moved(nn.lora(nn.quantize(Tied()), rank=2))
    gradient = fl.jit(lambda model: fl.gradient(lambda model: loss(model, IDS), model))
    ours, theirs = gradient(model), gradient(dequantized(model))
    assert len(ours.params) == 14
    for param in ours.params:
        assert_close(ours[param], theirs[param], 1e-4)
    merged = nn.merge_lora(model)
    assert isinstance(merged.head.weight, fl.Param)
    assert merged.embed.weight.codes.dtype == np.int8
    assert_close(predict(merged), predict(model))


def test_a_trainer_tunes_adapters_in_bf16_and_saves_only_them(tmp_path):
    base, path = Tied(), tmp_path / "adapter.safetensors"
    model = nn.lora(nn.quantize(base), rank=4)
    before, frozen = float(loss(functools.partial(predict, model), IDS)), floats(model.head.weight)
    trainer = fl.Trainer(model, loss, optim.Adam(2e-2), precision="bf16", save="trainable")
    for _ in range(30):
        trainer.step(IDS)
    trainer.save(path)
    assert float(loss(functools.partial(predict, model), IDS)) < before / 2
    np.testing.assert_array_equal(floats(model.head.weight), frozen)
    assert b'"I8"' not in path.read_bytes()
    other_order = nn.quantize(nn.lora(copy.deepcopy(base), rank=4))
    assert training(other_order) == training(model)
    np.testing.assert_array_equal(predict(fl.load(path, other_order)), predict(model))
    with pytest.raises(ValueError, match="leaves out frozen weights"):
        fl.load(path, nn.lora(nn.quantize(Tied()), rank=4))


def test_a_trainer_may_shard_the_codes():
    model = nn.lora(nn.quantize(nn.Chain(nn.Embedding(40, 8), nn.Dense(8, 40))), rank=2)
    expected = loss(functools.partial(predict, model), IDS)
    trainer = fl.Trainer(model, loss, optim.Adam(), devices=jax.devices()[:2], shard="params")
    assert_close(trainer.step(IDS), expected)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 2e-5), ("bf16", 3e-2)])
def test_inference_takes_a_quantized_model(precision, tolerance):
    model = nn.quantize(Tied())
    assert_close(fl.inference(model, precision=precision)(IDS), predict(model), tolerance)


def test_a_weight_in_full_precision_is_left_alone():
    model = Tied()
    model.embed.weight.full_precision = True
    assert nn.quantize(model).head.weight.trainable


@pytest.mark.parametrize("bits", [4, 16, 8.0, "8", None])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="bits=8"):
        nn.quantize(nn.Dense(2, 2), bits)


def test_what_cannot_be_quantized_is_named():
    for number in (np.nan, -np.inf):
        with pytest.raises(ValueError, match=r"Dense at 'layers.0': it holds NaN or infinity"):
            nn.quantize(nn.Chain(nn.Dense(1, 2, init=np.float32([[1, number]]))))
    with pytest.raises(TypeError, match="complex64"):
        nn.quantize(nn.Dense(1, 1, init=np.complex64([[1j]])))
    with pytest.raises(ValueError, match="no Dense or Embedding"):
        nn.quantize(nn.LayerNorm(2))
    with pytest.raises(ValueError, match="autosize"):
        nn.quantize(nn.Dense(..., 2))
    with pytest.raises(ValueError, match=r"outside fl.jit"):
        fl.jit(nn.quantize)(nn.Dense(2, 2))

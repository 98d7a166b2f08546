import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fluxlet as fl
from fluxlet import nn
from tests.io.trees import autoencoder, bits, buffer, network
from tests.oracle import normal


def other_network():
    return nn.Chain(nn.Dense(3, 4), nn.LayerNorm(4), nn.Dropout(0.5), nn.Dense(4, 5), nn.Scale(5))


MISFITS = [
    "missing: layers.4.weight",
    "missing: layers.4.bias",
    "extra: layers.1.mean",
    "extra: layers.1.var",
    "mismatched: layers.3.weight (expected shape (4, 5), got (4, 2))",
    "mismatched: layers.3.bias (expected shape (5,), got (2,))",
]


def listed(message):
    return [line.strip() for line in str(message).splitlines()[1:]]


def test_each_missing_extra_and_mismatched_name_is_listed(path):
    fl.save(path, network())
    before = bits(target := other_network())
    with pytest.raises(ValueError, match="does not match the model") as error:
        fl.load(path, target)
    assert listed(error.value) == MISFITS
    assert bits(target) == before


def test_a_lenient_load_takes_what_fits_and_reports_the_rest(path):
    fl.save(path, model := network())
    before = bits(target := other_network())
    with pytest.warns(UserWarning, match="Skipped") as caught:
        fl.load(path, target, strict=False)
    assert listed(caught[0].message) == MISFITS
    assert caught[0].filename == __file__
    assert bits(target[0]) == bits(model[0])
    assert bits(target)["layers.3.weight"] == before["layers.3.weight"]


def test_freezing_changes_no_key(path):
    fl.save(path, model := network())
    keys = load_file(path).keys()
    fl.freeze(model)
    fl.save(path, model)
    assert load_file(path).keys() == keys
    fl.freeze(target := network())
    assert bits(fl.load(path, target)) == bits(model)


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.int64([2**31]), np.int32),
        (np.int32([-1]), np.uint32),
        (np.int32([2]), np.bool_),
        (np.int32([70_000]), np.float16),
        (np.float32([0.5]), np.int32),
        (np.float32([np.nan]), np.int32),
        (np.float32([1e5]), np.float16),
        (np.array([1e30], jnp.bfloat16), np.float16),
        (np.float64([1e300]), np.float32),
        (np.complex64([1j]), np.float32),
    ],
)
def test_a_value_that_the_models_dtype_cannot_hold_is_refused(path, stored, dtype):
    save_file({"a": np.float32([1]), "b": stored}, path)
    before = bits(target := {"a": buffer([0], np.float32), "b": buffer([0], dtype)})
    with pytest.raises(ValueError, match=rf"b (has|\(expected.*got) {stored.dtype}"):
        fl.load(path, target)
    assert bits(target) == before


@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (np.int64([-5, 2**31 - 1]), np.int32),
        (np.bool_([0, 1]), np.float32),
        (np.float32([np.inf, 0.1]), np.float16),
        (np.array([3, 0.1], jnp.bfloat16), np.float32),
        (np.float16([3, 0.1]), jnp.bfloat16),
    ],
)
def test_other_values_are_converted(path, stored, dtype):
    save_file({"b": stored}, path)
    loaded = fl.load(path, {"b": buffer([0, 0], dtype)})
    assert bits(loaded) == bits({"b": buffer(stored.astype(dtype), dtype)})


def test_an_empty_buffer_takes_the_stored_shape_and_dtype(path):
    fl.save(path, saved := {"seen": buffer([[2**40, 1]], np.int64)})
    assert bits(fl.load(path, {"seen": buffer([], np.float32)})) == bits(saved)


def test_a_tie_is_stored_once_and_stays_a_tie(path):
    fl.save(path, model := autoencoder())
    assert set(load_file(path)) == {"encoder.weight", "encoder.bias", "decoder.bias"}
    twin = fl.load(path, autoencoder())
    assert bits(twin) == bits(model)
    assert len(fl.params(twin)) == 3
    twin["encoder"].weight.set_value(normal(3, 3))
    np.testing.assert_array_equal(twin["decoder"].weight.value, normal(3, 3).T)


def foreign(**weights):
    arrays = {f"{name}.weight": np.ascontiguousarray(w) for name, w in weights.items()}
    return arrays | {"encoder.bias": normal(3), "decoder.bias": normal(3)}


@pytest.mark.parametrize("names", [["encoder"], ["decoder"], ["encoder", "decoder"]])
def test_any_of_a_ties_names_fills_it(path, names):
    weight = normal(3, 3)
    weight[0, 1] = np.nan
    save_file(foreign(**{name: weight.T if name == "decoder" else weight for name in names}), path)
    np.testing.assert_array_equal(fl.load(path, autoencoder())["encoder"].weight.value, weight)


@pytest.mark.parametrize("strict", [True, False])
def test_different_values_under_a_ties_names_are_refused(path, strict):
    save_file(foreign(encoder=normal(3, 3), decoder=normal(3, 3)), path)
    before = bits(target := autoencoder())
    with pytest.raises(ValueError, match=r"coder\.weight and ..coder\.weight are tied"):
        fl.load(path, target, strict=strict)
    assert bits(target) == before


def test_a_files_ties_fill_an_untied_model(path):
    pair = [model := autoencoder(), model]
    fl.save(path, [pair, pair])
    target = fl.load(path, [[autoencoder(tied=False) for _ in range(2)] for _ in range(2)])
    for twin in (*target[0], *target[1]):
        np.testing.assert_array_equal(twin["encoder"].weight.value, model["encoder"].weight.value)
        np.testing.assert_array_equal(twin["decoder"].weight.value, model["decoder"].weight.value)


def test_a_view_that_comes_before_its_base_is_saved_the_right_way_round(path):
    model = autoencoder()
    fl.save(path, {"decoder": model["decoder"], "encoder": model["encoder"]})
    for tied in (True, False):
        twin = fl.load(path, autoencoder(tied))
        for name, layer in model.items():
            np.testing.assert_array_equal(twin[name].weight.value, layer.weight.value)
    fl.save(path, model["decoder"])
    alone = fl.load(path, nn.Dense(3, 3))
    np.testing.assert_array_equal(alone.weight.value, model["decoder"].weight.value)


def test_a_layer_used_twice_does_not_match_one_used_once_or_other_ties(path):
    first, second = nn.Dense(2, 2, bias=False), nn.Dense(2, 2, bias=False)
    fl.save(path, [first, second, second])
    with pytest.raises(ValueError, match=r"extra: 2\.weight"):
        fl.load(path, [first, second])
    with pytest.raises(ValueError, match=r"0\.weight and 2\.weight are tied"):
        fl.load(path, [first, second, first])


def test_sharing_at_every_level_does_not_multiply_the_names(path):
    def doubled(tree):
        for _ in range(60):
            tree = [tree, tree]
        return tree

    fl.save(path, doubled(model := nn.Dense(2, 2)))
    fl.load(path, doubled(twin := nn.Dense(2, 2)))
    assert bits(twin) == bits(model)

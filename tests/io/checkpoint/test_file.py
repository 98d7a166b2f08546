import json
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

import fluxlet as fl
from fluxlet import nn, optim
from fluxlet.io.checkpoint.reading import open_checkpoint
from fluxlet.io.checkpoint.writing import write_checkpoint
from fluxlet.io.safetensors.file import DTYPES
from fluxlet.placement.mesh import data_mesh
from tests.io.trees import autoencoder, bits, buffer, network, split_file, write_file
from tests.oracle import normal


def test_a_loaded_model_continues_as_the_saved_one(path):
    model, x = fl.trainmode(network()), normal(8, 3)
    fl.jit(model)(x)
    fl.save(path, model)
    twin = fl.trainmode(network())
    assert fl.load(path, twin) is twin
    assert bits(twin) == bits(model)
    np.testing.assert_array_equal(fl.jit(twin)(x), fl.jit(model)(x))


def test_every_dtype_and_bit_is_kept(path):
    def tree(seed):
        rng = np.random.default_rng(seed)
        arrays = {}
        for code, dtype in DTYPES.items():
            for shape in [(), (0, 2), (3, 5)]:
                size = dtype.itemsize * int(np.prod(shape))
                raw = rng.integers(2 if code == "BOOL" else 256, size=size, dtype=np.uint8)
                arrays[f"{code}_{len(shape)}_{size}"] = raw.view(dtype).reshape(shape)
        with jax.enable_x64():
            return {name: fl.Buffer(jax.device_put(array)) for name, array in arrays.items()}

    fl.save(path, tree(0))
    assert bits(fl.load(path, tree(1))) == bits(tree(0))
    assert {dtype for dtype, _, _ in bits(tree(0)).values()} == set(DTYPES.values())


def test_the_safetensors_library_reads_the_file_as_documented(path):
    model = autoencoder() | {'naïve "key"\n': buffer([1, 2, 3], np.int8)}
    fl.save(path, model)
    arrays = safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()} == bits(model)
    assert metadata["fluxlet.version"] == "1"
    tie = {"source": "encoder.weight", "transposed": True}
    assert json.loads(metadata["fluxlet.ties"]) == {"decoder.weight": tie}
    checksums = {name: f"{zlib.crc32(a.tobytes()):08x}" for name, a in arrays.items()}
    assert json.loads(metadata["fluxlet.checksums"]) == checksums


def test_a_version_1_file_loads():
    model = autoencoder(tied=False) | {
        "half": buffer([0, 0], jnp.bfloat16),
        "drop": nn.Dropout(0.5),
    }
    fl.load(Path(__file__).with_name("model_v1.safetensors"), model)
    weight = np.arange(9).reshape(3, 3)
    np.testing.assert_array_equal(model["encoder"].weight.value, weight)
    np.testing.assert_array_equal(model["decoder"].weight.value, weight.T)
    assert model["decoder"].bias.value.tolist() == [-1, -2, -3]
    assert model["half"].value.tolist() == [1.5, -256]
    assert model["drop"].random.value.tolist() == [1, 2, 3, 4]


def test_a_file_repacked_by_another_tool_loads(path):
    fl.save(path, model := network())
    metadata = split_file(path)[0]["__metadata__"] | {"licence": "MIT"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)
    assert bits(fl.load(path, network())) == bits(model)


@pytest.mark.parametrize("padding", range(4))
def test_an_unaligned_file_from_another_writer_loads(path, padding):
    weight = normal(3, 2, dtype=np.float64)
    header = {
        "flag": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "layer.weight": {"dtype": "F64", "shape": [3, 2], "data_offsets": [1, 49]},
    }
    write_file(path, header, b"\x07" + weight.tobytes(), padding)
    tree = {"flag": buffer([0], np.int32), "layer": nn.Dense(3, 2, bias=False)}
    fl.load(path, tree | {"drop": nn.Dropout(0.1)})
    assert tree["flag"].value.tolist() == [7]
    np.testing.assert_array_equal(
        tree["layer"].weight.value, weight.astype(np.float32), strict=True
    )


def test_loading_keeps_dtypes_devices_and_compiled_programs(path):
    fl.save(path, model := nn.Dense(3, 2))
    half = fl.load(path, fl.to_device(fl.bf16(nn.Dense(3, 2)), jax.devices()[1]))
    assert bits(half) == bits(fl.bf16(model))
    assert half.weight.device == jax.devices()[1]
    predict, x = fl.jit(twin := nn.Dense(3, 2)), normal(2, 3)
    predict(x)
    fl.load(path, twin)
    np.testing.assert_allclose(predict(x), x @ np.asarray(model.weight.value), rtol=1e-5)
    assert predict.compilations == 1


@pytest.mark.parametrize("axes", [(0,), (None, 0), ()])
def test_sharded_arrays_are_stored_whole_and_load_onto_other_devices(path, axes):
    def sharded(values, count):
        mesh = data_mesh(jax.devices()[:count])
        spec = PartitionSpec(*(None if axis is None else mesh.axis_names[0] for axis in axes))
        return fl.Param(jax.device_put(values, NamedSharding(mesh, spec)))

    fl.save(path, {"w": sharded(normal(8, 4), 4)})
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["w"], normal(8, 4))
    target = sharded(normal(8, 4, seed=1), 2)
    sharding = target.sharding
    fl.load(path, {"w": target})
    assert target.sharding == sharding
    np.testing.assert_array_equal(target.value, normal(8, 4))


def test_a_trainers_arrays_and_record_lie_beside_the_model(path):
    model, key = fl.f16(network()), jax.random.key(3)
    arrays = {"moment": jnp.asarray(normal(3, 4)), "key": key, "count": np.int64(2**40)}
    write_checkpoint(path, model, arrays=arrays, record={"losses": [0.1, float("inf")]})
    assert bits(fl.load(path, fl.f16(network()))) == bits(model)
    with open_checkpoint(path) as file:
        assert file.record == {"losses": [0.1, float("inf")]}
        assert {name: entry.shape for name, entry in file.arrays.items()} == {
            "moment": (3, 4),
            "key": (2,),
            "count": (),
        }
        assert file.read("count") == 2**40
        assert file.read("key", like=jax.random.key(0)) == key
        moment = file.read("moment", like=jnp.zeros((3, 4)))
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(moment), -normal(3, 4))


def test_an_open_file_is_not_disturbed_by_a_save(path):
    fl.save(path, first := network())
    with open_checkpoint(path) as file:
        fill = file.prepare(target := network())
        fl.save(path, network())
        fill()
    assert bits(target) == bits(first)


@pytest.mark.parametrize(
    ("tree", "error", "cause"),
    [
        (lambda: {"w": np.ones(3)}, ValueError, "nothing to save"),
        (lambda: {"__metadata__": fl.Param(1.0)}, ValueError, "reserves the path"),
        (lambda: {"z": buffer([1j], np.complex128)}, TypeError, "'z'.*complex128"),
        (lambda: {"a.b": fl.Param(1.0), "a": {"b": fl.Param(2.0)}}, ValueError, "'a.b'"),
    ],
)
def test_a_tree_that_cannot_be_saved_whole_is_refused(path, tree, error, cause):
    with pytest.raises(error, match=cause):
        fl.save(path, tree())
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("function", ["save", "load"])
def test_arguments_in_pytorchs_order_are_refused(path, function):
    with pytest.raises(TypeError, match=rf"fl\.{function}\(path, model\)"):
        getattr(fl, function)(network(), path)


def test_what_looks_like_state_but_is_not_saved_is_pointed_out(path):
    model = nn.Dense(2, 2)
    model.constant = np.ones(2)
    tree = {"model": model, "epoch": np.array(3), "hidden": {nn.Dense(2, 2)}}
    tree["optimizer"] = optim.setup(optim.Adam(), model.weight)
    with pytest.warns(UserWarning, match="Not saved") as caught:
        fl.save(path, tree)
    named = {line.split()[0] for line in str(caught[0].message).splitlines()[1:]}
    assert named == {"epoch", "hidden", "optimizer"}
    assert "its .state" in str(caught[0].message)


def test_a_buffer_may_hold_a_jax_key(path):
    fl.save(path, {"key": fl.Buffer(jax.random.key(1))})
    assert fl.load(path, {"key": fl.Buffer(jax.random.key(2))})["key"].value == jax.random.key(1)

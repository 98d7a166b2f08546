import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import fluxlet as fl
from fluxlet import nn
from tests.gpu.cases import LABELS, NETWORKS, convolutional, trainer_for
from tests.nn.cases import CASES, each, output
from tests.oracle import assert_close, normal

WITHOUT_FLUXLET = """
import sys
from pathlib import Path
sys.modules["fluxlet"] = None  # Importing it is now an error.
import jax
import numpy as np

for file in Path().glob("*.bin"):
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    x = np.load(file.with_suffix(".npy"))
    np.savez(file.stem, one=exported.call(x[:1]), all=exported.call(x))
"""


def test_a_process_without_fluxlet_gives_the_same_results_for_any_batch(tmp_path):
    expected = {}
    for network in NETWORKS:
        (model, x), name = network(), network.__name__
        if network is convolutional:
            trainer_for(model).step(x, LABELS)  # So that the running statistics matter.
        (tmp_path / f"{name}.bin").write_bytes(fl.export(model, x[:3]).serialize())
        np.save(tmp_path / name, x)
        expected[name] = fl.jit(model)(x)
    subprocess.run([sys.executable, "-c", WITHOUT_FLUXLET], cwd=tmp_path, check=True)
    for name, y in expected.items():
        with np.load(tmp_path / f"{name}.npz") as results:
            assert_close(results["all"], y)
            assert_close(results["one"], y[:1])


@each(CASES)
def test_every_layer_exports_with_a_symbolic_batch(case):
    layer = case.build()
    exported = fl.export(lambda x: output(layer, x), case.x)
    assert str(exported.out_avals[0].shape[0]) == "batch"
    assert "custom_call @fluxlet" not in exported.mlir_module()


def test_the_weights_are_those_at_the_time_of_each_export():
    model, x = nn.Dense(2, 1, init=nn.init.ones), np.ones((3, 2), np.float32)
    before = fl.export(model, x)
    model.bias.set_value([5.0])
    assert (before.call(x)[0, 0], fl.export(model, x).call(x)[0, 0]) == (2, 7)


def test_only_first_axes_as_long_as_the_batch_are_free():
    def f(inputs, table, scale):
        return {"y": (inputs["x"] @ table + inputs["z"][:, None]) * scale}

    expected = ["float32[batch,3]", "int32[batch]", "float32[3,2]", "float32[]"]
    exported = fl.export(f, {"x": np.ones((2, 3)), "z": np.arange(2)}, np.ones((3, 2)), 1.0)
    assert [a.str_short() for a in exported.in_avals] == expected
    y = exported.call({"x": jnp.ones((1, 3)), "z": jnp.array([4])}, jnp.ones((3, 2)), 2.0)["y"]
    assert y.tolist() == [[14, 14]]


def test_other_axes_can_be_symbolic_too():
    model, x, scale = nn.TransformerBlock(4, 2, causal=True), normal(3, 7, 4), normal(3, 1, 1)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, T, 4"), np.float32)
    exported = fl.export(lambda x, scale: scale * model(x), any_length, scale[:2])
    assert_close(exported.call(x, scale), scale * fl.jit(model)(x))


@pytest.mark.parametrize("convert", [fl.bf16, fl.f64])
def test_the_precision_is_kept(convert):
    model, x = convert(nn.Dense(4, 3)), convert(jnp.asarray(normal(5, 4)))
    y = fl.export(model, x).call(x)
    assert y.dtype == x.dtype
    assert_close(y, model(x), 2 * float(jnp.finfo(x.dtype).eps))


def test_weights_split_over_devices_give_a_program_for_one():
    model, x = nn.Dense(4, 3), normal(5, 4)
    expected = model(x)
    mesh = jax.sharding.Mesh(jax.devices()[1:3], ("data",))
    model.weight.to_device(NamedSharding(mesh, PartitionSpec("data")))
    exported = fl.export(model, x, platforms=["cpu"])
    assert (exported.nr_devices, exported.platforms) == (1, ("cpu",))
    assert_close(exported.call(x), expected)


@pytest.mark.parametrize(
    "build",
    [
        lambda: fl.trainmode(nn.Dropout(0.5)),
        lambda: fl.trainmode(nn.BatchNorm(4)),
        lambda: nn.Chain(lambda x: x + jax.random.normal(fl.next_key())),
    ],
)
def test_a_model_that_would_repeat_its_noise_or_lose_its_state_is_refused(build):
    model = build()
    before = fl.state(model)
    with pytest.raises(ValueError, match=r"random numbers or change its state.*fl\.testmode"):
        fl.export(model, normal(5, 4))
    np.testing.assert_equal(jax.device_get(fl.state(model)), jax.device_get(before))


def test_mistaken_arguments_are_named():
    model, x = nn.Dense(4, 3), normal(5, 4)
    with pytest.raises(TypeError, match="model first"):
        fl.export(x, model)
    with pytest.raises(TypeError, match="needs an example"):
        fl.export(model)
    with pytest.raises(TypeError, match=r"array of numbers; got 'model\.bin'"):
        fl.export(model, "model.bin", x)
    with pytest.raises(ValueError, match=r"platforms must.*'gpu'"):
        fl.export(model, x, platforms=["gpu"])
    with pytest.raises(ValueError, match=r"Dense\(4, 3\).*batch, 3"):
        fl.export(model, x[:, :3])

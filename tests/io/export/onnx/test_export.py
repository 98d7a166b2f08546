import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from fluxlet.io.export.onnx import file
from tests.io.export.onnx.runtime import assert_agrees, exported, operators_in, run, session_of
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")


def described(arrays):
    return [(each.name, each.type, each.shape) for each in arrays]


def test_inputs_and_outputs_are_named_and_typed_as_the_example(tmp_path):
    def f(ids, extra, scale):
        return {
            "ids": ids + 1,
            "sum": (ids * extra["mask"]).sum(1) * scale,
            "pair": (ids, extra["x"]),
        }

    ids, extra = np.ones((2, 3), int), {"mask": np.ones((2, 3), bool), "x": np.ones((2, 4))}
    session = exported(tmp_path, f, ids, extra, 1.0)
    assert described(session.get_inputs()) == [
        ("ids", "tensor(int64)", ["batch", "length"]),
        ("mask", "tensor(bool)", ["batch", "length"]),
        ("x", "tensor(float)", ["batch", 4]),
        ("scale", "tensor(float)", []),
    ]
    assert [y.name for y in session.get_outputs()] == ["output_ids", "pair_0", "pair_1", "sum"]


def test_integers_that_are_not_text_keep_their_width(tmp_path):
    model, codes = nn.Chain(nn.Embedding(5, 2), nn.flatten, nn.Dense(6, 1)), np.ones((4, 3), int)
    session = exported(tmp_path, model, codes[:1])
    assert session.get_inputs()[0].shape == ["batch", 3]
    assert_agrees(session, model, codes)


def test_an_id_out_of_range_gives_nan_and_is_never_wrapped(tmp_path):
    session = exported(tmp_path, nn.Embedding(5, 2), np.ones((1, 1), int))
    (rows,) = run(session, np.array([[-1, 5, 2**32 + 1, 4]]))
    assert np.isnan(rows[0, :, 0]).tolist() == [True, True, True, False]


def test_sizes_that_should_agree_are_checked_not_broadcast(tmp_path):
    session = exported(tmp_path, lambda a, b: a + b, normal(2, 3), normal(2, 3))
    with pytest.raises(Exception, match="cannot be reshaped"):
        run(session, normal(4, 3), normal(1, 3))


def test_a_length_of_one_may_leave_arrays_empty(tmp_path):
    def model(ids):
        rest = ids[:, 1:]
        sums = jax.lax.scan(lambda total, row: (total + row, total), ids[:, 0], rest.T)
        return sums, (rest > 0).any(1), (rest > 0).all(1), rest.T[None]

    session = exported(tmp_path, model, np.ones((2, 3), int))
    assert_agrees(session, model, np.ones((3, 1), int))


def test_a_branch_on_a_free_size_is_warned_of(tmp_path):
    def model(ids):
        return -ids if ids.shape[0] != 0 and ids.shape[1:] == (3,) else ids

    with pytest.warns(UserWarning, match=r"length with 3 at .*test_export\.py:\d+") as caught:
        fl.export_onnx(tmp_path / "model.onnx", model, np.ones((2, 3), int))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="batch with 1 .*ShapeDtypeStruct"):
        fl.export(lambda x: x if x.shape[0] != 1 else -x, normal(1, 3))


def test_two_lengths_stay_one_if_the_model_asks_whether_they_are_equal(tmp_path):
    def model(ids, mask):
        return ids * mask if mask.shape == ids.shape else ids

    session = exported(tmp_path, model, *np.ones((2, 1, 3), int))
    assert_agrees(session, model, np.ones((2, 4), int), np.zeros((2, 4), int))


def test_bags_of_any_number_and_size(tmp_path):
    bag, sizes = nn.EmbeddingBag(5, 2), jax.export.symbolic_shape("ids, bags")
    session = exported(tmp_path, bag, *(jax.ShapeDtypeStruct((n,), np.int32) for n in sizes))
    assert_agrees(session, bag, np.int32([4, 0, 1, 1]), np.int32([0, 1, 1]))


def test_images_of_any_size(tmp_path):
    model = nn.Chain(
        nn.Conv((3, 3), 2, 4, ops.relu, stride=2, padding=1),
        nn.ConvTranspose((4, 4), 4, 2, stride=2, padding=1),
        nn.GroupNorm(2, 2),
    )
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2*h, 2*w, 2"), np.float32)
    assert_agrees(exported(tmp_path, model, images), model, normal(3, 4, 10, 2))


def test_recurrent_layers_of_any_length_hold_their_state_past_each_length(tmp_path):
    layer = nn.Bidirectional(nn.LSTM(3, 2))
    sizes = jax.export.symbolic_shape("batch, steps, 3")

    def model(x, lengths):
        return layer(x, lengths=lengths, return_state=True)

    session = exported(tmp_path, model, jax.ShapeDtypeStruct(sizes, np.float32), np.array([1]))
    assert_agrees(session, model, normal(3, 5, 3), np.array([5, 0, 2]))


@pytest.mark.parametrize(
    ("convert", "dtype", "tolerance"),
    [(fl.bf16, np.float32, 2e-2), (fl.f16, np.float16, 3e-3), (fl.f64, np.float64, 1e-12)],
)
def test_weights_are_stored_in_their_own_precision(convert, dtype, tolerance, tmp_path):
    model = convert(nn.Chain(nn.Dense(64, 64, ops.tanh), nn.LayerNorm(64)))
    x = convert(jnp.asarray(normal(3, 64)))
    (y,) = run(exported(tmp_path, model, x), np.asarray(x, dtype))
    assert y.dtype == dtype
    assert_close(y, np.asarray(model(x), dtype), tolerance)
    assert (tmp_path / "model.onnx").stat().st_size // 64**2 == x.dtype.itemsize


@pytest.mark.parametrize(("convert", "bytes_each"), [(lambda model: model, 4), (nn.quantize, 1)])
def test_a_tied_weight_is_stored_once(convert, bytes_each, tmp_path):
    embed = nn.Embedding(200, 100)
    model = convert(nn.Chain(embed, nn.Dense(100, 200, init=embed.weight.T, bias=False)))
    assert_agrees(exported(tmp_path, model, np.array([[1]])), model, np.array([[5, 199], [0, 1]]))
    assert (tmp_path / "model.onnx").stat().st_size // 20_000 == bytes_each


def test_layers_become_the_operators_that_runtimes_optimise(tmp_path):
    fl.export_onnx(tmp_path / "model.onnx", nn.TransformerBlock(8, 2), normal(1, 3, 8))
    assert {"Softmax", "Gelu", "LayerNormalization"} <= set(operators_in(tmp_path))
    assert not {"Expand", "Where", "Exp"} & set(operators_in(tmp_path))


def test_large_weights_go_in_a_second_file_and_the_two_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "LARGEST_FILE", 20_000)
    model = nn.Chain(nn.Dense(64, 65), nn.Dense(65, 64))
    fl.export_onnx(tmp_path / "a" / "net.onnx", model, normal(1, 64))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert sorted(path.name for path in moved.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert (moved / "net.onnx").stat().st_size < 3000
    assert_agrees(session_of(moved / "net.onnx"), model, normal(3, 64))


@pytest.mark.parametrize("limit", [0, 10**9])
def test_a_failed_write_keeps_the_earlier_files(limit, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(file, "LARGEST_FILE", limit)
    fl.export_onnx(tmp_path / "model.onnx", nn.Dense(32, 32), normal(1, 32))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(file.os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        fl.export_onnx(tmp_path / "model.onnx", nn.Dense(32, 32), normal(1, 32))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


class Solver(fl.Module):
    def __call__(self, x):
        return fl.scan(lambda x, _: (jnp.linalg.cholesky(x), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            Solver(),
            r"`cholesky` in layers\.1 \(Solver\), called at .*test_export\.py:\d+: ONNX has",
        ),
        (lambda x: jnp.fft.rfft(x).real, r"`fft` in layers\.1 .*no counterpart"),
        (lambda x: jnp.abs(x.astype(np.complex64)), "no arithmetic in complex64"),
        (fl.trainmode(nn.Dropout(0.5)), "random numbers"),
        (lambda x: None, "returns none"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(layer, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(ValueError, match=message):
        fl.export_onnx(path, nn.Chain(nn.Dense(2, 2), layer), normal(1, 2, 2))
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_mistaken_arguments_are_named(tmp_path):
    path, model = tmp_path / "model.onnx", nn.Dense(4, 3)
    with pytest.raises(TypeError, match="a path, the model, and then inputs"):
        fl.export_onnx(model, path, normal(1, 4))
    with pytest.raises(TypeError, match=r"needs an example.*export_onnx\(path"):
        fl.export_onnx(path, model)
    with pytest.raises(ValueError, match=r"Dense\(4, 3\).*batch, 3"):
        fl.export_onnx(path, model, np.ones((2, 3), int))
    with pytest.raises(ValueError, match="size n cannot be read"):
        fl.export_onnx(
            path, jnp.ones_like, jax.ShapeDtypeStruct(jax.export.symbolic_shape("n + 1"), "f")
        )
    with pytest.raises(TypeError, match=r"Write x\.shape\[0\] for len\(x\)"):
        fl.export_onnx(path, lambda x: x.reshape(len(x), -1), normal(1, 4))
    assert not list(tmp_path.iterdir())


def test_without_the_extra_only_exporting_fails(tmp_path):
    code = (
        "import sys; sys.modules['onnx_ir'] = None; import fluxlet as fl; fl.export_onnx('a', abs)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert b'needs: pip install "fluxlet[onnx]"' in result.stderr

"""Files that leave out frozen Params."""

import json
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import fluxlet as fl
from fluxlet import data, losses, nn, optim
from fluxlet.io import fingerprints
from tests.io.trees import bits

pytestmark = pytest.mark.usefixtures("quick_compilation")
X = np.random.default_rng(0).standard_normal((8, 256), np.float32)


def tied(shift=0, alpha=None, size=2):
    """The same frozen weights every time, and a new adapter."""
    weight = fl.Param((np.arange(size * size).reshape(size, size) % 7 + shift) / 64)
    layers = [nn.Dense(size, size, bias=False, init=w) for w in (weight, weight.T)]
    return nn.lora(nn.Chain(*layers), 1, alpha=alpha, where="layers.0")


def assert_same_state(first, second):
    assert bits(first) == bits(second)


def loss(model, x):
    return losses.mse(model(x), x)


def test_the_file_holds_the_adapter_its_scale_and_checksums_of_the_rest(path):
    model = tied(alpha=3)
    fl.save(path, model, only="trainable")
    with safe_open(path, "numpy") as file:
        assert set(file.keys()) == {f"layers.0.lora.{name}" for name in ("a", "b", "scale")}
        metadata = file.metadata()
    checksum = f"{zlib.crc32(np.asarray(model[0].weight.value).tobytes()):08x}"
    assert json.loads(metadata["fluxlet.left_out"]) == {"layers.0.weight": [[2, 2], checksum]}
    assert metadata["fluxlet.version"] == "2"
    assert_same_state(fl.load(path, tied()), model)


def test_a_version_2_file_loads():
    model = fl.load(Path(__file__).with_name("adapter_v2.safetensors"), tied())
    assert model[0].lora.b.value.tolist() == [[1, 2]]
    assert float(model[0].lora.scale) == 3


def test_other_frozen_weights_are_refused_and_nothing_changes(path):
    fl.save(path, tied(), only="trainable")
    other = tied(shift=1)
    before = fl.fmap(lambda a: a, other)
    with pytest.raises(
        ValueError, match=r"differs in 1 of them:\n  layers.0.weight \(other values"
    ):
        fl.load(path, other)
    assert_same_state(other, before)
    with pytest.warns(UserWarning, match="other values") as caught:
        fl.load(path, other, strict=False)
    assert caught[0].filename == __file__
    assert not np.array_equal(other[0].lora.a.value, before[0].lora.a.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tree: tree.pop("base"), "the model has none"),
        (lambda tree: tree.update(base=fl.Param(np.arange(4.0))), r"of shape \(4,\), not \(2, 2\)"),
        (lambda tree: tree.update(base=tree["base"].T), "other values"),
        (lambda tree: tree["base"].set_value(np.ones((2, 2))), "other values"),
        (lambda tree: tree.update(new=fl.Param(1.0).freeze()), "missing: new"),
        (lambda tree: tree.update(head=tree["base"]), "tied to a Param that the file leaves out"),
    ],
)
def test_an_edited_base_is_refused(path, edit, message):
    tree = {"base": fl.Param(np.arange(4.0).reshape(2, 2)).freeze(), "head": fl.Param(np.eye(2))}
    fl.save(path, tree, only="trainable")
    edit(tree)
    with pytest.raises(ValueError, match=message):
        fl.load(path, tree)


def test_a_half_precision_base_is_its_float32_copy(path):
    fl.save(path, fl.bf16(tied(alpha=3)), only="trainable")
    assert float(fl.load(path, tied())[0].lora.scale) == 3
    with pytest.raises(ValueError, match="other values"):
        fl.load(path, tied(shift=1e-3))


def test_mistaken_options_are_refused(path):
    with pytest.raises(ValueError, match='"trainable" or None'):
        fl.save(path, tied(), only="lora")
    with pytest.raises(ValueError, match="Every Param is frozen"):
        fl.save(path, nn.merge_lora(tied()), only="trainable")
    with pytest.raises(ValueError, match="'all' or 'trainable'"):
        fl.Trainer(tied(), loss, optim.Adam(), save=path)
    assert not path.exists()


def test_a_run_resumes_exactly_from_a_small_file_and_reads_its_base_once(path, monkeypatch):
    def run(epochs, checkpoint, shift=0):
        fl.seed(0)
        trainer = fl.Trainer(tied(shift, size=256), loss, optim.Adam(), save="trainable")
        best = fl.callbacks.EarlyStopping("loss", restore_best=True)
        options = {"checkpoint": checkpoint, "checkpoint_every": checkpoint and 1}
        trainer.fit(data.DataLoader(X, 4), epochs, callbacks=[best], progress=False, **options)
        assert best.best_state.keys() == fl.state(trainer.model).keys()
        return trainer.model

    shapes, checksum = [], fingerprints._checksum
    monkeypatch.setattr(fingerprints, "_checksum", lambda a: shapes.append(a.shape) or checksum(a))
    model = run(2, path)
    assert shapes.count((256, 256)) == 1
    assert path.stat().st_size < model[0].weight.nbytes / 10
    assert_same_state(fl.load(path, tied(size=256)), model)
    assert_same_state(run(3, path), run(3, None))
    with pytest.raises(ValueError, match="other values"):
        run(4, path, shift=1)


def test_a_trainer_keeps_what_trained_before_it_was_frozen(path):
    trainer = fl.Trainer(fl.unfreeze(tied()), loss, optim.Descent(), save="trainable")
    trainer.step(X[:, :2])
    fl.freeze(trainer.model[1])
    trainer.save(path)
    assert_same_state(fl.load(path, tied()), trainer.model)


@pytest.mark.parametrize("options", [{}, {"devices": "all", "shard": "params"}])
def test_a_sharded_or_pickled_trainer_leaves_out_its_base(path, options):
    trainer = fl.Trainer(tied(size=256), loss, optim.Adam(), save="trainable", **options)
    (trainer if options else pickle.loads(pickle.dumps(trainer))).save(path)
    assert path.stat().st_size < trainer.model[0].weight.nbytes / 10
    assert_same_state(fl.load(path, tied(size=256)), trainer.model)

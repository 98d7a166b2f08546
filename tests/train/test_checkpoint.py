from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fluxlet as fl
from fluxlet import nn, optim
from tests.oracle import assert_close
from tests.train.toys import NUMBERS, classifier, examples, loss, mean_trainer, shuffled, snapshot

pytestmark = pytest.mark.usefixtures("quick_compilation")

VERSION_1 = Path(__file__).with_name("trainer_v1.safetensors")


def test_flags_dtypes_bits_and_the_random_stream_are_kept(tmp_path):
    def half_trainer(seed):
        return fl.Trainer(fl.f16(classifier(0.5, seed)), loss, optim.Adam(0.01))

    trainer, other = half_trainer(0), half_trainer(1)
    trainer.step(*examples(8))
    fl.freeze(trainer.model[0])
    fl.testmode(trainer.model[3])
    trainer.save(tmp_path / "run")
    key = jax.random.key_data(fl.next_key())
    other.load(tmp_path / "run")
    np.testing.assert_array_equal(jax.random.key_data(fl.next_key()), key)
    assert (snapshot(other), str(other.model)) == (snapshot(trainer), str(trainer.model))
    assert not other.model[0].weight.trainable
    stored = load_file(tmp_path / "run")
    assert stored["layers.0.weight"].dtype == np.float16
    assert stored["trainer/optimizer/0/state/layers.0.weight/1"].dtype == np.float32
    alone = fl.load(tmp_path / "run", fl.f16(classifier(0.5, 2)))
    np.testing.assert_array_equal(alone[0].weight.value, trainer.model[0].weight.value)


def test_freezing_keeps_the_keys_and_unused_moments_load_as_fresh_ones(tmp_path):
    def pair(frozen):
        model = [fl.Param(np.zeros(4, np.float16)), fl.Param(np.zeros(4, np.float32))]
        if frozen:
            fl.freeze(model)
        return fl.Trainer(model, lambda m, g: ((m[0] + m[1]) * g).sum(), optim.Momentum(1, rho=0.5))

    frozen, thawed = pair(True), pair(False)
    thawed.step(1.0)
    frozen.save(tmp_path / "frozen")
    thawed.save(tmp_path / "thawed")
    assert load_file(tmp_path / "frozen").keys() == load_file(tmp_path / "thawed").keys()
    frozen.load(tmp_path / "thawed")
    thawed.load(tmp_path / "frozen")
    fl.unfreeze(thawed.model)
    for trainer, expected in ((frozen, -2.5), (thawed, -1)):
        trainer.step(1.0)
        assert [p.value.tolist() for p in trainer.model] == [[expected] * 4] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rule": optim.AdamW()}, "its rules are RMSProp, but this optimiser's are AdamW"),
        ({"rule": optim.RMSProp(centered=True)}, "has {'centered': False}, but ours has"),
        ({"precision": "f16"}, "precision='f16'"),
        ({"shape": (4, 2)}, "(?s)weight.*shape"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(change, message, tmp_path):
    def trainer(shape=(4, 3), rule=optim.RMSProp(), precision=None):  # noqa: B008
        return fl.Trainer(nn.Dense(*shape), loss, rule, precision=precision)

    trainer().save(tmp_path / "run")
    other = trainer(**change)
    before = snapshot(other)
    with pytest.raises(ValueError, match=message):
        other.load(tmp_path / "run")
    assert snapshot(other) == before


@pytest.mark.parametrize("fault", ["a model", "truncated", "flipped"])
def test_fit_neither_uses_nor_overwrites_a_bad_checkpoint(fault, tmp_path):
    path, trainer = tmp_path / "run", mean_trainer(optim.Adam())
    if fault == "a model":
        fl.save(path, trainer.model)
    else:
        mean_trainer(optim.Adam(), start=1).save(path)
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + (b"" if fault == "truncated" else bytes([whole[-1] ^ 1])))
    content = path.read_bytes()
    with pytest.raises(ValueError, match=r"not a Trainer|truncated|checksum"):
        trainer.fit(shuffled(), checkpoint=path)
    assert (path.read_bytes(), trainer.steps, trainer.model["w"].value) == (content, 0, 0)


class Keeper(fl.callbacks.Callback):
    def __init__(self, kept=None):
        self.kept = kept

    def state_dict(self):
        return {"kept": self.kept}


def test_a_callbacks_state_comes_back_as_it_was_or_is_refused(tmp_path):
    kept = {1: (np.inf, "text"), "array": [np.arange(3.0), None, True, np.float32(2)]}
    path, keepers = tmp_path / "run", [Keeper(), Keeper()]
    mean_trainer(optim.Descent()).fit(
        [NUMBERS], callbacks=[Keeper(kept), Keeper(7)], checkpoint=path
    )
    mean_trainer(optim.Descent()).fit([NUMBERS], callbacks=keepers, checkpoint=path)
    np.testing.assert_equal([keeper.kept for keeper in keepers], [kept, 7])
    with pytest.raises(TypeError, match=r"Keeper.state_dict\(\) holds a set"):
        mean_trainer(optim.Descent()).fit(
            [NUMBERS], callbacks=[Keeper({1})], checkpoint=tmp_path / "2"
        )


def version_1_run(checkpoint, *callbacks):
    rule = optim.Chain(optim.AccumGrad(2), optim.AdamW(optim.schedules.cosine(0.1, 9)))
    model = {"w": fl.Param(np.float32([1, 2])), "frozen": fl.Param(np.float32([3])).freeze()}
    trainer = fl.Trainer(model, lambda m, x: ((m["w"] * m["frozen"] - x) ** 2).mean(), rule)
    plateau = fl.callbacks.ReduceOnPlateau(patience=1, min_delta=99)
    trainer.fit(shuffled(), 3, callbacks=[plateau, *callbacks], checkpoint=checkpoint)
    return trainer


def test_a_version_1_file_still_resumes(tmp_path, capsys):
    """The file is `version_1_run(path, StopAt(7))`. Never write it again."""
    (tmp_path / "run").write_bytes(VERSION_1.read_bytes())
    resumed, unbroken = version_1_run(tmp_path / "run"), version_1_run(None)
    assert "step 7" in capsys.readouterr().err
    assert_close(resumed.model["w"].value, unbroken.model["w"].value, 1e-6)
    assert_close(resumed.history["loss"], unbroken.history["loss"], 1e-6)
    assert_close(resumed.optimizer.lr, unbroken.optimizer.lr, 1e-6)

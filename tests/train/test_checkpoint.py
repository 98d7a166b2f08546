import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import fluxlet as fl
from fluxlet import data, nn, optim
from tests.oracle import assert_close
from tests.train import killed_run
from tests.train.toys import StopAt, classifier, examples, loss, mean_trainer, snapshot

NUMBERS = np.arange(10, dtype=np.float32)
VERSION_1 = Path(__file__).with_name("trainer_v1.safetensors")


def shuffled(seed=0, batch_size=2):
    return data.DataLoader(NUMBERS, batch_size, shuffle=True, seed=seed)


def order_sensitive():
    return mean_trainer(optim.Chain(optim.AccumGrad(3), optim.Adam(0.5, betas=(0.5, 0.5))))


def test_a_run_that_is_killed_and_restarted_ends_bit_identical(tmp_path, capsys):
    unbroken = killed_run.run(tmp_path / "unbroken")
    command = [sys.executable, "-m", "tests.train.killed_run", tmp_path / "run", "27"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        # It saves next: in its second phase, mid-epoch and mid-accumulation.
        reached = any(line == "26\n" for line in process.stdout)
        process.kill()
    assert (reached, process.returncode) == (True, -signal.SIGKILL)
    resumed = killed_run.run(tmp_path / "run", seed=1)
    assert capsys.readouterr().err.count("Resuming from") == 1
    assert snapshot(resumed) == snapshot(unbroken)
    assert (resumed.history, resumed.steps) == (unbroken.history, 34)
    ours, theirs = load_file(tmp_path / "run"), load_file(tmp_path / "unbroken")
    np.testing.assert_equal(ours, theirs)


class Crash(StopAt):
    def on_step(self, trainer, metrics):
        if trainer.steps == self.step:
            raise KeyboardInterrupt


def three_phases(trainer, checkpoint, *callbacks):
    first, second = shuffled(), shuffled(1, 5)
    options = {"checkpoint": checkpoint, "checkpoint_every": 1, "progress": False}
    trainer.fit(first, 2, callbacks=[StopAt(7), *callbacks], **options)
    trainer.optimizer.scale_lr(0.5)
    trainer.fit(second, 2, callbacks=callbacks, **options)
    trainer.step(NUMBERS[:2])
    trainer.fit(first, 1, callbacks=callbacks, **options)
    return snapshot(trainer), trainer.history, trainer.steps


@pytest.mark.parametrize("step", [2, 10, 13, None])
def test_a_script_of_several_fits_resumes_from_any_step(step, tmp_path):
    expected = three_phases(order_sensitive(), tmp_path / "unbroken")
    if step is None:
        three_phases(order_sensitive(), tmp_path / "run")
    else:
        with pytest.raises(KeyboardInterrupt):
            three_phases(order_sensitive(), tmp_path / "run", Crash(step))
    assert three_phases(order_sensitive(), tmp_path / "run") == expected


@pytest.mark.parametrize(("way", "step"), [("checkpoint", 5), ("checkpoint", 7), ("load", 7)])
def test_a_stopped_run_is_finished_by_a_new_trainer(way, step, tmp_path):
    unbroken, stopped, resumed = order_sensitive(), order_sensitive(), order_sensitive()
    unbroken.fit(shuffled(), 3)
    if way == "checkpoint":
        stopped.fit(shuffled(), 3, callbacks=[StopAt(step)], checkpoint=tmp_path / "run")
        resumed.fit(shuffled(seed=9), 3, checkpoint=tmp_path / "run")
    else:
        stopped.fit(shuffled(), 3, callbacks=[StopAt(step)])
        stopped.save(tmp_path / "run")
        resumed.load(tmp_path / "run")
        resumed.fit(shuffled(seed=9), 3 - step // 5)
    assert (snapshot(resumed), resumed.history) == (snapshot(unbroken), unbroken.history)


def test_a_callback_may_read_the_training_loader_mid_epoch(tmp_path):
    def run(checkpoint, *callbacks):
        class Peek(fl.callbacks.Callback):
            def on_step(self, trainer, metrics):
                list(loader)

        trainer, loader = order_sensitive(), shuffled()
        trainer.fit(loader, 2, callbacks=[Peek(), *callbacks], checkpoint=checkpoint)
        return snapshot(trainer)

    run(tmp_path / "run", StopAt(3))
    assert run(tmp_path / "run") == run(None)


def test_a_rerun_does_only_the_epochs_that_are_left_and_the_same_trainer_does_more(tmp_path):
    path = tmp_path / "run"
    mean_trainer(optim.Descent()).fit(shuffled(), 2, checkpoint=path)
    trainer = mean_trainer(optim.Descent())
    assert len(trainer.fit(shuffled(), 2, checkpoint=path)) == 2
    assert (trainer.steps, trainer.compilations) == (10, 0)
    trainer.optimizer.adjust(lr=0)
    assert len(trainer.fit(shuffled(), 1, checkpoint=path)) == 3
    assert_close(trainer.model["w"].value, -4.5)
    assert len(mean_trainer(optim.Descent()).fit(shuffled(), 4, checkpoint=path)) == 4


def test_rolling_back_is_not_undone_by_the_trainers_own_checkpoint(tmp_path):
    trainer = mean_trainer(optim.Descent())
    trainer.save(tmp_path / "start")
    trainer.fit(shuffled(), 2, checkpoint=tmp_path / "run")
    trainer.load(tmp_path / "start")
    trainer.fit(shuffled(), 1, checkpoint=tmp_path / "run")
    assert trainer.steps == 5


def test_another_iterable_is_fast_forwarded_with_a_warning(tmp_path):
    batches, unbroken, resumed = list(shuffled()), order_sensitive(), order_sensitive()
    unbroken.fit(batches, 2)
    order_sensitive().fit(batches, 2, callbacks=[StopAt(7)], checkpoint=tmp_path / "run")
    with pytest.warns(UserWarning, match="dropping 2 batches"):
        resumed.fit(batches, 2, checkpoint=tmp_path / "run")
    assert snapshot(resumed) == snapshot(unbroken)


def test_another_batch_size_is_refused_mid_epoch_but_not_between_epochs(tmp_path):
    for step in (3, 5):
        trainer = mean_trainer(optim.Descent())
        trainer.fit(shuffled(), callbacks=[StopAt(step)], checkpoint=tmp_path / str(step))
    trainer = mean_trainer(optim.Descent())
    with pytest.raises(ValueError, match="batch_size was 2 and is now 5"):
        trainer.fit(shuffled(0, 5), 2, checkpoint=tmp_path / "3")
    trainer.load(tmp_path / "3")
    with pytest.warns(UserWarning, match="Starting a new epoch"):
        trainer.fit(shuffled(0, 5))
    assert trainer.steps == 3 + 2
    trainer = mean_trainer(optim.Descent())
    trainer.fit(shuffled(0, 5), 2, checkpoint=tmp_path / "5")
    assert trainer.steps == 5 + 2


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

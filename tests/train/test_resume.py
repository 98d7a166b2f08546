import copy
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

import fluxlet as fl
from fluxlet import optim
from tests.oracle import assert_close
from tests.processes import started
from tests.train import killed_run
from tests.train.toys import NUMBERS, StopAt, mean_trainer, shuffled, snapshot


def order_sensitive():
    return mean_trainer(optim.Chain(optim.AccumGrad(3), optim.Adam(0.5, betas=(0.5, 0.5))))


def test_a_run_that_is_killed_and_restarted_ends_bit_identical(tmp_path, capsys):
    unbroken = killed_run.run(tmp_path / "unbroken")
    with started("train.killed_run", tmp_path / "run", 27, stdin=subprocess.PIPE) as process:
        # It saves next: in its second phase, mid-epoch and mid-accumulation.
        reached = any(line == "26\n" for line in process.stdout)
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
    with pytest.warns(UserWarning, match="Starting a new epoch") as caught:
        trainer.fit(shuffled(0, 5))
    assert (trainer.steps, caught[0].filename) == (3 + 2, __file__)
    trainer = mean_trainer(optim.Descent())
    trainer.fit(shuffled(0, 5), 2, checkpoint=tmp_path / "5")
    assert trainer.steps == 5 + 2


def test_a_copy_taken_in_any_state_goes_on_as_the_original(tmp_path):
    options = {"checkpoint": tmp_path / "run", "progress": False}
    stopped, loaded, replaying = order_sensitive(), order_sensitive(), order_sensitive()
    stopped.fit(shuffled(), 3, callbacks=[StopAt(7)], **options)
    loaded.load(tmp_path / "run")
    replaying.fit(shuffled(), 1, **options)
    for trainer, steps in ((stopped, 17), (loaded, 15), (replaying, 15)):
        twin = copy.deepcopy(trainer)
        assert twin.fit(shuffled(9), 2) == trainer.fit(shuffled(9), 2)
        assert (snapshot(twin), twin.steps) == (snapshot(trainer), steps)


def test_a_callback_may_save_but_not_load(tmp_path):
    class RollBack(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            trainer.save(tmp_path / "run")
            trainer.load(tmp_path / "run")

    trainer = order_sensitive()
    with pytest.raises(RuntimeError, match="a callback cannot load"):
        trainer.fit(shuffled(), callbacks=[RollBack()])
    trainer.load(tmp_path / "run")
    trainer.fit(shuffled(9))
    assert trainer.steps == 5

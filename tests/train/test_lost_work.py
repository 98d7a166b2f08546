import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, optim
from fluxlet.core.tracing.collector import collector_paused
from fluxlet.train.step import Step
from tests.train.toys import NUMBERS, mean_trainer, shuffled, snapshot

pytestmark = pytest.mark.usefixtures("quick_compilation")

ONES = [np.ones((2, 3), np.float32)]


def total(model, x):
    return model(x).sum()


@pytest.mark.parametrize("width", [7, 2])
def test_fit_does_not_replace_the_checkpoint_of_another_run(width, tmp_path):
    first, second = (fl.Trainer(nn.Dense(3, n), total, optim.Descent()) for n in (2, width))
    first.save(path := tmp_path / "run")
    contents = path.read_bytes()
    second.fit(ONES)
    with pytest.raises(ValueError, match="holds another run"):
        second.fit(ONES, checkpoint=path)
    assert (path.read_bytes(), second.steps) == (contents, 1)


def test_a_second_live_run_on_one_checkpoint_is_refused(tmp_path):
    locking = (
        "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    options, locks = {"checkpoint": tmp_path / "run", "progress": False}, []

    class Rival(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            with pytest.raises(RuntimeError, match="still going"):
                mean_trainer(optim.Descent()).fit([NUMBERS], **options)
            locks.extend(tmp_path.iterdir())
            rival = subprocess.run([sys.executable, "-c", locking, *locks], capture_output=True)
            assert b"BlockingIOError" in rival.stderr

    trainer = mean_trainer(optim.Descent())
    trainer.fit([NUMBERS], callbacks=[Rival()], **options)
    holding = [sys.executable, "-c", locking.replace("open(", "f := open(") + "; print(); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", *holding[1:], *locks], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(RuntimeError, match="still going"):
            trainer.fit([NUMBERS], **options)
        holder.kill()
    assert len(trainer.fit([NUMBERS], **options)) == 2
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_a_step_that_would_spoil_a_running_variance_is_skipped():
    norm = nn.BatchNorm(1)
    model = {"norm": norm, "w": fl.Param(1.0), "least": fl.Buffer(np.float32([np.inf, np.inf]))}

    def loss(model, x):
        model["least"].set_value(model["least"].value.at[0].min(x.min()))
        return model["w"] * model["norm"](x).mean()

    trainer = fl.Trainer(model, loss, optim.Descent())
    trainer.step(np.float32([[1], [2]]))
    before = fl.state(model)
    assert np.isfinite(trainer.step(np.float32([[1e20], [0]])))
    np.testing.assert_equal(
        *({k: np.array(v) for k, v in s.items()} for s in (fl.state(model), before))
    )
    assert (trainer.skipped, model["least"].value.tolist()) == (1, [1, np.inf])
    with pytest.raises(FloatingPointError, match="a Buffer"):  # noqa: PT012
        for _ in range(100):
            trainer.step(np.float32([[1e20], [0]]))


def test_a_dropped_trainer_is_freed_without_the_cycle_collector(tmp_path):
    def handles_of_a_dropped_trainer():
        trainer = fl.Trainer(nn.Dense(3, 2), total, optim.Adam())
        trainer.fit(ONES, validation=ONES, checkpoint=tmp_path / "run")
        return list(map(weakref.ref, [trainer.model.weight, *trainer.optimizer.state.values()]))

    with collector_paused():
        assert {handle() is None for handle in handles_of_a_dropped_trainer()} == {True}


def test_a_rerun_warns_of_each_setting_that_the_file_replaces(tmp_path):
    def script(steps, rho):
        trainer = mean_trainer(optim.Momentum(optim.schedules.cosine(1, steps), rho=rho))
        plateau = fl.callbacks.ReduceOnPlateau(patience=1)
        trainer.fit([NUMBERS], 2, callbacks=[plateau], checkpoint=tmp_path / "run")

    script(2, 0.5)
    script(2, 0.5)  # The run lowered its own rate, which is no difference.
    with pytest.warns(UserWarning, match="adjust") as caught:
        script(4, 0.25)
    assert str(caught[0].message).splitlines()[1:3] == [
        "  Momentum's lr is cosine(lr=1, steps=4, final=0) in the script, "
        "but 0.1 * cosine(lr=1, steps=2, final=0) in the file",
        "  Momentum's rho is 0.25 in the script, but 0.5 in the file",
    ]
    assert caught[0].filename == __file__


def test_a_change_between_two_fits_is_not_repeated_after_a_save_at_the_seconds_start(tmp_path):
    def script(batches):
        trainer.fit([NUMBERS], checkpoint=tmp_path / "run")
        trainer.optimizer.scale_lr(0.5)
        trainer.fit(batches, checkpoint=tmp_path / "run")

    def interrupted():
        trainer.save(tmp_path / "run")
        raise KeyboardInterrupt
        yield

    trainer = mean_trainer(optim.Descent(1))
    with pytest.raises(KeyboardInterrupt):
        script(interrupted())
    trainer = mean_trainer(optim.Descent(1))
    script([NUMBERS])
    assert (trainer.optimizer.lr, trainer.steps) == (0.5, 2)


def test_a_rerun_warns_of_a_changed_adjustment_between_two_fits(tmp_path):
    def script(rate):
        trainer, options = mean_trainer(optim.Descent(1)), {"checkpoint": tmp_path / "run"}
        trainer.fit([NUMBERS], **options)
        trainer.optimizer.adjust(lr=rate)
        trainer.fit([NUMBERS], **options)
        trainer.optimizer.scale_lr(0.5)
        trainer.fit([NUMBERS], **options)

    script(0.5)
    script(0.5)
    with pytest.warns(UserWarning, match="lr is 0.125 in the script, but 0.25 in") as caught:
        script(0.125)
    assert len(caught) == 1


def test_a_save_from_another_thread_waits_until_the_step_is_recorded(tmp_path, monkeypatch):
    unbroken, resumed = (mean_trainer(optim.Momentum(0.5)) for _ in range(2))
    saver, run = threading.Thread(target=unbroken.save, args=[tmp_path / "run"]), Step.run

    def run_beside_a_save(step, batch):
        outcome = run(step, batch)
        if step.count == 2:
            saver.start()
            saver.join(0.3)
        return outcome

    class Join(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            if trainer.steps == 2:
                saver.join()

    with monkeypatch.context() as patch:
        patch.setattr(Step, "run", run_beside_a_save)
        unbroken.fit(shuffled(), callbacks=[Join()])
    resumed.fit(shuffled(), checkpoint=tmp_path / "run")
    assert (snapshot(resumed), resumed.history) == (snapshot(unbroken), unbroken.history)

import os
import signal
from contextlib import ExitStack

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data, optim
from tests.processes import free_address, handling, started
from tests.train import signalled_run
from tests.train.signalled_run import steps_in
from tests.train.toys import NUMBERS, mean_trainer, shuffled, snapshot

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="sends signals"),
    pytest.mark.usefixtures("quick_compilation"),
]


def test_runs_under_random_signals_end_bit_identical():
    with started("train.signal_stress", "--signals", 100, "--fatal", 3, "--seed", 1) as stress:
        assert (stress.communicate()[0].count("bit-identical"), stress.returncode) == (2, 0)


def test_sigterm_saves_after_the_step_and_then_ends_the_process(tmp_path):
    with started("train.terminated_run", tmp_path / "run") as run:
        assert (run.communicate()[0], run.returncode) == ("7\n", -signal.SIGTERM)
    assert (steps_in(tmp_path / "run"), os.listdir(tmp_path)) == (7, ["run"])


def test_sigterm_to_one_process_saves_and_ends_them_all(tmp_path):
    address = free_address()
    with ExitStack() as stack:
        runs = [
            stack.enter_context(started("train.terminated_run", tmp_path / "run", address, rank))
            for rank in range(2)
        ]
        ends = {(int(run.communicate(timeout=600)[0].split()[-1]), run.returncode) for run in runs}
    steps = steps_in(tmp_path / "run")
    assert (ends, 7 <= steps <= 10) == ({(steps, -signal.SIGTERM)}, True)


def test_the_users_own_sigterm_handler_runs_after_the_steps_callbacks(tmp_path):
    events = []

    class Terminate(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            signal.raise_signal(signal.SIGTERM)
            events.append("callback")

    trainer = mean_trainer(optim.Descent())
    with handling(signal.SIGTERM, lambda *_: events.append("handler")):
        trainer.fit([NUMBERS] * 2, callbacks=[Terminate()], checkpoint=tmp_path / "run")
    assert events == ["callback", "handler"] * 2


@pytest.mark.parametrize("presses", [1, 2])
def test_only_a_second_ctrl_c_cuts_a_callback_short(presses):
    finished = []

    class Press(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            finished.append(trainer.steps)

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        mean_trainer(optim.Descent()).fit([NUMBERS] * 2, callbacks=[Press()])
    assert finished == [1] * (presses == 1)


def test_ctrl_c_while_an_epochs_first_batch_loads_resumes_exactly(tmp_path):
    reads = iter(range(1000))

    def read(x):
        if next(reads) == len(NUMBERS):
            raise KeyboardInterrupt
        return x

    unbroken, broken = (mean_trainer(optim.Momentum(0.5)) for _ in range(2))
    unbroken.fit(shuffled(), 2)
    loader = data.DataLoader(data.map_obs(read, NUMBERS), 2, shuffle=True, seed=0, prefetch=0)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(loader, 2)
    broken.save(tmp_path / "run")
    broken.load(tmp_path / "run")
    broken.fit(shuffled(9))
    assert (snapshot(broken), broken.steps) == (snapshot(unbroken), 10)


def test_a_save_in_the_middle_of_a_validation_resumes_exactly(tmp_path):
    def validation():
        yield np.float32([1, 2])
        signal.raise_signal(signal.SIGUSR1)
        yield np.float32([3, 4])

    unbroken, resumed = signalled_run.new_trainer(), signalled_run.new_trainer()
    with handling(signal.SIGUSR1, lambda *_: unbroken.save(tmp_path / "run")):
        unbroken.fit(shuffled(), validation=validation())
    with handling(signal.SIGUSR1, signal.SIG_IGN):
        resumed.fit(shuffled(), validation=validation(), checkpoint=tmp_path / "run")
    assert (snapshot(resumed), resumed.history) == (snapshot(unbroken), unbroken.history)

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fluxlet as fl
from fluxlet.core import atomic
from tests.core.models import Counter
from tests.processes import handling


def test_readers_beside_a_training_loop_see_whole_steps():
    model = [fl.Param(np.zeros(2000)) for _ in range(8)]
    step = fl.jit(lambda: [p.set_value(p + 1) for p in model])
    spread = fl.jit(lambda: sum(abs(p - model[0][0]).sum() for p in model))
    step(), spread()
    finished = threading.Event()

    def keep_checking(check):
        rounds = 0
        while not finished.is_set() or rounds < 20:
            assert check() == 0
            rounds += 1

    checks = [
        spread,
        lambda: np.ptp(np.asarray(model[3])),
        lambda: np.ptp(list(fl.state(model).values())),
        lambda: np.ptp([p.value for p in fl.cpu(model)]),
    ]
    with ThreadPoolExecutor(len(checks) + 2) as pool:
        readers = [pool.submit(keep_checking, check) for check in checks]
        writers = [pool.submit(lambda: [step() for _ in range(200)]) for _ in range(2)]
        try:
            for writer in writers:
                writer.result()
        finally:
            finished.set()
        for reader in readers:
            reader.result()
    assert {float(p[0]) for p in model} == {401}


def test_another_thread_sees_neither_the_mode_nor_the_tracers_of_a_gradient():
    p, layer, seen = fl.Param(3.0), Counter(), []

    def loss(p):
        with ThreadPoolExecutor(1) as pool:
            seen.extend(pool.submit(lambda: (float(p), layer.training)).result())
        return p * p

    assert fl.jit(lambda: fl.gradient(loss, p))()[p] == 6
    assert seen == [3, False]


def test_an_interrupt_waits_for_the_end_of_the_block_and_reaches_the_users_handler():
    events = []

    def handler(*_):
        events.append("interrupt")

    with handling(signal.SIGINT, handler):
        with atomic():
            with atomic():
                signal.raise_signal(signal.SIGINT)
            events.append("end")
        assert signal.getsignal(signal.SIGINT) is handler
    assert events == ["end", "interrupt"]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT to a process")
def test_hundreds_of_interrupts_leave_the_model_and_optimiser_whole():
    rng = np.random.default_rng(0)
    command = [sys.executable, str(Path(__file__).with_name("interrupted_training.py")), "400"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            for line in child.stdout:
                if line == "ready\n":
                    threading.Event().wait(rng.uniform(0, 0.002))
                    child.send_signal(signal.SIGINT)
        except BaseException:
            child.kill()
            raise
    assert (child.returncode, line) == (0, "whole after 400 interrupts\n")

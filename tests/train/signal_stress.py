"""Sends real signals at random moments of `step` and `fit`, to children that it forks.

Each run is resumed from its file after every interruption, and must end with the very bits of an
unbroken one. The children are forked before JAX starts, and share a compilation cache.
"""

import argparse
import collections
import os
import random
import select
import signal
import tempfile
import time
import traceback
from pathlib import Path

import jax

from tests.train.signalled_run import FINISH, Run, steps_in

SURVIVED = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGINT)
STATUSES = {signal.SIGTERM: -signal.SIGTERM, signal.SIGKILL: -signal.SIGKILL, signal.SIGHUP: 3}
PATIENCE_SECONDS, LONGEST_DELAY = 300, 0.02


class Child:
    def __init__(self, mode, path):
        reading, writing = os.pipe()
        self.pid, self.said = os.fork(), {}
        if self.pid == 0:
            os._exit(run_child(mode, path, writing))
        os.close(writing)
        self.pipe = os.fdopen(reading, "rb", buffering=0)

    def wait_for(self, *wanted):
        """The rest of the next line that starts with one of `wanted`; None if the child ends."""
        while True:
            assert select.select([self.pipe], [], [], PATIENCE_SECONDS)[0], "the child hangs"
            if not (words := self.pipe.readline().decode().split()):
                return None
            self.said[words[0]] = words[1:]
            if words[0] in wanted:
                return words[1:]

    def send(self, number):
        self.said.clear()
        os.kill(self.pid, number)

    def status(self):
        if self.wait_for("exited") is not None:  # Its SystemExit was dropped.
            return None
        pid, self.pid = self.pid, 0
        self.pipe.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_child(mode, path, pipe):
    try:
        return 0 if Run(mode, path, pipe).main() else 2
    except SystemExit as exit:
        return exit.code
    except BaseException:
        traceback.print_exc()
        return 1


def stress(mode, path, numbers, rng):
    """Send `numbers` to one run, and return how many steps it made."""
    child = Child(mode, path)
    try:
        for number in numbers:
            place = child.wait_for("ready")
            assert place is not None, f"the child failed before {number.name}"
            time.sleep(rng.uniform(0, LONGEST_DELAY))
            child.send(number)
            if number in STATUSES:
                while (status := child.status()) is None:
                    child.send(number)
                assert status == STATUSES[number], f"{number.name} gave the status {status}"
                if number == signal.SIGTERM and place == ["inside", "fit"]:
                    assert child.said["ended"] == [str(steps_in(path))], "SIGTERM lost steps"
                child = Child(mode, path)
        assert child.wait_for("ready") is not None, "the child failed after the last signal"
        child.send(FINISH)
        assert child.status() == 0, f"the run by {mode} differs from an unbroken one"
        return int(child.said["steps"][0])
    finally:
        if child.pid:
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=1000)
    parser.add_argument("--fatal", type=int, default=18, help="how many of them end a process")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, in_step = random.Random(options.seed), options.fatal // 3
    fatal = (list(STATUSES)[::-1] * options.fatal)[: options.fatal]
    survived = rng.choices(SURVIVED, k=options.signals - options.fatal)
    shares = {
        "fit": fatal[in_step:] + survived[len(survived) // 3 :],
        "step": fatal[:in_step] + survived[: len(survived) // 3],
    }
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", str(Path(folder, "cache")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for mode, numbers in shares.items():
            rng.shuffle(numbers)
            steps = stress(mode, Path(folder, mode), numbers, rng)
            sent = dict(collections.Counter(number.name for number in numbers))
            print(f"{mode}: bit-identical after {steps} steps and {sent}", flush=True)


if __name__ == "__main__":
    main()

"""Each test watches the memory of a new process, by its resident size and its page faults."""

import json
import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the pool needs glibc")

PRELUDE = """
import ctypes, json, os, resource, threading
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np
import fluxlet as fl

ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE: every page faults by itself.

def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20

def faulted_mib(work):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    jax.block_until_ready(work())
    after = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    return (after - before) * resource.getpagesize() / 2**20

def pool_is_loaded():
    return "libfluxlet_allocator" in Path("/proc/self/maps").read_text()

def report(**facts):
    print(json.dumps(facts))
"""

# The hidden layer's 40 MiB are more than glibc ever keeps by itself.
TRAINING = """
memory, loaded_early = fl.info().memory, pool_is_loaded()
model = fl.nn.Chain(fl.nn.Dense(2, 1024, fl.ops.relu), fl.nn.Dense(1024, 1))
trainer = fl.Trainer(model, lambda model, x: model(x).mean(), fl.optim.Adam())
x = np.ones((10240, 2), np.float32)
faulted = [faulted_mib(lambda: trainer.step(x)) for _ in range(5)]

start = resident_mib()
zeros = np.zeros(2**28, np.uint8)
untouched = resident_mib() - start
ones = np.ones(2**27, np.uint8)
touched = resident_mib() - start
del ones
freed = resident_mib() - start

for _ in range(3000):
    jax.device_put(x[:1].copy()) + 1
report(memory=memory, loaded_early=loaded_early, loaded=pool_is_loaded(), faulted=min(faulted[2:]),
       untouched=untouched, touched=touched, freed=freed, returned=start - resident_mib())
"""

THREADS_AND_FORKS = """
import warnings
warnings.simplefilter("ignore")  # JAX warns of every fork.
fill = jax.jit(lambda x, size: jnp.full(size, x), static_argnums=1)
sizes, wrong, statuses = (2**15, 3 * 2**14, 2**18), [], []
arrays = [fill(0, size) for size in sizes]

def work(value):
    for turn in range(300):
        if not (np.asarray(fill(value, sizes[turn % 3])) == value).all():
            wrong.append(value)

threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
for thread in threads:
    thread.start()
for _ in range(10):
    if not (child := os.fork()):
        ctypes.CDLL(None).alarm(20)
        arrays.clear()  # It frees through the pool, whose lock the child must be able to take.
        os._exit(0)
    statuses.append(os.waitpid(child, 0)[1])
for thread in threads:
    thread.join()
report(loaded=pool_is_loaded(), wrong=wrong, statuses=statuses)
"""


def facts(script, keep="1"):
    environment = {**os.environ, "FLUXLET_KEEP_MEMORY": keep, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", PRELUDE + script]
    return json.loads(subprocess.check_output(command, env=environment, timeout=300))


@pytest.fixture(scope="module")
def training():
    return facts(TRAINING)


def test_importing_and_asking_change_no_allocator(training):
    assert training["memory"] == "kept between steps"
    assert not training["loaded_early"]


def test_a_repeated_step_touches_no_new_pages(training):
    assert training["faulted"] < 1


def test_numpy_gets_and_returns_memory_as_usual(training):
    assert training["untouched"] < 8
    assert training["touched"] > 120
    assert training["freed"] < 8


def test_a_steps_memory_returns_once_other_work_goes_on(training):
    assert training["returned"] > 30


def test_keeping_can_be_turned_off():
    found = facts(TRAINING, keep="0")
    assert found["memory"] == "left to the allocator (FLUXLET_KEEP_MEMORY=0)"
    assert not found["loaded"]
    assert found["faulted"] > 30


def test_a_run_on_a_gpu_changes_no_allocator():
    found = facts("""
jax.default_backend = lambda: "gpu"
jnp.ones(3) + 1
report(memory=fl.info().memory, loaded=pool_is_loaded())
""")
    assert found == {"memory": "left to the allocator (JAX runs on the GPU)", "loaded": False}


def test_threads_and_forks_share_the_pool():
    assert facts(THREADS_AND_FORKS) == {"loaded": True, "wrong": [], "statuses": [0] * 10}

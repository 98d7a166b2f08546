import errno
import os
import resource
import select
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fluxlet as fl
from fluxlet.io.atomic_write import check_writable, replacing


def filled(value):
    return [fl.Param(np.full(50_000, value, np.float32)) for _ in range(4)]


def value_in(path):
    """The one number that fills the saved model."""
    (value,) = np.unique([np.asarray(param.value) for param in fl.load(path, filled(-1))])
    return value


# Starting Python and JAX for each kill would be slow, and JAX's threads do not survive a fork; so
# one process forks savers that run the file layer alone, on arrays that it has already made.
SAVER = """
import itertools, os, sys, warnings
import numpy as np
import fluxlet as fl

models = [[fl.Param(np.full(50_000, value, np.float32)) for _ in range(4)] for value in (1, 2)]
for model in models:
    fl.save(sys.argv[1], model)
warnings.simplefilter("ignore")
for _ in sys.stdin:
    if (child := os.fork()) == 0:
        print(os.getpid(), flush=True)
        for model in itertools.cycle(models):
            fl.save(sys.argv[1], model)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_a_kill_at_any_moment_leaves_a_whole_file_and_the_next_save_cleans_up(path):
    command, pipe = [sys.executable, "-c", SAVER, path], subprocess.PIPE
    values, interrupted = set(), 0
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as saver:
        for kills, delay in enumerate(np.random.default_rng(0).uniform(0, 0.05, 1000)):
            saver.stdin.write(b"\n")
            assert select.select([saver.stdout], [], [], 300)[0]
            child = int(saver.stdout.readline())
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
            assert int(saver.stdout.readline()) == -signal.SIGKILL
            values.add(value_in(path))
            interrupted += len(list(path.parent.iterdir())) > 1
            if kills >= 40 and interrupted >= 10 and len(values) > 1:
                break
    assert values == {1, 2}
    assert interrupted >= 10
    fl.save(path, filled(3))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("room", [0, 100, 300_000, 800_000])
def test_a_write_that_runs_out_of_room_keeps_the_old_file(path, room):
    fl.save(path, filled(1))
    model, limits = filled(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier file is kept") as error:
            fl.save(path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.value.errno, error.value.filename) == (errno.EFBIG, str(path))
    assert value_in(path) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_as_late_as_the_sync_keeps_the_old_file(path, monkeypatch, error):
    def fail(descriptor):
        raise error

    fl.save(path, filled(1))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        fl.save(path, filled(2))
    assert value_in(path) == 1
    assert list(path.parent.iterdir()) == [path]


def test_the_file_is_synced_before_it_takes_the_name_and_the_folder_after(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    fl.save(path, filled(1))
    assert [(status.st_ino, status.st_size, named) for status, named in synced] == [
        (path.stat().st_ino, path.stat().st_size, False),
        (path.parent.stat().st_ino, path.parent.stat().st_size, True),
    ]


def test_saves_at_the_same_time_do_not_disturb_each_other(path):
    with replacing(path) as slow:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda model: fl.save(path, model), [filled(1), filled(2)] * 10))
        assert value_in(path) in (1, 2)
        slow.write(b"last")
    assert path.read_bytes() == b"last"


def test_a_link_stays_a_link_and_a_file_keeps_its_mode(path):
    fl.save(path, filled(1))
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path.name)
    fl.save(link, filled(2))
    assert link.is_symlink()
    assert value_in(path) == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("name", ["runs/new/a.safetensors", "[a]* é?", "x" * 255, "🙂" * 63])
def test_any_file_name_will_do(tmp_path, name):
    check_writable(tmp_path / name)
    fl.save(str(tmp_path / name), filled(1))
    assert value_in(tmp_path / name) == 1
    assert list((tmp_path / name).parent.iterdir()) == [tmp_path / name]


def test_only_an_ordinary_file_is_replaced(path):
    for folder in (path.parent, f"{path.parent}/new/"):
        with pytest.raises(IsADirectoryError):
            check_writable(folder)
    os.mkfifo(path)
    with pytest.raises(ValueError, match="pipe"):
        fl.save(path, filled(1))
    assert path.is_fifo()


def test_a_write_protected_file_is_not_replaced(path, monkeypatch):
    fl.save(path, filled(1))
    path.chmod(0o444)
    if os.geteuid() == 0:  # To whom nothing is write-protected.
        monkeypatch.setattr(os, "access", lambda path, mode: os.stat(path).st_mode & stat.S_IWUSR)
    with pytest.raises(PermissionError, match="write-protected"):
        fl.save(path, filled(2))
    assert value_in(path) == 1

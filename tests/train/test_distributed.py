import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import fluxlet as fl
from tests.oracle import assert_close
from tests.train.toys import convolutional, picture_run


def run_pair(folder, *extra):
    """Each process's exit status and standard error."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    logs, processes = [folder / f"{rank}.log" for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                "tests.train.two_processes",
                address,
                str(rank),
                folder,
            ]
            with log.open("w") as file:
                root = Path(__file__).parents[2]
                processes.append(subprocess.Popen([*command, *extra], cwd=root, stderr=file))
        return [process.wait(600) for process in processes], [log.read_text() for log in logs]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_two_processes_match_one_after_one_dies_and_both_restart(tmp_path):
    (survivor, victim), logs = run_pair(tmp_path, "die")
    assert (survivor != 0, victim) == (True, -9), logs
    statuses, logs = run_pair(tmp_path)
    assert statuses == [0, 0], logs
    assert [("Resuming" in log, "epoch 2/2" in log) for log in logs] == [
        (True, True),
        (False, False),
    ]

    alone, expected = picture_run()
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        for name, value in expected.items():
            assert_close(results[name], value)
        assert results["reads"] == (10 + 7) + (10 + 10 + 7)  # From the second batch on.
        assert (results["equal parts"], results["unequal parts"]) == (6.5, 5)
        assert "differ in more than their rows" in results["refusal"]
    saved = fl.state(fl.load(tmp_path / "run", convolutional(seed=5)))
    for path, value in fl.state(alone.model).items():
        assert_close(saved[path], value)


@pytest.fixture
def initialize_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    return calls


def test_the_coordinator_binds_to_the_address_given(initialize_calls):
    fl.distributed.init("127.0.0.1:9000", 2, 0)
    fl.distributed.init()
    (given, given_options), (found, found_options) = initialize_calls
    assert given[:3] == ("127.0.0.1:9000", 2, 0)
    assert given_options["coordinator_bind_address"] == "127.0.0.1:9000"
    assert (found[:3], found_options["coordinator_bind_address"]) == ((None,) * 3, None)


@pytest.mark.parametrize("address", ["localhost", ":9000", "localhost:port", "localhost:70000"])
def test_a_bad_address_is_refused(address, initialize_calls):
    with pytest.raises(ValueError, match="must be 'host:port'"):
        fl.distributed.init(address, 2, 0)
    assert initialize_calls == []

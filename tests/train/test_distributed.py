import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import jax
import pytest

import fluxlet as fl
from tests.oracle import assert_close
from tests.processes import address_of, free_address, started
from tests.train.toys import convolutional, optax_run, picture_run, stream_run


def run_pair(folder, *extra):
    """Each process's exit status and standard error."""
    address, logs = free_address(), [folder / f"{rank}.log" for rank in range(2)]
    with ExitStack() as stack:
        processes = []
        for rank, log in enumerate(logs):
            streams = {"stdout": None, "stderr": stack.enter_context(log.open("w"))}
            child = started("train.two_processes", address, rank, folder, *extra, **streams)
            processes.append(stack.enter_context(child))
        return [process.wait(600) for process in processes], [log.read_text() for log in logs]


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
    expected |= stream_run(tmp_path / "alone") | optax_run(tmp_path / "alone")
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        for name, value in expected.items():
            assert_close(results[name], value)
        assert results["reads"] == (10 + 7) + (10 + 10 + 7)  # From the second batch on.
        assert (results["equal parts"], results["unequal parts"]) == (6.5, 5)
        assert results["padded"] == 48 / (8 * 32)
        assert_close(results["stream"], 11.5)
        assert "begin differently" in results["streams differ"][0]
        assert_close(list(results["tokens"].values()), [0.126928 + 8 / 7, 3 / 7])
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
    fl.distributed.init(address := free_address(), 1, 0)
    fl.distributed.init()
    (given, given_options), (found, found_options) = initialize_calls
    assert given[:3] == (address, 1, 0)
    assert given_options["coordinator_bind_address"] == address
    assert (found[:3], found_options["coordinator_bind_address"]) == ((None,) * 3, None)


@pytest.mark.parametrize("address", ["localhost", ":9000", "localhost:port", "localhost:70000"])
def test_a_bad_address_is_refused(address, initialize_calls):
    with pytest.raises(ValueError, match="must be 'host:port'"):
        fl.distributed.init(address, 2, 0)
    assert initialize_calls == []


@pytest.mark.parametrize("count", [2, None])
def test_a_busy_port_is_an_error(count, initialize_calls):
    # With the option that JAX's coordinator sets, which would let two runs share a port.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        address = address_of(server)
        with pytest.raises(OSError, match=f"cannot listen on {address}.*free port"):
            fl.distributed.init(address, count, 0)
    assert initialize_calls == []


@pytest.mark.parametrize("listening", [False, True])
def test_an_absent_coordinator_is_an_error(listening, initialize_calls):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        with pytest.raises(TimeoutError, match=f"process 0 at {address_of(silent)}"):
            fl.distributed.init(address_of(silent), 2, 1, initialization_timeout=0.3)
    assert initialize_calls == []


def test_another_program_on_the_port_is_an_error(initialize_calls):
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        peer = pool.submit(fl.distributed.init, address_of(server), 2, 1)
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request")
            with pytest.raises(ConnectionError, match="Another program"):
                peer.result()
    assert initialize_calls == []


def errors_of(*processes, patience=60):
    """What `init` raises in each of several threads, given their counts and ids."""
    address = free_address()

    def join(count, rank):
        seconds = 60 if rank else patience
        fl.distributed.init(address, count, rank, initialization_timeout=seconds)

    with ThreadPoolExecutor(len(processes)) as pool:
        return [job.exception() for job in [pool.submit(join, *given) for given in processes]]


def test_an_absent_peer_is_named_to_all_who_came(initialize_calls):
    main, other = errors_of((3, 0), (3, 2), patience=2)
    assert (type(main), type(other), initialize_calls) == (TimeoutError, ConnectionError, [])
    assert all("[1] did not arrive" in str(error) for error in (main, other))


@pytest.mark.parametrize(
    ("processes", "message"),
    [
        ([(3, 0), (3, 1), (3, 1)], "its own process_id"),
        ([(2, 0), (3, 1)], "is 2 in process 0 and 3 in another"),
        ([(2, 2)], "must be below num_processes"),
    ],
)
def test_processes_that_disagree_are_all_told(processes, message, initialize_calls):
    assert all(message in str(error) for error in errors_of(*processes))
    assert initialize_calls == []


def test_processes_may_arrive_in_any_order(initialize_calls):
    assert errors_of((3, 2), (3, 1), (3, 0)) == [None] * 3
    assert sorted(given[2] for given, _ in initialize_calls) == [0, 1, 2]

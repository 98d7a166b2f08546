"""Waiting for every process before JAX connects them, since JAX aborts where this can raise.

Process 0 listens on the coordinator's port, and gives it up to JAX once all the others have called.
"""

import errno
import selectors
import socket
import struct
import time
from contextlib import ExitStack, suppress

Address = tuple[str, int]

_MARK = b"fluxlet:"
_GREETING = struct.Struct(f"!{len(_MARK)}sII")  # The mark, the caller's id and its count.
_ALL_HERE = "all here"
_RETRY_SECONDS = 0.2


def listen(address: Address) -> socket.socket:
    """A server at `address`, or an `OSError` that says why there can be none."""
    try:
        return _server(*address)
    except OSError as error:
        raise OSError(
            error.errno,
            f"Process 0 cannot listen on {_shown(address)}: {error.strerror}. Choose a free port "
            "and an address of this machine, or pass coordinator_bind_address.",
        ) from None


def call_roll(address: Address, count: int, seconds: float) -> None:
    """As process 0, wait for the other `count - 1`, and tell them the outcome."""
    callers: dict[socket.socket, tuple[int, int]] = {}
    with ExitStack() as connections:
        with listen(address) as server:
            _gather(server, connections, callers, count, time.monotonic() + seconds)
        error = _fault(list(callers.values()), count, seconds)
        for connection in callers:
            with suppress(OSError):
                connection.sendall(_MARK + str(error or _ALL_HERE).encode())
    if error:
        raise error


def answer_roll(address: Address, rank: int, count: int, seconds: float) -> None:
    """As another process, report to process 0 and wait until it has heard from all."""
    deadline, reply, cause = time.monotonic() + seconds, b"", "it closed the connection"
    while not reply:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(
                f"Process {rank} waited {seconds} s for process 0 at {_shown(address)} to gather "
                f"all {count} ({cause}). Start them all, or raise initialization_timeout."
            )
        try:
            reply = _exchange(address, _GREETING.pack(_MARK, rank, count), left)
        except OSError as error:
            cause = str(error)
        if not reply:
            time.sleep(_RETRY_SECONDS)
    if not reply.startswith(_MARK):
        raise ConnectionError(
            f"Another program than process 0 answers at {_shown(address)}. Choose a free port."
        )
    if (outcome := reply.removeprefix(_MARK).decode(errors="replace")) != _ALL_HERE:
        raise ConnectionError(f"Process 0 gave up: {outcome}")


def _server(host: str, port: int) -> socket.socket:
    if host in ("::", "0.0.0.0"):  # JAX reads either as every interface, of both families.
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        return socket.create_server(("", port), family=family, dualstack_ipv6=both)
    *others, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, place in others:
        try:
            return socket.create_server(place, family=family)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
    return socket.create_server(last[-1], family=last[0])


def _gather(
    server: socket.socket,
    connections: ExitStack,
    callers: dict[socket.socket, tuple[int, int]],
    count: int,
    deadline: float,
) -> None:
    """Fill `callers` with each one's id and count, until there are enough or time is up."""
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        while len(callers) < count - 1 and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if key.data is None:
                    new = connections.enter_context(server.accept()[0])
                    selector.register(new, selectors.EVENT_READ, new)
                elif greeting := _greeting(key.data):
                    callers[key.data] = greeting
                else:  # A process that has left, or a stranger such as a health check.
                    callers.pop(key.data, None)
                    selector.unregister(key.data)
                    key.data.close()


def _greeting(connection: socket.socket) -> tuple[int, int] | None:
    with suppress(OSError, struct.error):
        mark, rank, count = _GREETING.unpack(connection.recv(_GREETING.size))
        if mark == _MARK:
            return rank, count
    return None


def _fault(greetings: list[tuple[int, int]], count: int, seconds: float) -> Exception | None:
    ranks = sorted([0, *(rank for rank, _ in greetings)])
    if others := {theirs for _, theirs in greetings} - {count}:
        return ValueError(f"num_processes is {count} in process 0 and {min(others)} in another.")
    if len(set(ranks)) < len(ranks):
        return ValueError(f"Each process needs its own process_id; they have {ranks}.")
    if absent := sorted(set(range(count)) - set(ranks)):
        return TimeoutError(
            f"Of {count} processes, {absent} did not arrive within {seconds} s. Start them all, "
            "or raise initialization_timeout."
        )
    return None


def _exchange(address: Address, greeting: bytes, seconds: float) -> bytes:
    with socket.create_connection(address, seconds) as connection:
        connection.sendall(greeting)
        with connection.makefile("rb") as reply:
            mark = reply.read(len(_MARK))
            return mark + reply.read(1 << 16) if mark == _MARK else mark


def _shown(address: Address) -> str:
    return f"{address[0]}:{address[1]}"

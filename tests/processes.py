"""Child processes, their addresses and signals, for the tests that need them."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def started(module, *arguments, **options):
    """`python -m tests.<module>`, with its output as text in a pipe. It ends with the block."""
    command = [sys.executable, "-m", f"tests.{module}", *map(str, arguments)]
    usual = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **usual | options) as process:
        try:
            yield process
        finally:
            process.kill()


def address_of(server):
    return f"127.0.0.1:{server.getsockname()[1]}"


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return address_of(server)


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)

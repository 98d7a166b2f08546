"""One contender's process: builds a case, then times it whenever the harness asks."""

import ctypes
import json
import os
import pkgutil
import re
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Steps are timed in groups about this long, so that neither the clock nor the wait for an
# asynchronous device is charged to every step.
GROUP_SECONDS = 0.02


def peak_resident_bytes() -> int:
    """The most memory that this process has held, libraries and compiler included."""
    status = Path("/proc/self/status")
    # Linux's ru_maxrss starts from the size of the parent process.
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def forget_peak() -> None:
    """On Linux, return freed memory and count the peak from here: either would hide growth."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def wait_until_idle(patience: float = 2.0) -> None:
    """Threads of OpenMP and ONNX Runtime spin after their work, and would slow the next turn."""
    deadline, interval = time.perf_counter() + patience, 0.02
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(interval)
        if time.process_time() - used < interval / 10:
            return
    print("A contender's threads are still busy, and will slow the others.", file=sys.stderr)


@dataclass
class Case:
    """Work to be timed. `wait` blocks until the result of `step` is there."""

    step: Callable[[], Any]
    wait: Callable[[Any], Any] = lambda result: result
    parameters: int | None = None
    peak_bytes: Callable[[], int] = peak_resident_bytes
    notes: dict[str, Any] = field(default_factory=dict)

    def seconds_per_step(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = self.step()
        self.wait(result)
        return (time.perf_counter() - start) / steps

    def sample(self, seconds: float) -> list[float]:
        """Step times over about `seconds`, after a step that wakes threads and fills caches."""
        deadline = time.perf_counter() + seconds
        samples = [self.seconds_per_step(1)]
        while len(samples) < 2 or time.perf_counter() < deadline:
            samples.append(self.seconds_per_step(max(1, int(GROUP_SECONDS / samples[-1]))))
        return samples[1:]


def growth_from_here(case: Case) -> Case:
    """The case, reporting only how far the peak rises above the memory now in use."""
    forget_peak()
    baseline = peak_resident_bytes()
    case.peak_bytes = lambda: peak_resident_bytes() - baseline
    return case


def align_weights(torch_model: Any) -> None:
    """transformers uses weights where they lie in the file, and unaligned ones halve its speed."""
    for parameter in torch_model.parameters():
        if parameter.data_ptr() % 64:
            parameter.data = parameter.data.clone()


def main(factory: str, arguments: str) -> None:
    # Replies get the real standard output to themselves; whatever a library prints goes to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(**message: Any) -> None:
        wait_until_idle()
        print(json.dumps(message), file=replies, flush=True)

    build = pkgutil.resolve_name(factory)
    reply()
    # A request is further arguments, to build a case, or a number of seconds, to time it.
    for request in map(json.loads, sys.stdin):
        if isinstance(request, dict):
            start = time.perf_counter()
            case: Case = build(**json.loads(arguments), **request)
            case.seconds_per_step(1)
            seconds = time.perf_counter() - start
            reply(first_step_s=seconds, parameters=case.parameters, notes=case.notes)
        else:
            reply(samples=case.sample(request), peak_bytes=case.peak_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])

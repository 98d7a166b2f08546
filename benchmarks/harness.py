"""Times contenders side by side: each in its own process, in alternating rounds.

A contender names a function that returns a `benchmarks.worker.Case`. Only one process computes at
a time, and taking turns spreads a noisy machine's slow spells over all of them.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

OURS = "fluxlet"
OTHER = "other fluxlet"
"""Another version of Fluxlet. It runs as we do, and does not count towards a lead."""
OURS_IN_FLOAT32 = "fluxlet in float32"
"""Beside a run in mixed precision. It does not count either."""

# Has glibc keep freed memory, so that no peer pays for page faults that we avoid.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_ARENA_MAX": "1",
}

_LIBRARIES = ("jax", "torch", "flax", "onnxruntime")


@dataclass(frozen=True)
class Contender:
    """`factory` is `"module:function"`, and is called with `arguments` in a new process."""

    factory: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


def compare(
    contenders: Mapping[str, Contender], *, rounds: int, seconds: float
) -> dict[str, dict[str, Any]]:
    """Each contender's `step_ms` (the median), `first_step_s`, `peak_mib` and `parameters`.

    The time to the first step covers building the case and compiling it, but not the imports.
    """
    (results,) = compare_each(contenders, [{}], rounds=rounds, seconds=seconds)
    return results


def compare_each(
    contenders: Mapping[str, Contender],
    cases: Iterable[Mapping[str, Any]],
    *,
    rounds: int,
    seconds: float,
) -> Iterator[dict[str, dict[str, Any]]]:
    """`compare` for each of `cases`, which are further arguments, in the same processes."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_start(name, c)) for name, c in contenders.items()}
        for case in cases:
            counts = {name: worker.build(case)["parameters"] for name, worker in workers.items()}
            if len(set(counts.values())) > 1:
                raise ValueError(f"the contenders' parameter counts differ: {counts}")
            for _ in range(rounds):
                for worker in workers.values():
                    worker.take_turn(seconds)
            yield {name: worker.summary() for name, worker in workers.items()}


def first_step_seconds(name: str, contender: Contender) -> float:
    """The time to the first step in a new process."""
    with _start(name, contender) as worker:
        return worker.build({})["first_step_s"]


def peers(names: Iterable[str]) -> list[str]:
    return [name for name in names if name != OTHER and not name.startswith(OURS)]


def lead(results: Mapping[str, Mapping[str, Any]]) -> tuple[str, float]:
    """The fastest peer in a result of `compare`, and its time divided by ours."""
    peer = min(peers(results), key=lambda name: results[name]["step_ms"])
    return peer, results[peer]["step_ms"] / results[OURS]["step_ms"]


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def machine() -> dict[str, Any]:
    """The processor, the number of cores and the libraries' versions."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    libraries = (next(metadata.distributions(name=name), None) for name in _LIBRARIES)
    return {
        "processor": next(names, platform.machine()),
        "cores": cores(),
        "versions": {library.name: library.version for library in libraries if library},
    }


def print_machine() -> None:
    print("{processor}, {cores} cores, {versions}".format(**machine()))


def write_results(file: Path | None, **results: Any) -> None:
    """As JSON, with the machine's description, if the user named a file."""
    if file:
        file.write_text(json.dumps({"machine": machine(), **results}, indent=1) + "\n")


def row_parser(
    module: str, description: str | None, rows: Iterable[str], *, seconds: float
) -> argparse.ArgumentParser:
    """The options that `report_rows` and `compare` need. A benchmark may add its own."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    add, names = parser.add_argument, list(rows)
    add("--rows", nargs="+", choices=names, default=names)
    add("--rounds", type=int, default=5, help="turns that each contender takes")
    add("--seconds", type=float, default=seconds, help="length of a turn, of two steps or more")
    add("--json", type=Path, help="write the results to this file")
    return parser


def judged(results: Mapping[str, Mapping[str, Any]], target: float) -> dict[str, Any]:
    """A result of `compare` with our lead and its target, as `report_rows` takes it."""
    peer, ratio = lead(results)
    return {"fastest_peer": peer, "ratio": ratio, "target": target, "results": results}


def report_rows(
    options: argparse.Namespace,
    measure: Callable[[str, argparse.Namespace], dict[str, Any]],
    columns: Mapping[str, str],
) -> None:
    """Prints each row once it is measured. `columns` has the titles of the figures to show."""
    rows = {}
    width = max(map(len, ["row", *options.rows]))

    def show(row: str, name: str, cells: Iterable[str]) -> None:
        print(f"{row:{width}} {name:20}", *(f"{cell:>10}" for cell in cells))

    print_machine()
    show("row", "contender", columns.values())
    for row in options.rows:
        rows[row] = measured = measure(row, options)
        for name, result in measured["results"].items():
            show(row, name, (f"{result[key]:.1f}" for key in columns))
        summary = "{ratio:.2f}x {fastest_peer} (target {target}x)".format(**measured)
        print(" " * width, summary, flush=True)
        write_results(options.json, rows=rows)


class _Worker:
    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self.name, self.process = name, process
        self.started: dict[str, Any] = {}
        self.turns: list[dict[str, Any]] = []
        self._reply()  # Its imports are done.

    def build(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        print(json.dumps(dict(arguments)), file=self.process.stdin, flush=True)
        self.started, self.turns = self._reply(), []
        return self.started

    def take_turn(self, seconds: float) -> None:
        print(seconds, file=self.process.stdin, flush=True)
        self.turns.append(self._reply())

    def summary(self) -> dict[str, Any]:
        samples = [sample for turn in self.turns for sample in turn["samples"]]
        return {
            "step_ms": 1e3 * statistics.median(samples),
            "round_ms": [1e3 * statistics.median(turn["samples"]) for turn in self.turns],
            "peak_mib": self.turns[-1]["peak_bytes"] / 2**20,
            **self.started,
        }

    def _reply(self) -> dict[str, Any]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.name} stopped with status {self.process.wait()}; see above")
        return json.loads(line)


@contextmanager
def _start(name: str, contender: Contender) -> Iterator[_Worker]:
    arguments = json.dumps(dict(contender.arguments))
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.worker", contender.factory, arguments],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, **(ALLOCATOR if peers([name]) else {}), **contender.environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield _Worker(name, process)
        finally:
            process.kill()

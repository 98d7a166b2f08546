"""The time to the first step of narrow networks of 50 and 500 blocks, split into its phases.

The figures are the process's CPU seconds, so XLA's count all its threads. Nothing is cached.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import fluxlet as fl
from benchmarks.harness import OURS, Contender, compare, print_machine
from benchmarks.models import CLASSES, LEARNING_RATE
from benchmarks.models.in_fluxlet import Block, Residual, loss
from benchmarks.worker import Case
from fluxlet import nn, ops, optim
from fluxlet.core.tracing import staging

WIDTH, BATCH = 32, 4

ROWS: dict[str, tuple[Callable[[], fl.Module], tuple[int, ...]]] = {
    "dense": (lambda: nn.Dense(WIDTH, WIDTH, ops.relu), ()),
    "residual": (lambda: Residual(WIDTH, WIDTH, 1), (16, 16)),
    "transformer": (lambda: Block(WIDTH), (16,)),
}
"""A block, and the axes of its input between the batch and the channels."""

PHASES = ("tracing", "rewriting", "lowering", "XLA", "running")


class Stopwatch:
    """Charges each moment to the phase that was entered last."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._open: list[str] = []
        self._since = 0.0

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            self._charge()
            self._open.append(phase)
            try:
                return function(*arguments, **options)
            finally:
                self._charge()
                self._open.pop()

        return call

    def _charge(self) -> None:
        now = time.process_time()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now


def first_step(row: str, depth: int) -> Case:
    """Its `notes` have the phases. It leaves JAX instrumented, so it needs a process of its own."""
    block, space = ROWS[row]
    head = (nn.flatten, nn.Dense(WIDTH * int(np.prod(space)), CLASSES))
    model = nn.Chain(*(block() for _ in range(depth)), *head)
    trainer = fl.Trainer(model, loss, optim.Adam(LEARNING_RATE))
    x = np.random.default_rng(0).standard_normal((BATCH, *space, WIDTH), np.float32)
    batch = jax.device_put((x, np.arange(BATCH)))
    watch = Stopwatch()
    for phase, owner, name in (
        ("rewriting", staging, "rewritten"),
        ("lowering", jax.stages.Traced, "lower"),
        ("XLA", jax.stages.Lowered, "compile"),
        ("running", jax.stages.Compiled, "__call__"),
    ):
        setattr(owner, name, watch.timed(phase, getattr(owner, name)))
    watch.timed("tracing", trainer.step)(*batch)
    return Case(lambda: None, notes=dict(watch.seconds))


def measure(row: str, depth: int) -> dict[str, float]:
    environment = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    ours = Contender("benchmarks.depth:first_step", {"row": row, "depth": depth}, environment)
    return compare({OURS: ours}, rounds=1, seconds=0)[OURS]["notes"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.depth", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--depths", nargs="+", type=int, default=[50, 500], help="in blocks")
    options = parser.parse_args()

    print_machine()
    print(f"{'row':12} {'blocks':>6}", *(f"{h:>10}" for h in (*PHASES, "total", "ms a block")))
    for row in options.rows:
        for depth in options.depths:
            seconds = list(measure(row, depth).values())
            figures = (*seconds, sum(seconds), 1e3 * sum(seconds) / depth)
            print(f"{row:12} {depth:6}", *(f"{figure:10.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()

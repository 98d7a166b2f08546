"""Compares an epoch through `Trainer.fit` with the same number of bare steps, on the mlp row."""

import argparse
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

import fluxlet as fl
from benchmarks.models import LEARNING_RATE, ROWS
from benchmarks.models.in_fluxlet import MODELS, loss
from fluxlet import data, optim

TARGET = 0.1


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_overhead", description=__doc__)
    parser.add_argument("--batches", type=int, default=200, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    batch = ROWS["mlp"].batch()
    dataset = tuple(np.concatenate([array] * options.batches) for array in batch)
    loader = data.DataLoader(dataset, len(batch[0]), shuffle=True)
    on_device = jax.device_put(batch)
    trainer = fl.Trainer(MODELS["mlp"](), loss, optim.Adam(LEARNING_RATE))

    def steps() -> list[jax.Array]:
        return [trainer.step(*on_device) for _ in range(options.batches)]

    def epoch() -> None:
        trainer.fit(loader)

    # The first round compiles.
    rounds = [(seconds(steps), seconds(epoch)) for _ in range(options.rounds + 1)][1:]
    bare, fit = (1e3 * statistics.median(t) / options.batches for t in zip(*rounds, strict=True))
    overhead = statistics.median(fitted / stepped - 1 for stepped, fitted in rounds)
    print(f"bare step {bare:.3f} ms; through fit, with shuffling and progress, {fit:.3f} ms")
    print(f"overhead {overhead:+.1%} (target: at most {TARGET:.0%})")


if __name__ == "__main__":
    main()

"""Measures the time and the extra memory of saving and loading a large model."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np

import fluxlet as fl
from benchmarks.worker import peak_resident_bytes

MIB = 2**20


def measure(action: str, path: Path, arrays: int, array_mib: int) -> tuple[float, int]:
    """The seconds that `action` takes, and how far it lifts the peak above the model's memory."""
    # Each Param is a copy of this one array, which stays alive so that no freed block hides growth.
    values = np.full(array_mib * MIB // 4, action == "save", np.float32)
    model = [fl.Param(values) for _ in range(arrays)]
    for param in model:
        param.value.block_until_ready()
    baseline, start = peak_resident_bytes(), time.perf_counter()
    getattr(fl, action)(path, model)
    seconds, growth = time.perf_counter() - start, peak_resident_bytes() - baseline
    if not all(param.value.min() == 1 for param in model):
        raise RuntimeError(f"{action} left other values in the model")
    return seconds, growth


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoint_memory", description=__doc__)
    parser.add_argument("--arrays", type=int, default=16)
    parser.add_argument("--array-mib", type=int, default=64)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    print(f"{options.arrays} arrays of {options.array_mib} MiB, each action in a new process")
    print(f"{'action':8} {'seconds':>8} {'extra MiB':>10}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for action in ("save", "load"):
            arguments = action, Path(folder, "model.safetensors"), options.arrays, options.array_mib
            with multiprocessing.get_context("spawn").Pool(1) as process:
                seconds, growth = process.apply(measure, arguments)
            print(f"{action:8} {seconds:8.2f} {growth / MIB:10.0f}")


if __name__ == "__main__":
    main()

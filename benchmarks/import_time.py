"""What `import fluxlet` adds to `import jax`. Run as `python -m benchmarks.import_time`."""

import os
import statistics
import subprocess
import sys

ROUNDS = 9

_TIMED_IMPORTS = """
from time import perf_counter
start = perf_counter()
import jax
middle = perf_counter()
import fluxlet
print(middle - start, perf_counter() - middle)
"""


def import_seconds() -> list[float]:
    """The time to import JAX, and then Fluxlet, in a new process."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # Installed code has bytecode.
    command = [sys.executable, "-c", _TIMED_IMPORTS]
    output = subprocess.check_output(command, env=environment, text=True)
    return [float(word) for word in output.split()]


def main() -> None:
    import_seconds()  # Writes the bytecode and warms the file cache.
    rounds = [import_seconds() for _ in range(ROUNDS)]
    jax, fluxlet = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"import jax: {jax:.3f} s; import fluxlet adds {fluxlet:.3f} s (medians of {ROUNDS})")


if __name__ == "__main__":
    main()

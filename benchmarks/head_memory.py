"""Measures the memory and time of a language model's head and loss, as the vocabulary grows."""

import argparse

import numpy as np

from benchmarks.harness import OURS, Contender, compare
from benchmarks.worker import Case, growth_from_here

# The harness has malloc keep a peer's memory, which is faster but holds more. These undo that.
RETURNING = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_TRIM_THRESHOLD_": str(2**17)}


def inputs(tokens: int, width: int, words: int) -> tuple[np.ndarray, ...]:
    """Hidden states, a table of words to use as the head's weight, and labels."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((words, width), np.float32)
    table /= width**0.5
    labels = rng.integers(words, size=tokens, dtype=np.int32)
    return rng.standard_normal((tokens, width), np.float32), table, labels


def in_fluxlet(**sizes: int) -> Case:
    # Each process imports only its own framework.
    import jax

    import fluxlet as fl

    def loss(layer: tuple[jax.Array, jax.Array], labels: jax.Array) -> jax.Array:
        return fl.losses.cross_entropy(layer[0] @ layer[1].T, labels)

    arrays = inputs(**sizes)
    x, table, labels = jax.block_until_ready(jax.device_put(arrays))
    step = fl.jit(lambda layer, labels: fl.value_and_gradient(loss, layer, labels))
    planned = step.lower((x, table), labels).compile().memory_analysis()
    notes = {"temporaries_mib": planned.temp_size_in_bytes / 2**20}

    # Freeing the NumPy arrays later would hide as much growth, so the step keeps them.
    def run(_: object = arrays) -> object:
        return jax.block_until_ready(step((x, table), labels))

    return growth_from_here(Case(run, notes=notes))


def in_torch(**sizes: int) -> Case:
    import torch

    x, table, labels = map(torch.from_numpy, inputs(**sizes))
    layer, labels = (x.requires_grad_(), table.requires_grad_()), labels.long()

    def step() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(torch.nn.functional.cross_entropy(x @ table.T, labels), layer)

    return growth_from_here(Case(step))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.head_memory", description=__doc__)
    parser.add_argument("--words", nargs="+", type=int, default=[32_000, 150_000])
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--width", type=int, default=256)
    options = parser.parse_args()
    print(f"{options.tokens} tokens of width {options.width}, forward and backward. In MiB:")
    print("the growth of the process's peak memory, the weight's gradient, which is part of it,")
    print("the temporaries that XLA plans, and what storing the logits once would take.")
    print("For torch-lean, malloc returns large blocks to the system, as it does by default.")
    columns = ("ms", "growth", "gradient", "temporaries", "logits")
    print(f"{'words':>7} {'contender':10}", *(f"{column:>11}" for column in columns))
    for words in options.words:
        sizes = {"tokens": options.tokens, "width": options.width, "words": words}
        contenders = {
            name: Contender(f"benchmarks.head_memory:in_{name}", sizes) for name in (OURS, "torch")
        }
        contenders["torch-lean"] = Contender("benchmarks.head_memory:in_torch", sizes, RETURNING)
        gradient, logits = (words * size * 4 / 2**20 for size in (options.width, options.tokens))
        for name, result in compare(contenders, rounds=1, seconds=0.3).items():
            figures = [result["step_ms"], result["peak_mib"], gradient]
            if temporaries := result["notes"].get("temporaries_mib"):
                figures += [temporaries, logits]
            print(f"{words:7} {name:10}", *(f"{figure:11.0f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()

"""Measures the memory and time of causal attention, forward and backward, as sequences grow."""

import argparse

import numpy as np

from benchmarks.harness import OURS, Contender, compare
from benchmarks.worker import Case, growth_from_here

HEADS, HEAD_SIZE = 4, 64


def inputs(length: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((3, 1, length, HEADS, HEAD_SIZE), np.float32)


def in_fluxlet(length: int) -> Case:
    # Each process imports only its own framework.
    import jax

    import fluxlet as fl

    def total(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return fl.ops.attention(q, k, v, causal=True).sum()

    qkv = jax.device_put(list(inputs(length)))
    step = jax.jit(jax.grad(total, (0, 1, 2))).lower(*qkv).compile()
    planned = step.memory_analysis()
    notes = {"buffers_mib": (planned.temp_size_in_bytes + planned.output_size_in_bytes) / 2**20}
    return growth_from_here(Case(lambda: jax.block_until_ready(step(*qkv)), notes=notes))


def in_torch(length: int) -> Case:
    import torch

    qkv = [torch.from_numpy(x).transpose(1, 2).requires_grad_() for x in inputs(length)]

    def step() -> tuple[torch.Tensor, ...]:
        y = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        return torch.autograd.grad(y.sum(), qkv)

    return growth_from_here(Case(step))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.attention_memory", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 10240])
    options = parser.parse_args()
    print(f"{HEADS} heads of {HEAD_SIZE}. Growth is that of the process's peak memory, in MiB;")
    print("buffers are those that XLA plans; scores are what storing T x T of them would take.")
    print(f"{'tokens':>7} {'contender':10} {'ms':>9} {'growth':>8} {'buffers':>8} {'scores':>8}")
    for length in options.lengths:
        contenders = {
            name: Contender(f"benchmarks.attention_memory:in_{name}", {"length": length})
            for name in (OURS, "torch")
        }
        for name, result in compare(contenders, rounds=1, seconds=0.3).items():
            line = f"{length:7} {name:10} {result['step_ms']:9.1f} {result['peak_mib']:8.1f}"
            if buffers := result["notes"].get("buffers_mib"):
                line += f" {buffers:8.1f} {HEADS * length**2 * 4 / 2**20:8.0f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()

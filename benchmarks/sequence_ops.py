"""Times the ops of sequence models, forward and backward, against PyTorch and plain XLA."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.harness import OURS, Contender, compare_each, lead
from benchmarks.worker import Case
from fluxlet import losses, ops
from fluxlet.ops.dense import dense
from fluxlet.ops.recurrent import gru, lstm

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Problem:
    """One function in both frameworks. PyTorch gets the arguments at `weights` transposed."""

    name: str
    ours: Callable[..., jax.Array]
    shapes: Shapes
    theirs: Callable[..., torch.Tensor]
    weights: tuple[int, ...] = ()
    backward: bool = True


def dense_layer(rows: int, inputs: int, outputs: int, backward: bool = True) -> Problem:
    return Problem(
        f"dense+gelu {rows} x {inputs} to {outputs}",
        lambda x, w, b: dense(x, w, b, ops.gelu),
        [(rows, inputs), (inputs, outputs), (outputs,)],
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        (1,),
        backward,
    )


def attention(n: int, queries: int, keys: int, heads: int, size: int, causal: bool) -> Problem:
    return Problem(
        f"{'causal ' * causal}attention {n} x {queries} x {keys}, {heads} x {size}",
        lambda q, k, v: ops.attention(q, k, v, causal=causal),
        [(n, length, heads, size) for length in (queries, keys, keys)],
        lambda *qkv: F.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in qkv), is_causal=causal
        ).transpose(1, 2),
        backward=queries > 1,
    )


def recurrent(kind: str, n: int, steps: int, size: int) -> Problem:
    width = {"lstm": 4, "gru": 3}[kind] * size

    def ours(x: jax.Array, h: jax.Array, *weights: jax.Array) -> jax.Array:
        if kind == "lstm":
            return lstm(x, (h, h), *weights[:2], weights[2] + weights[3])[0]
        return gru(x, h, *weights)[0]

    def theirs(x: torch.Tensor, h: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        # What torch.nn.LSTM and GRU call: one layer with biases, in training, batch first.
        state = (h[None], h[None]) if kind == "lstm" else h[None]
        return getattr(torch, kind)(x, state, weights, True, 1, 0.0, True, False, True)[0]

    shapes = [(n, steps, size), (n, size), (size, width), (size, width), (width,), (width,)]
    return Problem(f"{kind} {n} x {steps} x {size}", ours, shapes, theirs, (2, 3))


def layer_norm(rows: int, size: int) -> Problem:
    return Problem(
        f"layer_norm {rows} x {size}",
        ops.layer_norm,
        [(rows, size), (size,), (size,)],
        lambda x, w, b: F.layer_norm(x, (size,), w, b),
    )


def cross_entropy(rows: int, classes: int) -> Problem:
    labels = np.random.default_rng(0).integers(classes, size=rows)
    return Problem(
        f"cross_entropy {rows} x {classes}",
        lambda x: losses.cross_entropy(x, labels),
        [(rows, classes)],
        lambda x: F.cross_entropy(x, torch.from_numpy(labels)),
    )


PROBLEMS = [
    dense_layer(8, 4, 4),
    dense_layer(32, 32, 32),
    dense_layer(16, 1024, 1024),
    dense_layer(1000, 333, 777),
    dense_layer(20000, 24, 40),
    dense_layer(4096, 1000, 1),
    dense_layer(512, 768, 3072),
    dense_layer(1, 768, 3072, backward=False),
    attention(64, 16, 16, 4, 32, False),
    attention(8, 197, 197, 6, 64, False),
    attention(8, 256, 256, 4, 32, True),
    attention(1, 2048, 2048, 4, 128, True),
    attention(1, 1, 512, 12, 64, False),
    recurrent("lstm", 1, 200, 128),
    recurrent("lstm", 20, 35, 200),
    recurrent("lstm", 64, 16, 512),
    recurrent("gru", 32, 64, 256),
    layer_norm(4096, 50),
    layer_norm(1024, 768),
    cross_entropy(128, 10),
    cross_entropy(256, 50257),
]


def arrays(shapes: Shapes) -> list[np.ndarray]:
    normal = np.random.default_rng(0).standard_normal
    return [normal(shape, np.float32) / math.sqrt(shape[-1]) for shape in shapes]


def in_jax(problem: Problem) -> Case:
    def both_passes(dy: jax.Array, *inputs: jax.Array) -> Any:
        y, pull_back = jax.vjp(problem.ours, *inputs)
        return y, pull_back(dy) if problem.backward else None

    inputs = arrays(problem.shapes)
    inputs = jax.device_put([np.ones(jax.eval_shape(problem.ours, *inputs).shape, "f"), *inputs])
    step = jax.jit(both_passes).lower(*inputs).compile()
    return Case(lambda: step(*inputs), jax.block_until_ready)


def in_torch(problem: Problem) -> Case:
    numbered = enumerate(arrays(problem.shapes))
    inputs = [torch.from_numpy(x.T.copy() if i in problem.weights else x) for i, x in numbered]
    if not problem.backward:
        return Case(lambda: problem.theirs(*inputs))
    dy = torch.ones_like(problem.theirs(*(x.requires_grad_() for x in inputs)))
    return Case(lambda: torch.autograd.grad(problem.theirs(*inputs), inputs, dy))


def build(framework: str, name: str) -> Case:
    torch.set_flush_denormal(True)
    problem = next(problem for problem in PROBLEMS if problem.name == name)
    return in_torch(problem) if framework == "torch" else in_jax(problem)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sequence_ops", description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the problems' names")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=0.1, help="length of a turn")
    options = parser.parse_args()
    names = [p.name for p in PROBLEMS if any(part in p.name for part in options.only)]
    if not names or options.rounds < 1:
        parser.error("there is nothing to time")

    factory, on_cpu = "benchmarks.sequence_ops:build", {"JAX_PLATFORMS": "cpu"}
    contenders = {
        OURS: Contender(factory, {"framework": "jax"}, on_cpu),
        "torch": Contender(factory, {"framework": "torch"}),
        "xla": Contender(factory, {"framework": "jax"}, on_cpu | {"FLUXLET_NATIVE": "0"}),
    }
    print("Times in ms. Problems of one row or one query run forward only.")
    print(f"{'':46}{''.join(f'{name:>10}' for name in contenders)}{'lead':>7}")
    cases = [{"name": name} for name in names]
    timed = compare_each(contenders, cases, rounds=options.rounds, seconds=options.seconds)
    for name, results in zip(names, timed, strict=True):
        times = "".join(f"{result['step_ms']:10.3f}" for result in results.values())
        print(f"{name:46}{times}{lead(results)[1]:6.2f}x", flush=True)


if __name__ == "__main__":
    main()

"""Measures what Fluxlet's Python costs: walks over large trees, and a step on many small arrays."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from benchmarks.worker import Case

WIDTH, BATCH, RATE = 8, 4, 0.01

WALKS: dict[str, Callable[[Any], Any]] = {
    "params": fl.params,
    "state": fl.state,
    "fmap": lambda model: fl.fmap(lambda array: array, model),
    "cpu": fl.cpu,
    "print": repr,
}


class Layer(fl.Module):
    """Not `nn.Dense`, whose kernels would make the two steps differ in more than their Python."""

    def __init__(self) -> None:
        self.weight = fl.Param(fl.nn.init.glorot_uniform((WIDTH, WIDTH)))
        self.bias = fl.Param(np.zeros(WIDTH))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(x @ self.weight + self.bias)


def stack(layers: int) -> fl.nn.Chain:
    return fl.nn.Chain(*(Layer() for _ in range(layers)))


def with_fluxlet(model: fl.nn.Chain, x: jax.Array) -> Case:
    @fl.jit
    def step(model: fl.nn.Chain, x: jax.Array) -> jax.Array:
        loss, grads = fl.value_and_gradient(lambda model: jnp.mean(model(x) ** 2), model)
        for param in grads.params:
            param.set_value(param - RATE * grads[param])
        return loss

    return Case(lambda: step(model, x), jax.block_until_ready)


def by_hand(model: fl.nn.Chain, x: jax.Array) -> Case:
    weights = [jnp.copy(param.value) for param in fl.params(model)]

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight, bias in zip(weights[::2], weights[1::2], strict=True):
            x = jnp.tanh(x @ weight + bias)
        return jnp.mean(x**2)

    def update(weights: list[jax.Array], x: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        value, grads = jax.value_and_grad(loss)(weights, x)
        return [weight - RATE * g for weight, g in zip(weights, grads, strict=True)], value

    compiled = jax.jit(update, donate_argnums=0)

    def step() -> jax.Array:
        nonlocal weights
        weights, value = compiled(weights, x)
        return value

    return Case(step, jax.block_until_ready)


def time_walks(sizes: list[int]) -> None:
    print("Microseconds a layer. Linear time shows as equal rows.")
    print(f"{'layers':>7}", *(f"{name:>8}" for name in WALKS))
    for layers in sizes:
        model = stack(layers)
        best = (min(timeit.repeat(partial(f, model), number=1, repeat=3)) for f in WALKS.values())
        print(f"{layers:7}", *(f"{seconds / layers * 1e6:8.1f}" for seconds in best), flush=True)


def time_steps(arrays: int, rounds: int) -> None:
    model = stack(arrays // 2)
    x = jnp.asarray(np.random.default_rng(0).standard_normal((BATCH, WIDTH), np.float32))
    cases = {"jax.jit": by_hand(model, x), "fl.jit": with_fluxlet(model, x)}
    np.testing.assert_allclose(*(case.step() for case in cases.values()), rtol=1e-3)
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            samples[name] += case.sample(0.15)
    theirs, ours = (statistics.median(times) * 1e6 for times in samples.values())
    print(
        f"A step on {arrays} arrays: fl.jit {ours:.1f} us, a donating jax.jit {theirs:.1f} us, "
        f"ratio {ours / theirs:.2f}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trees", description=__doc__)
    parser.add_argument("--layers", nargs="*", type=int, default=[1000, 10000])
    parser.add_argument("--arrays", nargs="*", type=int, default=[200])
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args(argv)
    time_walks(options.layers)
    for arrays in options.arrays:
        time_steps(arrays, options.rounds)


if __name__ == "__main__":
    main()

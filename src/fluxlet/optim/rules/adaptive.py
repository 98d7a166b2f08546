"""Rules that divide each entry's step by the size of its past gradients, uncorrected for bias."""

from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
from jax import Array

from fluxlet.optim.rules.base import Rate, Rule, State, Step, average, filled, squared
from fluxlet.optim.rules.validation import Betas, Fraction, NonNegative


@dataclass(frozen=True)
class RMSProp(Rule):
    """`update = lr * g / (sqrt(v) + eps)`, where `v` averages `g²` with decay `rho`.

    With `centered`, the square of the averaged gradient is taken from `v` first.
    """

    lr: Rate = 0.001
    _: KW_ONLY
    rho: Fraction = 0.9
    eps: NonNegative = 1e-8
    centered: bool = False

    def init(self, x: Array) -> State:
        return filled(x), filled(x) if self.centered else None

    def apply(self, state: State, x: Array, g: Array) -> Step:
        v, m = state
        variance = v = average(v, squared(g), self.rho)
        if self.centered:
            m = average(m, g, self.rho)
            # Under a steady gradient, rounding can leave the difference just below zero.
            variance = jnp.maximum(v - squared(m), 0)
        return (v, m), self.lr * g / (jnp.sqrt(variance) + self.eps)


@dataclass(frozen=True)
class AdaGrad(Rule):
    """`update = lr * g / (sqrt(s) + eps)`, where `s` sums `g²`, starting from `eps`."""

    lr: Rate = 0.1
    _: KW_ONLY
    eps: NonNegative = 1e-8

    def init(self, x: Array) -> State:
        return filled(x, self.eps)

    def apply(self, state: State, x: Array, g: Array) -> Step:
        total = state + squared(g)
        return total, self.lr * g / (jnp.sqrt(total) + self.eps)


@dataclass(frozen=True)
class AdaDelta(Rule):
    """`update = g * sqrt(d + eps) / sqrt(v + eps)`: `v` averages `g²`, and `d` past updates'
    squares. It has no rate; chain `Descent` after it for one.
    """

    rho: Fraction = 0.9
    _: KW_ONLY
    eps: NonNegative = 1e-8

    def init(self, x: Array) -> State:
        return filled(x), filled(x)

    def apply(self, state: State, x: Array, g: Array) -> Step:
        v, d = state
        v = average(v, squared(g), self.rho)
        update = g * jnp.sqrt(d + self.eps) / jnp.sqrt(v + self.eps)
        return (v, average(d, squared(update), self.rho)), update


@dataclass(frozen=True)
class AMSGrad(Rule):
    """Adam's moments with the largest `v` so far: `update = lr * m / (sqrt(max v) + eps)`.

    Unlike PyTorch's, it has no bias correction, and its moments start at `eps`.
    """

    lr: Rate = 0.001
    _: KW_ONLY
    betas: Betas = (0.9, 0.999)
    eps: NonNegative = 1e-8

    def init(self, x: Array) -> State:
        return tuple(filled(x, self.eps) for _ in range(3))

    def apply(self, state: State, x: Array, g: Array) -> Step:
        m, v, largest = state
        m, v = average(m, g, self.betas[0]), average(v, squared(g), self.betas[1])
        largest = jnp.maximum(largest, v)
        return (m, v, largest), self.lr * m / (jnp.sqrt(largest) + self.eps)

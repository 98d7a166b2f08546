"""Rules that follow the gradient, or its sign, at one rate for all entries."""

from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
from jax import Array

from fluxlet.optim.rules.base import Rate, Rule, State, Step, average, filled
from fluxlet.optim.rules.validation import Betas, Bounds, Etas, Fraction


@dataclass(frozen=True)
class Descent(Rule):
    """Plain gradient descent: `update = lr * g`."""

    lr: Rate = 0.1

    def apply(self, state: State, x: Array, g: Array) -> Step:
        return state, self.lr * g


@dataclass(frozen=True)
class Momentum(Rule):
    """Descent with momentum: `update = velocity = rho * velocity + lr * g`.

    The rate is inside the velocity, so a change of `lr` takes hold gradually. At a constant rate
    this is PyTorch's `SGD(momentum=rho)`.
    """

    lr: Rate = 0.01
    _: KW_ONLY
    rho: Fraction = 0.9

    def init(self, x: Array) -> State:
        return filled(x)

    def apply(self, state: State, x: Array, g: Array) -> Step:
        velocity = self.rho * state + self.lr * g
        return velocity, velocity


@dataclass(frozen=True)
class Nesterov(Momentum):
    """`Momentum` that looks one step ahead: `update = rho * velocity + lr * g`."""

    lr: Rate = 0.001

    def apply(self, state: State, x: Array, g: Array) -> Step:
        velocity, _ = super().apply(state, x, g)
        return velocity, self.rho * velocity + self.lr * g


@dataclass(frozen=True)
class Rprop(Rule):
    """Resilient backpropagation, for full-batch training: each entry has its own step size.

    A size is multiplied by `etas[1]` while the gradient keeps its sign and by `etas[0]` when it
    flips, within `step_sizes`. `lr` is only the first size, so adjusting it has no effect.
    """

    lr: Rate = 0.001
    _: KW_ONLY
    etas: Etas = (0.5, 1.2)
    step_sizes: Bounds = (1e-6, 50.0)

    def init(self, x: Array) -> State:
        return filled(x), filled(x, self.lr)

    def apply(self, state: State, x: Array, g: Array) -> Step:
        last_sign, size = state
        shrink, grow = self.etas
        agreement = last_sign * jnp.sign(g)
        factor = jnp.where(agreement > 0, grow, jnp.where(agreement < 0, shrink, 1))
        size = jnp.clip(size * factor, *self.step_sizes)
        sign = jnp.where(agreement < 0, 0, jnp.sign(g))
        return (sign, size), size * sign


@dataclass(frozen=True)
class Lion(Rule):
    """Evolved sign momentum: `update = lr * sign(b1 * m + (1 - b1) * g)`; `m` decays by `b2`.

    It has no weight decay of its own: chain `WeightDecay` after it.
    """

    lr: Rate = 0.001
    _: KW_ONLY
    betas: Betas = (0.9, 0.999)

    def init(self, x: Array) -> State:
        return filled(x)

    def apply(self, state: State, x: Array, g: Array) -> Step:
        b1, b2 = self.betas
        return average(state, g, b2), self.lr * jnp.sign(average(state, g, b1))

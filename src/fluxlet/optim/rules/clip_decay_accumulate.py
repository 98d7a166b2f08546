"""Rules that change a gradient on its way to another rule."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
from jax import Array

from fluxlet._jax_internals import Tracer
from fluxlet.optim.rules.base import Rule, State, Step
from fluxlet.optim.rules.validation import Count, NonNegative, Positive


@dataclass(frozen=True)
class WeightDecay(Rule):
    """Adds `decay * x`: an L2 penalty before another rule, decoupled decay after it."""

    decay: NonNegative = 5e-4

    def apply(self, state: State, x: Array, g: Array) -> Step:
        return state, g + self.decay * x


@dataclass(frozen=True)
class SignDecay(Rule):
    """Adds `decay * sign(x)`: an L1 penalty."""

    decay: NonNegative = 1e-3

    def apply(self, state: State, x: Array, g: Array) -> Step:
        return state, g + self.decay * jnp.sign(x)


@dataclass(frozen=True)
class ClipGrad(Rule):
    """Limits every entry to `[-delta, delta]`."""

    delta: Positive = 10.0

    def apply(self, state: State, x: Array, g: Array) -> Step:
        return state, jnp.clip(g, -self.delta, self.delta)


@dataclass(frozen=True)
class ClipNorm(Rule):
    """Scales each array on its own, so that its `p`-norm is at most `max_norm`.

    A norm that is not finite raises `ValueError` in an eager update, which then changes nothing.
    A compiled step never raises: a `Trainer` skips it.
    """

    max_norm: Positive = 10.0
    _: KW_ONLY
    p: Positive = 2.0

    def apply(self, state: State, x: Array, g: Array) -> Step:
        norm = p_norm(g, self.p)
        if not isinstance(norm, Tracer) and not jnp.isfinite(norm):
            raise ValueError(f"ClipNorm cannot scale a gradient whose norm is {norm}")
        return state, g * shrinkage(norm, self.max_norm)


@dataclass(frozen=True)
class ClipGlobalNorm(Rule):
    """Scales all gradients by one factor, so that their joint 2-norm is at most `max_norm`.

    Frozen Params take no part. Inside `Groups`, the norm is that of the group. A norm that is not
    finite is treated as by `ClipNorm`.
    """

    max_norm: Positive

    def apply(self, state: State, x: Array, g: Array) -> Step:
        raise TypeError("ClipGlobalNorm acts on all arrays together: run it through optim.setup")


@dataclass(frozen=True)
class AccumGrad(Rule):
    """Passes on the mean of every `n` gradients. In between, the rules after it do not run.

    Put it first in a `Chain`, so that clipping and decay act once, on the mean. A `Trainer`
    weights each gradient by its batch's count of labels, or else of rows.
    """

    n: Count

    def apply(self, state: State, x: Array, g: Array) -> Step:
        raise TypeError("AccumGrad holds back the rules after it: run it through optim.setup")


def shrinkage(norm: Array, max_norm: Array | float) -> Array:
    """The factor that brings `norm` down to `max_norm`, or 1."""
    return jnp.where(norm <= max_norm, 1, max_norm / norm)


def p_norm(g: Array, p: float) -> Array:
    """The `p`-norm of all the entries of `g`."""
    magnitudes = jnp.abs(g)
    largest = jnp.max(magnitudes, initial=0)
    # Dividing by the largest entry keeps the powers of an exploding gradient in range.
    scaled = magnitudes / jnp.where(largest == 0, 1, largest)
    # Powers are slow, so the usual norm has a branch of its own. At p = inf the root is 1.
    return largest * jax.lax.cond(
        p == 2, lambda: jnp.sqrt(jnp.sum(scaled * scaled)), lambda: jnp.sum(scaled**p) ** (1 / p)
    )

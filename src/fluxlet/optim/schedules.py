"""Learning rates that change as training goes on.

A schedule maps the number of updates made so far, from 0, to a rate. It is evaluated on the
device, inside the compiled step. Any function of a count that is written with `jax.numpy` is one.

```pycon
>>> rate = optim.schedules.warmup(optim.schedules.cosine(1.0, 100), 4)
>>> [round(float(rate(count)), 3) for count in (0, 2, 4, 54, 104, 999)]
[0.0, 0.5, 1.0, 0.5, 0.0, 0.0]

```
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fluxlet.optim.rules.validation import (
    COUNT,
    NON_NEGATIVE,
    Count,
    Fraction,
    NonNegative,
    check_fields,
)

__all__ = ["constant", "cosine", "exponential", "join", "one_cycle", "step", "warmup"]


Function = Callable[[Array], ArrayLike]
"""Any schedule: from a count of updates to a rate."""


class Schedule:
    """The base of the schedules here: values that print, compare and save as they were written."""

    def __post_init__(self) -> None:
        check_fields(self)

    def __call__(self, count: ArrayLike) -> Array:
        """The rate for the update that follows `count` earlier ones."""
        return self._at(jnp.asarray(count, jnp.result_type(count, jnp.float32)))

    def _at(self, count: Array) -> Array:
        raise NotImplementedError


def rate_at(rate: float | Function, count: Array) -> Array:
    """`rate`, a number or any schedule, at the floating-point `count`, in that dtype."""
    if isinstance(rate, Schedule):
        return rate(count)
    return jnp.asarray(rate(count.astype(jnp.int32)) if callable(rate) else rate, count.dtype)


def _half_cosine(start: float, end: float, count: Array, steps: float) -> Array:
    return end + (start - end) * (1 + jnp.cos(jnp.pi * jnp.clip(count / steps, 0, 1))) / 2


def _check_rate(rate: float | Function, name: str) -> None:
    if not callable(rate):
        NON_NEGATIVE.check(rate, name)


@dataclass(frozen=True)
class constant(Schedule):
    """`lr`, always."""

    lr: NonNegative

    def _at(self, count: Array) -> Array:
        return jnp.full_like(count, self.lr)


@dataclass(frozen=True)
class step(Schedule):
    """`lr`, multiplied by `factor` after each `every` updates."""

    lr: NonNegative
    every: Count
    factor: NonNegative = 0.1

    def _at(self, count: Array) -> Array:
        return self.lr * float(self.factor) ** (count // self.every)


@dataclass(frozen=True)
class exponential(Schedule):
    """`lr * factor ** (count / every)`: a smooth decay, by `factor` in `every` updates."""

    lr: NonNegative
    factor: NonNegative
    every: Count = 1

    def _at(self, count: Array) -> Array:
        return self.lr * float(self.factor) ** (count / self.every)


@dataclass(frozen=True)
class cosine(Schedule):
    """Half a cosine from `lr` down to `final` over `steps` updates, and `final` from then on."""

    lr: NonNegative
    steps: Count
    final: NonNegative = 0.0

    def _at(self, count: Array) -> Array:
        return _half_cosine(self.lr, self.final, count, self.steps)


@dataclass(frozen=True)
class warmup(Schedule):
    """A straight line from `start` over `steps` updates, and then `lr`.

    `lr` is a number or a schedule, which begins at its own count of 0 when the line reaches it.
    """

    lr: float | Function
    steps: Count
    start: NonNegative = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_rate(self.lr, "warmup's lr")

    def _at(self, count: Array) -> Array:
        rate = rate_at(self.lr, jnp.maximum(count - self.steps, 0))
        rising = self.start + (rate - self.start) * count / self.steps
        return jnp.where(count < self.steps, rising, rate)


@dataclass(frozen=True)
class one_cycle(Schedule):
    """Up to `lr` and down again over `steps` updates, as PyTorch's `OneCycleLR` sets the rate.

    The first `rise` of the steps climb from `lr * start_factor`, and the rest fall to
    `lr * final_factor`, each along half a cosine.
    """

    lr: NonNegative
    steps: Count
    _: KW_ONLY
    rise: Fraction = 0.3
    start_factor: NonNegative = 0.04
    final_factor: NonNegative = 4e-6

    def _at(self, count: Array) -> Array:
        peak = max(self.rise * self.steps - 1, 0)
        up = _half_cosine(self.lr * self.start_factor, self.lr, count, peak or 1)
        fall = (self.steps - 1 - peak) or 1
        down = _half_cosine(self.lr, self.lr * self.final_factor, count - peak, fall)
        return jnp.where(count < peak, up, down)


@dataclass(frozen=True)
class join(Schedule):
    """Each of `schedules` in turn, changing at the counts in `boundaries`.

    Each begins at its own count of 0. A number stands for a constant.
    """

    schedules: Sequence[float | Function]
    boundaries: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedules", tuple(self.schedules))
        object.__setattr__(self, "boundaries", tuple(self.boundaries))
        for schedule in self.schedules:
            _check_rate(schedule, "each of join's schedules")
        for boundary in self.boundaries:
            COUNT.check(boundary, "each of join's boundaries")
        ascending = all(a < b for a, b in pairwise(self.boundaries))
        if len(self.boundaries) != len(self.schedules) - 1 or not ascending:
            raise ValueError(
                "join needs one boundary fewer than it has schedules, in ascending order; got "
                f"{len(self.schedules)} schedules and the boundaries {self.boundaries}"
            )

    def _at(self, count: Array) -> Array:
        rate = rate_at(self.schedules[0], count)
        for schedule, start in zip(self.schedules[1:], self.boundaries, strict=True):
            rate = jnp.where(count < start, rate, rate_at(schedule, jnp.maximum(count - start, 0)))
        return rate

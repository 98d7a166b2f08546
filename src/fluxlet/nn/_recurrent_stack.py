"""Recurrent layers on top of each other, in one direction or in both."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import as_array

Level = Callable[[Any, Any], tuple[jax.Array, Any]]
"""From an input and a first state, or None, to every step's output and the last state."""


def through_levels(
    levels: Sequence[Level], between: Callable[[Any], Any], x: Any, states: Sequence[Any]
) -> tuple[jax.Array, Any]:
    """The top level's outputs, and the last states of all, stacked along a new first axis."""
    last = []
    for depth, (level, state) in enumerate(zip(levels, states, strict=True)):
        x, state = level(between(x) if depth else x, state)
        last.append(state)
    return x, jax.tree.map(lambda *parts: jnp.stack(parts), *last)


def by_level(state: Any, depth: int) -> list[Any]:
    """One array of a stack's state, as one for each level."""
    if state is None:
        return [None] * depth
    state = as_array(state)
    # With fewer axes, a state for each example could pass for one for each level.
    if state.ndim != 3 or len(state) != depth:
        raise ValueError(
            f"Expected a state of shape ({depth}, N, features), with a row for each of {depth} "
            f"layers; got {state.shape}."
        )
    return list(state)

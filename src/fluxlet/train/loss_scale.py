"""Keeping float16 gradients in range."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.core import Buffer, as_array


class LossScale:
    """The factor that lifts float16 gradients clear of underflow.

    It halves when they overflow, and doubles after 2,000 steps on which they did not.
    """

    # The first is the largest power of two that float16 holds.
    FIRST, LEAST, MOST, STEPS_TO_GROW = 2.0**15, 2.0**-14, 2.0**24, 2000

    def __init__(self) -> None:
        self.state = Buffer(np.array([self.FIRST, 0], np.float32))

    @property
    def factor(self) -> Array:
        """The factor for the next step."""
        return as_array(self.state)[0]

    def adapt(self, loss: Array, finite: Array) -> None:
        """Inside the step: learn from it. A loss that is not finite says nothing about scale."""
        factor, good = jnp.unstack(old := as_array(self.state))
        grow = good + 1 >= self.STEPS_TO_GROW
        factor = jnp.clip(factor * jnp.where(finite, 1 + grow, 0.5), self.LEAST, self.MOST)
        new = jnp.stack([factor, jnp.where(finite & ~grow, good + 1, 0)])
        self.state.set_value(jnp.where(jnp.isfinite(loss), new, old))

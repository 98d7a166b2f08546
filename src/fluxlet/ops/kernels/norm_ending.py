"""What BatchNorm's and GroupNorm's kernels do after the norm: a residual sum, then an activation.

With both, they give their result twice. The second is for the next block's residual sum, so that
the backward kernel gets the two gradients apart and adds them as it reads them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fluxlet.ops.activations import Activation, relu
from fluxlet.ops.dtypes import widened

Array = jax.Array


def finished(normed: Array, residual: Array | None, activation: Activation | None) -> Array:
    """The definition, in the precision of `normed`."""
    y = normed if residual is None else normed + residual.astype(normed.dtype)
    return activation(y) if activation else y


def results_and_witness(
    y: Array, residual: Array | None, activation: Activation | None
) -> tuple[tuple[Array, ...], Array | None]:
    """The outputs, and the array from which the backward pass finds the slope behind a residual."""
    if residual is None or activation is None:
        return (y,), None
    # A ReLU's output is kept for the next layer anyway.
    return (y, y), y if activation is relu else residual


class Upstream(NamedTuple):
    """The last arguments of a backward kernel, as `Upstream` in native/norm reads them."""

    dy: Array
    more_dy: Array | None
    witness: Array | None

    @classmethod
    def of(cls, cotangents: tuple[Array | None, ...], witness: Array | None) -> "Upstream":
        dy, *more = (cotangent for cotangent in cotangents if cotangent is not None)
        return cls(dy, more[0] if more else None, witness)

    def passed(self, normed: Array, activation: Activation | None) -> Array:
        """The gradient of the activation's input, in plain JAX."""
        dy = widened(self.dy) if self.more_dy is None else widened(self.dy) + widened(self.more_dy)
        if activation is relu:
            return jnp.where((normed if self.witness is None else self.witness) <= 0, 0, dy)
        if activation is None:
            return dy
        _, pull_back = jax.vjp(activation, finished(normed, self.witness, None))
        return pull_back(dy.astype(normed.dtype))[0]

    def with_passed(self, outputs: tuple, passed: Array) -> tuple:
        """A kernel's outputs, and after them the residual's gradient if there is a witness."""
        return outputs if self.witness is None else (*outputs, passed)

    def outline(self, x: Array) -> tuple[Array, ...]:
        """Arrays like a backward kernel's outputs: the gradients of weight, bias and x first."""
        return self.with_passed((per_channel_zeros(x), per_channel_zeros(x), x), x)

    def residual_gradient(self, passed: Sequence[Array]) -> Array:
        """From what `with_passed` added to the outputs."""
        return passed[0] if passed else self.dy


def per_channel_zeros(x: Array) -> Array:
    return jax.lax.full_like(widened(x), 0, shape=x.shape[-1:])

"""Muon: momentum, orthogonalised."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fluxlet.optim.rules.adam import BiasCorrected, Correction
from fluxlet.optim.rules.base import State, Step, average, filled
from fluxlet.optim.rules.validation import Count, Fraction, NonNegative

# The quintic of Muon's authors: steep at zero, it takes singular values to about 1 in five steps.
_QUINTIC = (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True, kw_only=True)
class Muon(BiasCorrected):
    """Momentum whose singular values are all brought near 1, by `ns_steps` Newton-Schulz steps.

    That serves 2-D weights, with momentum `beta` and decoupled `weight_decay`. Every other array
    takes Adam's step, with `betas` and no decay. Use `Groups` to give an embedding or the last
    layer another rule. The results are those of `optax.contrib.muon`.
    """

    beta: Fraction = 0.95
    weight_decay: NonNegative = 0.0
    ns_steps: Count = 5
    nesterov: bool = True

    def _moments(self, x: Array) -> State:
        # A matrix corrects for `beta`, which the shared table knows nothing of.
        return (filled(x), np.zeros((), x.dtype)) if x.ndim == 2 else super()._moments(x)

    def _update(self, moments: State, x: Array, g: Array, correction: Correction) -> Step:
        if x.ndim == 2:
            return self._matrix_update(moments, x, g)
        m, v = self._averages(moments, g)
        direction = self._direction(m, g, self.betas[0], correction.first)
        return (m, v), self.lr * direction / (jnp.sqrt(v / correction.second) + self.eps)

    def _matrix_update(self, moments: State, x: Array, g: Array) -> Step:
        m, correction = average(moments[0], g, self.beta), 1 - self.beta + self.beta * moments[1]
        direction = self._orthogonalised(self._direction(m, g, self.beta, correction))
        fan_in, fan_out = x.shape
        scale = max(1, fan_out / max(fan_in, 1)) ** 0.5
        return (m, correction), self.lr * (scale * direction + self.weight_decay * x)

    def _direction(self, m: Array, g: Array, beta: float, correction: Array) -> Array:
        return self._looked_ahead(m, g, beta, correction) if self.nesterov else m / correction

    def _orthogonalised(self, matrix: Array) -> Array:
        if matrix.shape[0] > matrix.shape[1]:
            return self._orthogonalised(matrix.T).T  # The smaller Gram matrix is cheaper.
        normalised = matrix / (jnp.linalg.norm(matrix) + self.eps)
        return jax.lax.fori_loop(0, self.ns_steps, _newton_schulz, normalised)


def _newton_schulz(_: Array, matrix: Array) -> Array:
    a, b, c = _QUINTIC
    gram = matrix @ matrix.T.conj()
    return a * matrix + (b * gram + c * gram @ gram) @ matrix

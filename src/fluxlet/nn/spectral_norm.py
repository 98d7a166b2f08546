"""A weight divided by its largest singular value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import checked_size
from fluxlet.core import Buffer, as_array, numpy_rng, uses_batch_statistics
from fluxlet.nn._derived_weight import DerivedWeight
from fluxlet.nn._layer import Layer, Parts
from fluxlet.nn.convolution import Conv, ConvTranspose
from fluxlet.nn.embedding import Embedding
from fluxlet.ops.dtypes import widened
from fluxlet.ops.normalize import normalize

# As in PyTorch.
_FIRST_ITERATIONS = 15
_DEFAULTS = {"name": "weight", "n_power_iterations": 1, "eps": 1e-12}


class SpectralNorm(DerivedWeight):
    """Calls `layer` with its weight divided by an estimate of the largest singular value.

    The weight, in the attribute `name`, counts as a matrix with a row for each output. The Buffers
    `u` and `v` estimate its singular vectors, in PyTorch's order. Each call in training improves
    them by `n_power_iterations` steps; in testing, or when frozen, they hold.

    >>> layer = nn.SpectralNorm(nn.Dense(2, 2, init=np.diag([8.0, 2.0])))
    >>> np.round(np.asarray(layer(np.ones((1, 2)))), 3).tolist()
    [[1.0, 0.25]]
    """

    def __init__(
        self, layer: Any, name: str = "weight", *, n_power_iterations: int = 1, eps: float = 1e-12
    ) -> None:
        self.n_power_iterations = checked_size(self, "n_power_iterations", n_power_iterations)
        self.eps = eps
        self._wrap(layer, name)

    def _measure(self) -> None:
        weight = self._checked_param()
        # On the host, so that building a model compiles nothing.
        values = np.asarray(weight.value, np.float64)
        if values.ndim < 2 or not values.any():
            raise ValueError(
                "SpectralNorm expects a weight of two or more axes that is not all zeros; "
                f"got one of shape {values.shape} with {np.count_nonzero(values)} other entries."
            )
        matrix = _as_matrix(self.layer, values)
        v = numpy_rng().standard_normal(matrix.shape[1])
        for _ in range(_FIRST_ITERATIONS):
            u = _unit(matrix @ v)
            v = _unit(u @ matrix)
        dtype = jnp.promote_types(weight.dtype, np.float32)
        self.u, self.v = (Buffer(as_array(x, dtype), full_precision=True) for x in (u, v))

    def _parts(self) -> Parts:
        changed = (name for name, default in _DEFAULTS.items() if vars(self)[name] != default)
        return [(None, self.layer), *((name, vars(self)[name]) for name in changed)]

    def _weight(self) -> jax.Array:
        weight = as_array(getattr(self.layer, self.name))
        wide = widened(weight)
        matrix = _as_matrix(self.layer, wide)
        if uses_batch_statistics(self):
            self._iterate(jax.lax.stop_gradient(matrix))
        u, v = (as_array(buffer, wide.dtype) for buffer in (self.u, self.v))
        return (wide / _product(u, _product(matrix, v))).astype(weight.dtype)

    def _iterate(self, matrix: jax.Array) -> None:
        v = as_array(self.v, matrix.dtype)
        for _ in range(self.n_power_iterations):
            u = normalize(_product(matrix, v), eps=self.eps)
            v = normalize(_product(u, matrix), eps=self.eps)
        self.u.set_value(u.astype(self.u.dtype))
        self.v.set_value(v.astype(self.v.dtype))


def _as_matrix(layer: object, weight: Any) -> Any:
    """The very matrix that PyTorch makes of the weight, so that `u` and `v` load unchanged."""
    if isinstance(layer, Conv | ConvTranspose):
        rank = weight.ndim - 2
        groups = layer.groups if isinstance(layer, ConvTranspose) else 1
        weight = weight[(slice(None, None, -1),) * rank] if layer.flip else weight
        grouped = weight.reshape(*weight.shape[:-1], groups, -1)
        weight = grouped.transpose(rank + 2, rank + 1, rank, *range(rank))
    elif weight.ndim > 2 or _is_stored_turned(layer):
        weight = weight.transpose(weight.ndim - 1, *range(weight.ndim - 1))
    return weight.reshape(len(weight), -1)


def _is_stored_turned(layer: object) -> bool:
    """Whether its matrix is the transpose of PyTorch's. A table's or a user's own is not."""
    return isinstance(layer, Layer) and not isinstance(layer, Embedding)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)

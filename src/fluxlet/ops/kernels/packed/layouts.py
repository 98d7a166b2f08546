"""The orders in which the CPU's products read their weights, as in native/packed/packed.h."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.ops.kernels.cpu import library

# `kLanes` and `kPanel` in the C++, whose kernels refuse weights of any other shape.
_LANES = {"avx512": 16, "avx2": 8, "neon": 4, "baseline": 4}
_PANEL = {"avx512": 64, "avx2": 16, "neon": 16, "baseline": 8}


@dataclasses.dataclass(frozen=True)
class Panels:
    """Float32 columns, `width` at a time."""

    width: int = dataclasses.field(default_factory=lambda: _PANEL[str(library.status().isa)])

    def pack(self, w: jax.Array) -> jax.Array:
        matrix = _padded(w.astype(jnp.float32), 1, self.width)
        return matrix.reshape(len(matrix), -1, self.width).swapaxes(0, 1)

    def unpack(self, packed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return _trimmed(jax.lax.collapse(packed.swapaxes(0, 1), 1), shape)


@dataclasses.dataclass(frozen=True)
class Strips:
    """Squares of bfloat16, in which each lane of a vector holds two neighbours along the depth."""

    lanes: int = dataclasses.field(default_factory=lambda: _LANES[str(library.status().isa)])

    def pack(self, w: jax.Array) -> jax.Array:
        lanes, side = self.lanes, 2 * self.lanes
        matrix = _padded(w.astype(jnp.bfloat16), side, side)
        squares = matrix.reshape(len(matrix) // side, lanes, 2, -1, 2, lanes)
        return squares.transpose(3, 0, 4, 1, 5, 2)

    def unpack(self, packed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        squares = packed.transpose(1, 3, 5, 0, 2, 4)
        return _trimmed(squares.reshape(math.prod(squares.shape[:3]), -1), shape)


@dataclasses.dataclass(frozen=True)
class Points:
    """A 3x3 filter at the 36 points of Winograd's F(4x4, 3x3), in float32."""

    lanes: int = dataclasses.field(default_factory=lambda: _LANES[str(library.status().isa)])

    def pack(self, w: jax.Array) -> jax.Array:
        points = _padded(_along_both_axes(_to_points(), w.astype(jnp.float32)), 1, self.lanes)
        return points.reshape(36, w.shape[-2], -1, self.lanes).swapaxes(1, 2)

    def unpack(self, packed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        points = packed.swapaxes(1, 2).reshape(6, 6, shape[-2], -1)[..., : shape[-1]]
        return _along_both_axes(np.linalg.pinv(_to_points()), points)


Layout = Panels | Strips | Points


def _padded(w: jax.Array, rows: int, columns: int) -> jax.Array:
    """`w` as a matrix, with zeros up to multiples of those sizes."""
    matrix = w.reshape(-1, w.shape[-1])
    return jnp.pad(matrix, ((0, -len(matrix) % rows), (0, -w.shape[-1] % columns)))


def _trimmed(matrix: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return matrix[: math.prod(shape[:-1]), : shape[-1]].reshape(shape)


def _to_points() -> np.ndarray:
    """The matrix of `from_filter` in native/conv/winograd_points.h."""
    finite = np.array([0, 0.625, -0.625, 1.5, -1.5])
    divisors = (finite[:, None] - finite + np.eye(5)).prod(1)
    return np.vstack([finite[:, None] ** np.arange(3) / divisors[:, None], [0, 0, 1]])


def _along_both_axes(matrix: np.ndarray, w: jax.Array) -> jax.Array:
    factors = matrix.astype(np.float32)
    return jnp.einsum("ah,bw,hwio->abio", factors, factors, w, precision="highest")

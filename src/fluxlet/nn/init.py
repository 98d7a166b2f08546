"""Initialisers, each called as `f(shape, **options)`.

A shape is `(in, out)` or `(*kernel, in, out)`. Given only options, an initialiser returns another
one, ready for a layer's `init=`:

>>> nn.Dense(4, 2, init=nn.init.kaiming_normal(gain=1.0)).weight.shape
(4, 2)

The numbers are float32 and follow `fl.seed`. They are drawn on the host, so building a model
compiles nothing.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fluxlet.core import numpy_rng
from fluxlet.core.types import Shape

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "identity",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "normal",
    "ones",
    "orthogonal",
    "sparse",
    "truncated_normal",
    "zeros",
]

_RELU_GAIN = math.sqrt(2)


def _initialiser(draw: Callable[..., np.ndarray]) -> Callable[..., Any]:
    @functools.wraps(draw)
    def initialise(shape: Any = None, **options: Any) -> Any:
        if shape is None:
            return functools.partial(initialise, **options)
        shape = _checked_shape(draw.__name__, shape)
        return jax.device_put(draw(shape, **options).astype(np.float32, copy=False))

    return initialise


def _checked_shape(name: str, shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(size, numbers.Integral) for size in sizes):
        raise TypeError(
            f"{name} expects a shape, then options by keyword; got a {type(shape).__name__}. To "
            f"start a Param afresh, write param.set_value(nn.init.{name}(param.shape))."
        )
    return sizes


def _fans(shape: Shape) -> tuple[int, int]:
    """How many inputs feed an output, and how many outputs an input feeds; at least 1 each."""
    return max(math.prod(shape[:-1]), 1), max(math.prod(shape[:-2] + shape[-1:]), 1)


def _uniform(shape: Shape, std: float) -> np.ndarray:
    values = numpy_rng().random(shape, np.float32)
    values -= 0.5
    values *= std * math.sqrt(12)
    return values


def _normal(shape: Shape, std: float) -> np.ndarray:
    values = numpy_rng().standard_normal(shape, np.float32)
    values *= std
    return values


@_initialiser
def zeros(shape: Shape) -> Any:
    """All 0."""
    return np.zeros(shape, np.float32)


@_initialiser
def ones(shape: Shape) -> Any:
    """All 1."""
    return np.ones(shape, np.float32)


@_initialiser
def normal(shape: Shape, *, mean: float = 0.0, std: float = 1.0) -> Any:
    """Normal numbers."""
    return _normal(shape, std) + mean


@_initialiser
def glorot_uniform(shape: Shape, *, gain: float = 1.0) -> Any:
    """Uniform, with variance `gain**2 * 2 / (fan_in + fan_out)`. Also known as Xavier's."""
    return _uniform(shape, gain * math.sqrt(2 / sum(_fans(shape))))


@_initialiser
def glorot_normal(shape: Shape, *, gain: float = 1.0) -> Any:
    """Normal, with variance `gain**2 * 2 / (fan_in + fan_out)`."""
    return _normal(shape, gain * math.sqrt(2 / sum(_fans(shape))))


@_initialiser
def kaiming_uniform(shape: Shape, *, gain: float = _RELU_GAIN) -> Any:
    """Uniform, with variance `gain**2 / fan_in`. The default gain suits ReLU."""
    return _uniform(shape, gain / math.sqrt(_fans(shape)[0]))


@_initialiser
def kaiming_normal(shape: Shape, *, gain: float = _RELU_GAIN) -> Any:
    """Normal, with variance `gain**2 / fan_in`. The default gain suits ReLU."""
    return _normal(shape, gain / math.sqrt(_fans(shape)[0]))


@_initialiser
def lecun_normal(shape: Shape, *, gain: float = 1.0) -> Any:
    """Normal, with variance `gain**2 / fan_in`. It suits SELU."""
    return _normal(shape, gain / math.sqrt(_fans(shape)[0]))


@_initialiser
def truncated_normal(
    shape: Shape, *, mean: float = 0.0, std: float = 1.0, low: float = -2.0, high: float = 2.0
) -> Any:
    """Normal numbers that lie in `[low, high]`: values, as in PyTorch, not multiples of `std`."""
    from scipy.stats import truncnorm  # JAX depends on SciPy.

    if not (low < high and std > 0):
        raise ValueError(
            f"truncated_normal needs low < high and std > 0; got {low=}, {high=}, {std=}."
        )
    values = _normal(shape, std) + mean
    # Inverting the distribution is slow, so it serves only the draws that fell outside.
    outside = (values < low) | (values > high)
    limits = (low - mean) / std, (high - mean) / std
    values[outside] = truncnorm.rvs(
        *limits, mean, std, size=outside.sum(), random_state=numpy_rng()
    )
    return values


@_initialiser
def orthogonal(shape: Shape, *, gain: float = 1.0) -> Any:
    """As a matrix `(fan_in, out)`, it has orthonormal columns or rows, whichever are fewer."""
    _require_matrix("orthogonal", shape)
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(numpy_rng().standard_normal((max(rows, columns), min(rows, columns))))
    # Without these signs, QR favours some matrices over others.
    q *= gain * np.sign(np.diag(r))
    return (q if rows >= columns else q.T).reshape(shape)


@_initialiser
def sparse(shape: Shape, *, sparsity: float = 0.9, std: float = 0.01) -> Any:
    """Normal, with a share `sparsity` of each input's weights, rounded up, set to 0."""
    _require_matrix("sparse", shape)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparse needs a sparsity in [0, 1]; got {sparsity}.")
    values = _normal(shape, std)
    values[..., : math.ceil(sparsity * shape[-1])] = 0
    return numpy_rng().permuted(values, axis=-1)


@_initialiser
def identity(shape: Shape, *, gain: float = 1.0) -> Any:
    """Makes a dense layer, or an ungrouped convolution with `"same"` padding, change nothing."""
    _require_matrix("identity", shape)
    values = np.zeros(shape, np.float32)
    centre = tuple((size - 1) // 2 for size in shape[:-2])
    values[centre] = gain * np.eye(shape[-2], shape[-1])
    return values


def _require_matrix(name: str, shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError(f"{name} needs a shape (in, out) or (*kernel, in, out); got {shape}.")

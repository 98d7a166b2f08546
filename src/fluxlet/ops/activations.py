"""Activation functions.

Each keeps its input's float type and propagates NaN. Every comparison below is written so that a
NaN, for which it is false, takes the branch that depends on `x`.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import Operation, as_array
from fluxlet.ops.dtypes import as_float, widened

Activation = Callable[..., jax.Array]

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805
SELU_SATURATION = -_SELU_ALPHA * _SELU_SCALE


FUSABLE: dict[str, Activation] = {}
"""The activations that a kernel can apply to its result, by name."""

OPERATIONS: dict[str, Operation] = {}
"""The same, as the rewrite pass finds them in a traced program."""


def _fusable(formula: Activation) -> Activation:
    name = formula.__name__
    operation = OPERATIONS[name] = Operation(name, lambda x: (formula(x),))

    @functools.wraps(formula)
    def activation(x: Any) -> jax.Array:
        return operation(as_array(x))[0]

    FUSABLE[name] = activation
    return activation


def if_fusable(activation: Activation | None) -> Activation | None:
    """`activation` if it is in `FUSABLE`, and otherwise None."""
    return activation if any(activation is each for each in FUSABLE.values()) else None


def activation_name(activation: Activation | None) -> str:
    """What the C++ kernels call a fusable activation, or the lack of one."""
    return "identity" if activation is None else activation.__name__


def _rounded_once(formula: Activation) -> Activation:
    """Evaluates `formula` in at least float32, and returns the input's type."""

    @functools.wraps(formula)
    def activation(x: Any, *args: Any, **kwargs: Any) -> jax.Array:
        x = as_float(x)
        return formula(widened(x), *args, **kwargs).astype(x.dtype)

    return activation


def _clip(x: jax.Array, low: float, high: float) -> jax.Array:
    # Unlike jnp.clip, whose slope at either limit is 1/2, this has slope 0 there.
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def with_relu_slope(rectify: Activation) -> Activation:
    """`rectify`, which computes a ReLU, with a derivative that is read from its output.

    That leaves the input with one user: it need not be kept for the backward pass, and XLA can fuse
    the ReLU into a cuDNN convolution.
    """
    differentiable = jax.custom_jvp(rectify)

    @differentiable.defjvp
    def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        y = differentiable(*primals)
        return y, jnp.where(y <= 0, 0, *tangents)

    return differentiable


_relu = with_relu_slope(lambda x: jnp.maximum(x, 0))


def identity(x: Any) -> jax.Array:
    """`x`."""
    return as_array(x)


@_fusable
def relu(x: Any) -> jax.Array:
    """`max(x, 0)`, with slope 0 at 0.

    >>> ops.relu(np.array([-1.0, 2.0, np.nan])).tolist()
    [0.0, 2.0, nan]
    """
    return _relu(x)


@_rounded_once
def clipped_relu(x: Any, ceiling: float) -> jax.Array:
    """`min(max(x, 0), ceiling)`."""
    return _clip(x, 0, ceiling)


def relu6(x: Any) -> jax.Array:
    """`min(max(x, 0), 6)`."""
    return clipped_relu(x, 6)


@_rounded_once
def trelu(x: Any, theta: float = 1.0) -> jax.Array:
    """Thresholded ReLU: `x` above `theta`, else 0."""
    return jnp.where(x <= theta, 0, x)


@_rounded_once
def leaky_relu(x: Any, negative_slope: float = 0.01) -> jax.Array:
    """`x` above 0, else `negative_slope * x`. `nn.PReLU` learns the slope."""
    return jnp.where(x > 0, x, negative_slope * x)


def _exponential_below_zero(x: jax.Array, positive: jax.Array, alpha: float) -> jax.Array:
    # The inner `where` keeps an overflow in the unused branch out of the gradient.
    return jnp.where(positive, x, alpha * jnp.expm1(jnp.where(positive, 0, x)))


@_rounded_once
def elu(x: Any, alpha: float = 1.0) -> jax.Array:
    """`x` from 0 up, else `alpha * (exp(x) - 1)`."""
    return _exponential_below_zero(x, x >= 0, alpha)


@_rounded_once
def celu(x: Any, alpha: float = 1.0) -> jax.Array:
    """`x` from 0 up, else `alpha * (exp(x / alpha) - 1)`."""
    return _exponential_below_zero(jnp.where(x >= 0, x, x / alpha), x >= 0, alpha)


@_rounded_once
def selu(x: Any) -> jax.Array:
    """Self-normalising ELU: `1.0507 * elu(x, 1.6733)`."""
    return _SELU_SCALE * _exponential_below_zero(x, x > 0, _SELU_ALPHA)


@_rounded_once
def sigmoid(x: Any) -> jax.Array:
    """`1 / (1 + exp(-x))`."""
    return jax.lax.logistic(x)


@_rounded_once
def tanh(x: Any) -> jax.Array:
    """The hyperbolic tangent."""
    return jnp.tanh(x)


@_fusable
@_rounded_once
def gelu_erf(x: Any) -> jax.Array:
    """`x` times the normal distribution function of `x`. `gelu` is this function."""
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@_fusable
@_rounded_once
def gelu_tanh(x: Any) -> jax.Array:
    """GELU's approximation `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`."""
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@_fusable
@_rounded_once
def swish(x: Any) -> jax.Array:
    """`x * sigmoid(x)`. `silu` is this function."""
    return x * sigmoid(x)


gelu = gelu_erf
silu = swish


@_rounded_once
def softplus(x: Any, beta: float = 1.0) -> jax.Array:
    """`log(1 + exp(beta * x)) / beta`, without overflow."""
    is_known = isinstance(beta, numbers.Real)
    if is_known and beta == 0:
        raise ValueError("softplus divides by beta, which must not be 0.")
    if is_known and beta == 1:
        return jnp.logaddexp(x, 0)
    # From there on the result is `x` even in float64, whereas `beta * x` may overflow.
    is_linear = beta * x > 40
    return jnp.where(is_linear, x, jnp.logaddexp(beta * jnp.where(is_linear, 0, x), 0) / beta)


def log_sigmoid(x: Any) -> jax.Array:
    """`log(sigmoid(x))`, without underflow."""
    return -softplus(-as_float(x))


@_rounded_once
def mish(x: Any) -> jax.Array:
    """`x * tanh(softplus(x))`."""
    return x * jnp.tanh(softplus(x))


@_rounded_once
def softsign(x: Any) -> jax.Array:
    """`x / (1 + |x|)`."""
    return x / (1 + jnp.abs(x))


@_rounded_once
def softshrink(x: Any, lambd: float = 0.5) -> jax.Array:
    """`x` moved towards 0 by `lambd`, stopping there."""
    return jnp.where(jnp.abs(x) <= lambd, 0, x - jnp.sign(x) * lambd)


@_rounded_once
def tanhshrink(x: Any) -> jax.Array:
    """`x - tanh(x)`."""
    return x - jnp.tanh(x)


@_rounded_once
def hard_sigmoid(x: Any) -> jax.Array:
    """`relu6(x + 3) / 6`."""
    return _clip(x + 3, 0, 6) / 6


@_rounded_once
def hard_swish(x: Any) -> jax.Array:
    """`x * hard_sigmoid(x)`."""
    return jnp.where(x < -3, 0, jnp.where(x > 3, x, x * (x + 3) / 6))


@_rounded_once
def hard_tanh(x: Any, low: float = -1.0, high: float = 1.0) -> jax.Array:
    """`x` clipped to `[low, high]`."""
    return _clip(x, low, high)


@_rounded_once
def glu(x: Any, axis: int = -1) -> jax.Array:
    """Gated linear unit: the first half of `axis` times the sigmoid of the second."""
    if x.shape[axis] % 2:
        raise ValueError(f"glu halves axis {axis}, so its size must be even; got shape {x.shape}.")
    values, gates = jnp.split(x, 2, axis)
    return values * sigmoid(gates)

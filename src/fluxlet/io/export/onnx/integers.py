"""Rules for where JAX's integers wrap or saturate, and ONNX Runtime's fail or do otherwise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fluxlet.io.export.onnx.graph import element_type
from fluxlet.io.export.onnx.translation import Equation, instead, node
from fluxlet.ops.dtypes import widened


def _gives_integers(equation: Equation) -> bool:
    return equation.outvars[0].aval.dtype.kind in "iu"


def _rounds_floats(equation: Equation) -> bool:
    return _gives_integers(equation) and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating)


@instead("convert_element_type", when=_rounds_floats)
def _saturated(x: jax.Array, *, new_dtype: np.dtype, **_: Any) -> jax.Array:
    """In ONNX, the cast of a number that does not fit is undefined."""
    x, limits = widened(x), jnp.iinfo(new_dtype)
    low, high, zero = (np.array(n, new_dtype) for n in (limits.min, limits.max, 0))
    fits = (x > float(low)) & (x < float(high))
    whole = node("Cast", jnp.where(fits, x, 0), dtype=new_dtype, to=element_type(new_dtype))
    return jnp.where(fits, whole, jnp.where(x > 0, high, jnp.where(x < 0, low, zero)))


@instead("div", when=_gives_integers)
def _quotient(x: jax.Array, y: jax.Array) -> jax.Array:
    quotient = _divided("Div", x, y)
    if x.dtype.kind == "i":
        quotient = jnp.where(y == -1, -x, quotient)
    return jnp.where(y == 0, ~jnp.zeros_like(y), quotient)


@instead("rem", when=_gives_integers)
def _remainder(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y == 0, x, _divided("Mod", x, y, fmod=1))


def _divided(name: str, x: jax.Array, y: jax.Array, **attributes: int) -> jax.Array:
    """With 1 for the divisors that would end the run: 0, and -1 under the least integer."""
    fails = (y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0
    shape = lax.broadcast_shapes(x.shape, y.shape)
    return node(name, x, jnp.where(fails, 1, y), shape=shape, **attributes)


@instead("neg", when=_gives_integers)
def _negative(x: jax.Array) -> jax.Array:
    return 0 - x  # Neg takes no unsigned numbers.


@instead("reduce_prod", when=_gives_integers)
def _product(x: jax.Array, *, axes: tuple[int, ...], **_: Any) -> jax.Array:
    """ReduceProd rounds and saturates, where Mul wraps."""
    for axis in sorted(axes, reverse=True):
        rows = jnp.moveaxis(x, axis, 0)
        x = lax.scan(lambda a, b: (a * b, None), jnp.ones(rows.shape[1:], x.dtype), rows)[0]
    return x

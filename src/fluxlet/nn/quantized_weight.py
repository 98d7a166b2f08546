"""A weight that is stored as int8, and reads as the floats that it stands for."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

import fluxlet.ops.rewrites.quantized_products  # noqa: F401  # Registers its rule.
from fluxlet.core import Param, Transposed, as_array
from fluxlet.core.arrays import type_text
from fluxlet.core.handles.arithmetic import Arithmetic
from fluxlet.core.model.printing import Printed
from fluxlet.ops.activations import Activation, if_fusable
from fluxlet.ops.dense import dense
from fluxlet.ops.indexing import narrowed, take_rows
from fluxlet.ops.kernels.quantized import dequantize, quantized_dense
from fluxlet.tree.nodes import register


def _refused(action: str) -> Callable[..., NoReturn]:
    def refuse(self: "QuantizedWeight", *_: object) -> NoReturn:
        raise TypeError(
            f"{self!r} is frozen in int8, and cannot be {action}. Do that before nn.quantize, "
            "train it through nn.lora, or put fl.Param(weight.value) in its place."
        )

    return refuse


class QuantizedWeight(Arithmetic, Printed):
    """`codes[i, j] * row_scales[i] * column_scales[j]`, for a layer to hold in a Param's place.

    Its `value`, `shape`, `dtype` and arithmetic are those of the floats, so code that knows nothing
    of it gets the right numbers. `precision` is empty, and only has the type that casts and mixed
    precision give any other weight.
    """

    frozen, trainable, grad = True, False, None

    def __init__(
        self, precision: Param, codes: Param, row_scales: Param, column_scales: Param
    ) -> None:
        # In this order, since a block computes in the type of its first floating Param.
        self.precision, self.codes = precision, codes
        self.row_scales, self.column_scales = row_scales, column_scales

    @property
    def value(self) -> jax.Array:
        """The whole weight in floats, made anew."""
        return dequantize(self.codes.value, *self._scales(), dtype=self.dtype)[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        return self.precision.dtype

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def device(self) -> Any:
        return self.codes.device

    @property
    def T(self) -> Any:
        """A transposed view, tied to this weight."""
        if self.ndim != 2:
            return self.value.T
        return QuantizedWeight(self.precision, self.codes.T, self.column_scales, self.row_scales)

    def detach(self) -> jax.Array:
        return self.value

    def freeze(self) -> Self:
        return self

    set_value, unfreeze = _refused("given a value"), _refused("unfrozen")

    def __len__(self) -> int:
        return self.shape[0]

    def _scales(self) -> tuple[jax.Array, jax.Array]:
        return self.row_scales.detach(), self.column_scales.detach()

    def _describe(self) -> str:
        return f"QuantizedWeight({type_text(self)})"

    def _mode_text(self) -> None:
        return None


# Fluxlet sees the four Params. A JAX function, as in `jnp.dot(x, weight)`, gets the floats.
register(QuantizedWeight)
jax.tree_util.register_pytree_node(QuantizedWeight, lambda w: ([w.value], None), lambda _, w: w[0])


def affine(x: jax.Array, weight: Any, bias: Any, activation: Activation | None) -> jax.Array:
    """`dense`, with a kernel of its own for a `QuantizedWeight`."""
    if not _is_int8_matrix(weight) or x.dtype != weight.dtype:
        return dense(x, weight, bias, activation)
    b = None if bias is None else as_array(bias)
    if b is not None and (b.shape, b.dtype) != (weight.shape[1:], x.dtype):
        return dense(x, weight, bias, activation)
    fused = if_fusable(activation)
    (y,) = quantized_dense(
        x[None] if x.ndim == 1 else x,
        weight.codes.base.value,
        *weight._scales(),
        b,
        transposed=isinstance(weight.codes, Transposed),
        activation=fused,
    )
    y = y[0] if x.ndim == 1 else y
    return y if activation is None or activation is fused else activation(y)


def rows_of(table: Any, ids: jax.Array) -> jax.Array:
    """`take_rows`, which widens only those rows of a `QuantizedWeight`."""
    if not _is_int8_matrix(table):
        return take_rows(as_array(table), ids)
    (row_scales, column_scales), flat = table._scales(), narrowed(ids, len(table)).ravel()
    codes = table.codes.value.at[flat].get(mode="clip")
    (rows,) = dequantize(codes, take_rows(row_scales, flat), column_scales, dtype=table.dtype)
    return rows.reshape(*ids.shape, table.shape[1])


def _is_int8_matrix(weight: object) -> bool:
    """`fl.fmap` may have stacked the codes, or given them another type."""
    is_matrix = isinstance(weight, QuantizedWeight) and weight.ndim == 2
    return is_matrix and weight.codes.dtype == jnp.int8  # type: ignore[attr-defined]

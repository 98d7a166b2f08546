"""A dense layer or a convolution with constant weights, and the kernel that it ends up in."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlet.core import Node, Operation, Replacement, Value
from fluxlet.ops.activations import FUSABLE, activation_name
from fluxlet.ops.kernels.conv.epilogue import convolve_bias_relu
from fluxlet.ops.kernels.conv.problem import Convolution
from fluxlet.ops.kernels.dense import dense
from fluxlet.ops.kernels.packed.layouts import Layout, Points
from fluxlet.ops.kernels.packed.product import layout_for, packed_product
from fluxlet.ops.rewrites.epilogues import convolution_inputs
from fluxlet.ops.rewrites.relu_barrier import stored_relu
from fluxlet.serving.program import Program

Array = jax.Array


class Product(NamedTuple):
    """`activation(x @ w + bias + residual)` in the type of `x`; with a `conv`, its convolution.

    `w` and `bias` are constants, and may be wider than `x`. A `transposed` weight is `(out, in)`.
    """

    x: Any
    w: Any
    bias: Any
    residual: Any = None
    conv: Convolution | None = None
    transposed: bool = False
    activation: str = "identity"

    @classmethod
    def at(cls, node: Node | None, program: Program) -> "Product | None":
        """What `node` computes, if that is such a product."""
        if node is None or (found := _read(node)) is None or program.is_constant(found.x):
            return None
        return found if program.is_constant(found.w) and program.is_constant(found.bias) else None

    def replacement(self, absorbs: Node | None = None) -> Replacement:
        options: dict[str, Hashable] = dict(zip(self._fields[4:], self[4:], strict=True))
        return Replacement(_plain, self[:4], options, absorbs)

    def prepared(self, node: Node, program: Program) -> Replacement:
        """This with its weights as their kernel reads them."""
        kind, outputs = self.x.aval, node.outputs[0].aval.shape[-1]
        if (layout := layout_for(kind, outputs, self.conv)) is None:
            w, bias = (_in_type(node, program, value, kind.dtype) for value in self[1:3])
            return self._replace(w=w, bias=bias).replacement()
        flip, conv = bool(self.conv and self.conv.flip), self.conv
        w = program.derive(
            node, _pack, self.w, layout=layout, transposed=self.transposed, flip=flip
        )
        options: dict[str, Hashable] = {
            "layout": layout,
            "outputs": outputs,
            "conv": conv and dataclasses.replace(conv, flip=False),
            "activation": self.activation,
        }
        bias = _in_type(node, program, self.bias, jnp.dtype(jnp.float32))
        return Replacement(_packed, (self.x, w, bias, self.residual), options)


def _read(node: Node) -> Product | None:
    options = node.options
    if node.kind is _plain:
        return Product(*node.inputs, **options)
    if node.kind is dense:
        x, w, bias = node.inputs
        activation = activation_name(options["activation"])
        return Product(x, w, bias, transposed=options["transposed"], activation=activation)
    if inputs := convolution_inputs(node):
        x, w, bias = inputs
        activation = "relu" if options.get("relu") else "identity"
        return Product(x, w, bias, conv=options["conv"], activation=activation)
    return None


def _in_type(node: Node, program: Program, value: Any, dtype: jnp.dtype) -> Value | None:
    is_ready = value is None or value.aval.dtype == dtype
    return value if is_ready else program.derive(node, _cast, value, dtype=dtype)


def _with_usual_kernels(
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    conv: Convolution | None,
    transposed: bool,
    activation: str,
) -> tuple[Array]:
    fuses = residual is None and (conv is None or activation == "relu")
    if conv:
        y = convolve_bias_relu(x, w, bias, conv, relu=fuses)
    else:
        function = FUSABLE.get(activation) if fuses else None
        (y,) = dense(x, w, bias, transposed=transposed, activation=function)
    return (y if fuses else _activated(y if residual is None else y + residual, activation),)


def _with_packed_kernel(*arrays: Array | None, activation: str, **options: Any) -> tuple[Array]:
    fuses = activation == "relu" or not isinstance(options["layout"], Points)
    (y,) = packed_product(*arrays, activation=activation if fuses else "identity", **options)
    return (y if fuses else _activated(y, activation),)


def _activated(y: Array, activation: str) -> Array:
    if activation == "identity":
        return y
    return stored_relu(y)[0] if activation == "relu" else FUSABLE[activation](y)


def _in_layout(w: Array, *, layout: Layout, transposed: bool, flip: bool) -> tuple[Array]:
    w = w.T if transposed else w
    return (layout.pack(jnp.flip(w, range(w.ndim - 2)) if flip else w),)


_plain = Operation("fixed_product", _with_usual_kernels)
_packed = Operation("packed_product", _with_packed_kernel)
_pack = Operation("pack", _in_layout)
_cast = Operation("cast", lambda x, *, dtype: (x.astype(dtype),))

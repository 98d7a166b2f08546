"""Taking into a product with constant weights whatever follows it.

These rules see arithmetic, not layers. A BatchNorm with running statistics is a difference, a
product and a sum, each with a constant for every channel.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from fluxlet.core import Node, Operation, Replacement, Value
from fluxlet.core.arrays import is_half
from fluxlet.ops.activations import OPERATIONS
from fluxlet.ops.dtypes import widened
from fluxlet.ops.rewrites.relu_barrier import stored_relu
from fluxlet.serving.products import Product
from fluxlet.serving.program import Program

_SHIFTS, _SCALINGS = (lax.add_p, lax.sub_p), (lax.mul_p, lax.div_p)
_ACTIVATIONS = {operation: name for name, operation in OPERATIONS.items()} | {stored_relu: "relu"}


def fold(program: Program) -> None:
    """Adds the program's pending equations, with the rules applied and the weights packed."""
    for equation in program.pending:
        node = Node(equation, program.add(equation))
        if node.outputs and not program.is_constant(node.outputs[0]):
            found = (rule(node, program) for rule in _RULES)
            if replacement := next(filter(None, found), None):
                program.replace(node, replacement)
    for equation in program.equations():
        source = program.source(equation.outvars[0]) if equation.outvars else None
        if source and (product := Product.at(source, program)):
            program.replace(source, product.prepared(source, program))


def _arithmetic(node: Node, program: Program) -> Replacement | None:
    """Steps with a constant for each channel. In half precision they may lie between two casts."""
    steps, value, kind = [], node.outputs[0], node.outputs[0].aval
    if node.kind is lax.convert_element_type_p and is_half(kind):
        value = node.inputs[0]
        while (source := program.sole_source(value)) and (step := _step(source, program)):
            steps.append((source.kind, step[1]))
            value = step[0]
        if not (source and _is_float_cast(source)):
            return None
        value = source.inputs[0]
    elif step := _step(node, program):
        steps, value = [(node.kind, step[1])], step[0]
    source, product = _open_product(value, program) if steps else (None, None)
    if not product or value.aval.dtype != kind.dtype:
        return None
    scales = any(primitive in _SCALINGS for primitive, _ in steps)
    # Scaled weights might leave the narrow range of float16.
    if scales and (product.residual is not None or kind.dtype == jnp.float16):
        return None
    for primitive, constant in reversed(steps):
        product = _after_step(product, primitive, constant, node, program)
    return product.replacement(source)


def _adapter(node: Node, program: Program) -> Replacement | None:
    """`x @ w + x @ a @ b`, as in LoRA. A half-precision weight would round a small change away."""
    for source, base, other in _sums(node, program):
        _, up = _open_product(other, program)
        _, down = _open_product(up.x, program) if up else (None, None)
        if not (up and down) or down.x is not base.x or is_half(base.x.aval):
            continue
        parts = (base, down, up)
        extras = (down.bias, down.residual, up.bias, up.residual, *(part.conv for part in parts))
        if all(extra is None for extra in extras):
            turned = tuple(part.transposed for part in parts)
            w = program.derive(node, _merge, base.w, down.w, up.w, turned=turned)
            return base._replace(w=w, transposed=False).replacement(source)
    return None


def _residual(node: Node, program: Program) -> Replacement | None:
    for source, product, other in _sums(node, program):
        if product.residual is None and not program.is_constant(other):
            return product._replace(residual=other).replacement(source)
    return None


def _activation(node: Node, program: Program) -> Replacement | None:
    if node.kind not in _ACTIVATIONS:
        return None
    source, product = _open_product(node.inputs[0], program)
    return product and product._replace(activation=_ACTIVATIONS[node.kind]).replacement(source)


_RULES: tuple[Callable[[Node, Program], Replacement | None], ...] = (
    _arithmetic,
    _adapter,
    _residual,
    _activation,
)


def _open_product(value: Value, program: Program) -> tuple[Node | None, Product | None]:
    """The product that makes `value`, if it has no activation and no other user."""
    source = program.sole_source(value)
    product = Product.at(source, program)
    return (source, product) if product and product.activation == "identity" else (None, None)


def _sums(node: Node, program: Program) -> Iterator[tuple[Node | None, Product, Value]]:
    """The ways to read `node` as an open product plus another array of its shape."""
    if node.kind is lax.add_p and node.inputs[0].aval.shape == node.inputs[1].aval.shape:
        for value, other in (node.inputs, node.inputs[::-1]):
            source, product = _open_product(value, program)
            if product:
                yield source, product, other


def _step(node: Node, program: Program) -> tuple[Any, Value] | None:
    """The array and the constant, if `node` shifts or scales each channel of an array."""
    if node.kind not in (*_SHIFTS, *_SCALINGS):
        return None
    value, other = node.inputs
    if node.kind in (lax.add_p, lax.mul_p) and program.is_constant(value):
        value, other = other, value
    kind = node.outputs[0].aval
    is_alike = (value.aval.shape, value.aval.dtype) == (kind.shape, kind.dtype)
    constant = _for_each_channel(other, program) if program.is_constant(other) else None
    return (value, constant) if is_alike and constant is not None else None


def _for_each_channel(value: Any, program: Program) -> Any:
    """The numbers of a constant that varies only along its last axis, before any broadcast."""
    if all(size == 1 for size in value.aval.shape[:-1]) and not _is_broadcast(value, program):
        return value
    source = program.source(value)
    if source and source.kind is lax.broadcast_in_dim_p:
        inner, axes = source.inputs[0], source.options["broadcast_dimensions"]
        stays_last = inner.aval.size == 1 or axes[-1] == value.aval.ndim - 1
        return _for_each_channel(inner, program) if stays_last else None
    if source and _is_float_cast(source):
        # Only the last cast is skipped. One before it may round on purpose.
        uncast: Any = source.inputs[0]
        found = _for_each_channel(uncast, program)
        return found if found is not None and found.aval.dtype == uncast.aval.dtype else None
    return None


def _is_broadcast(value: Value, program: Program) -> bool:
    source = program.source(value)
    if source and _is_float_cast(source):
        return _is_broadcast(source.inputs[0], program)
    return bool(source and source.kind is lax.broadcast_in_dim_p)


def _is_float_cast(node: Node) -> bool:
    is_cast, values = node.kind is lax.convert_element_type_p, (*node.inputs, *node.outputs)
    return is_cast and all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in values)


def _after_step(
    product: Product, primitive: Any, constant: Value, node: Node, program: Program
) -> Product:
    w, bias, transposed = product.w, product.bias, product.transposed
    if primitive in _SCALINGS:
        # Weights that were rounded for mixed precision are rounded only after their scaling.
        if (cast := program.source(w)) and _is_float_cast(cast) and is_half(w.aval):
            w = cast.inputs[0]
        w = program.derive(node, _apply, w, constant, primitive=primitive, turned=transposed)
    elif bias is None:
        outputs = node.outputs[0].aval.shape[-1]
        bias = program.derive(node, _no_bias, constant, outputs=outputs)
    if bias is not None:
        bias = program.derive(node, _apply, bias, constant, primitive=primitive, turned=False)
    return product._replace(w=w, bias=bias)


def _applied(
    array: jax.Array, constant: jax.Array, *, primitive: Primitive, turned: bool
) -> tuple[jax.Array]:
    """The channels are the last axis of `array`, or if it is `turned` the first."""
    array = widened(array)
    channels = jnp.ravel(constant).astype(array.dtype)
    spread = jnp.broadcast_to(channels[:, None] if turned else channels, array.shape)
    functions = {lax.add_p: lax.add, lax.sub_p: lax.sub, lax.mul_p: lax.mul, lax.div_p: lax.div}
    return (functions[primitive](array, spread),)


def _merged(*weights: jax.Array, turned: tuple[bool, ...]) -> tuple[jax.Array]:
    w, a, b = (x.T if is_turned else x for x, is_turned in zip(weights, turned, strict=True))
    return (w + jnp.matmul(a, b, precision="highest"),)


_apply = Operation("fold_constant", _applied)
_merge = Operation("merge_adapter", _merged)
_no_bias = Operation("no_bias", lambda like, *, outputs: (jnp.zeros(outputs, widened(like).dtype),))

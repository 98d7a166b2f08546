"""An ONNX graph under construction, which avoids the copies that a literal translation makes."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from fluxlet.io.export.free_sizes import is_surely_less
from fluxlet.io.export.onnx.sizes import Sizes, is_known

Value: TypeAlias = ir.Value
Shape: TypeAlias = tuple[Any, ...]
"""Integers, and JAX's symbolic sizes."""

OPSET = 20
SMALL = 256
"""A constant of up to this many numbers is not a weight worth keeping as it is stored."""


class Untranslatable(Exception):
    """`equations` gathers those that enclose the cause, the outermost first."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.equations: list[Any] = []


def computed_as(dtype: Any) -> np.dtype:
    """Neither NumPy nor ONNX Runtime's CPU kernels have bfloat16, so float32 stands in for it."""
    if dtype == jnp.bfloat16:
        return np.dtype(np.float32)
    if not isinstance(dtype, np.dtype) or dtype.kind not in "biuf" or dtype.isbuiltin == 2:
        raise Untranslatable(f"ONNX has no arithmetic in {dtype}")
    return dtype


def element_type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(computed_as(np.dtype(dtype)))


def is_narrow(dtype: np.dtype) -> bool:
    """Many of ONNX Runtime's operators lack integers of under 32 bits, so int32 stands in."""
    return dtype.kind in "iu" and dtype.itemsize < 4


def may_be_empty(shape: Shape) -> bool:
    return not all(is_surely_less(0, size) for size in shape)


def typed(value: Value, kind: Any) -> Value:
    """`value`, which now states the shape and dtype of `kind`."""
    value.dtype = ir.DataType.from_numpy(computed_as(kind.dtype))
    value.shape = ir.Shape([int(n) if is_known(n) else str(n) for n in kind.shape])
    return value


class Graph:
    """Every method adds what nodes it needs. Those that end up unused are removed later.

    Attributes:
        arrays: The numbers of each constant.
        transposes: For a value that is another with its axes reordered: that one, and the order.
        expansions: For a value that is another broadcast: that one, and its shape.
    """

    def __init__(self) -> None:
        self.root = self._open = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="model")
        self.sizes = Sizes(self)
        self.arrays: dict[Value, np.ndarray] = {}
        self.transposes: dict[Value, tuple[Value, tuple[int, ...]]] = {}
        self.expansions: dict[Value, tuple[Value, Shape]] = {}
        self._constants: dict[Hashable, Value] = {}
        self._numbers = itertools.count()

    def op(self, name: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.ops(name, inputs, 1, **attributes)[0]

    def ops(
        self, name: str, inputs: Sequence[Value | None], count: int, **attributes: Any
    ) -> list[Value]:
        """A node with `count` results."""
        outputs = [ir.Value(name=self._name(name)) for _ in range(count)]
        self._open.append(ir.node(name, inputs, attributes, outputs=outputs, name=self._name(name)))
        return outputs

    @contextmanager
    def inside(self, graph: ir.Graph) -> Iterator[None]:
        """A block whose nodes go into `graph`."""
        outer, self._open = self._open, graph
        try:
            yield
        finally:
            self._open = outer

    def body(self, kinds: Sequence[Any]) -> ir.Graph:
        """An empty graph for a loop or a branch, with inputs of these shapes and dtypes."""
        inputs = [typed(ir.Value(name=self._name("input")), kind) for kind in kinds]
        return ir.Graph(inputs, [], nodes=[], name=self._name("body"))

    def constant(self, array: Any, dtype: Any = None) -> Value:
        array = np.asarray(array, dtype)
        wanted = computed_as(array.dtype)
        if array.size <= SMALL:
            array = array.astype(wanted)
            return self._stored((array.dtype, array.shape, array.tobytes()), array)
        # The stored array keeps its memory alive, so no other can have its address.
        key = array.dtype, array.shape, array.strides, array.ctypes.data
        stored = self._stored(key, array)
        return stored if wanted == array.dtype else self.cast(stored, wanted)

    def empty(self, shape: Shape, dtype: Any) -> Value:
        return self.op("Reshape", self.constant([], dtype), self.sizes.vector(shape), allowzero=1)

    def cast(self, x: Value, dtype: Any) -> Value:
        wanted = element_type(dtype)
        if x.dtype == wanted:
            return x
        if x in self.arrays and self.arrays[x].size <= SMALL:
            with np.errstate(all="ignore"):
                return self.constant(self.arrays[x].astype(wanted.numpy()))
        return self.op("Cast", x, to=wanted)

    def transposed(self, x: Value, order: Sequence[int]) -> Value:
        if x in self.transposes:
            x, earlier = self.transposes[x]
            order = [earlier[axis] for axis in order]
        if list(order) == sorted(order):
            return x
        # A matrix stays as it is stored, so that the file holds a tied weight once.
        if x in self.arrays and (len(order) > 2 or self.arrays[x].size <= SMALL):
            return self.constant(self.arrays[x].transpose(order))
        result = self.op("Transpose", x, perm=list(map(int, order)))
        self.transposes[result] = x, tuple(order)
        return result

    def reshaped(self, x: Value, old: Shape, new: Shape) -> Value:
        if tuple(old) == tuple(new):
            return x
        if x in self.arrays:
            return self.constant(self.arrays[x].reshape(new))
        if may_be_empty(new):
            return self.op("Reshape", x, self.sizes.vector(new), allowzero=1)
        # Runtimes optimise best around a constant shape, where 0 keeps a size and -1 infers one.
        sizes = [0 if not is_known(n) and old[i : i + 1] == (n,) else n for i, n in enumerate(new)]
        if sum(not is_known(n) for n in sizes) == 1:
            sizes = [n if is_known(n) else -1 for n in sizes]
        return self.op("Reshape", x, self.sizes.vector(sizes))

    def expanded(self, x: Value, old: Shape, new: Shape) -> Value:
        """For an `x` that has all of the axes of `new`, or none."""
        if tuple(old) == tuple(new):
            return x
        result = self.op("Expand", x, self.sizes.vector(new))
        self.expansions[result] = self.expansions.get(x, (x, old))
        return result

    def _stored(self, key: Hashable, array: np.ndarray) -> Value:
        if key not in self._constants:
            tensor = ir.Tensor(array, name=self._name("constant"))
            value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
            self.root.register_initializer(value)
            self._constants[key], self.arrays[value] = value, array
        return self._constants[key]

    def _name(self, stem: str) -> str:
        return f"/{stem}_{next(self._numbers)}"

"""Building the ONNX model of a traced program, and writing its one or two files."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fluxlet._jax_internals import lines_of
from fluxlet.io.atomic_write import FilePath, replacing
from fluxlet.io.export.onnx import (  # noqa: F401  # Each registers its rules.
    control_flow,
    elementwise,
    indexing,
    integers,
    layers,
    products,
    reductions,
    shapes,
)
from fluxlet.io.export.onnx.graph import SMALL, Graph, Untranslatable, Value, typed
from fluxlet.io.export.onnx.interface import Traced
from fluxlet.io.export.onnx.translation import translate

LARGEST_FILE = 2_000_000_000
"""In bytes of weights. Protobuf reads at most 2 GiB, of which the graph needs some."""

_IR_VERSION = 9
_ALIGNMENT = 2**16  # So that any system can map a weight from the file.
_LIBRARIES = tuple(str(folder) + os.sep for folder in (*jax.__path__, Path(__file__).parents[3]))


def model_of(traced: Traced) -> ir.Model:
    graph, program = Graph(), traced.program
    try:
        results = translate(graph, program, _inputs(graph, traced))
    except Untranslatable as error:
        raise ValueError(_complaint(error, traced)) from None
    for name, result, kind in zip(traced.outputs, results, program.out_avals, strict=True):
        output = typed(graph.op("Identity", result), kind)
        output.name = name
        graph.root.outputs.append(output)
    model = ir.Model(graph.root, ir_version=_IR_VERSION, producer_name="fluxlet")
    return RemoveUnusedNodesPass()(model).model


def _inputs(graph: Graph, traced: Traced) -> list[Value]:
    kinds = traced.inputs.values()
    inputs = [typed(ir.Value(name=name), kind) for name, kind in traced.inputs.items()]
    graph.root.inputs.extend(inputs)
    bound = [graph.sizes.read_from(x, kind.shape) for x, kind in zip(inputs, kinds, strict=True)]
    for place, (given, kind) in enumerate(zip(kinds, traced.program.in_avals, strict=True)):
        if bound[place]:  # Runtimes do not check that axes of one name agree, but a Reshape fails.
            shape = graph.sizes.vector(kind.shape)
            inputs[place] = graph.op("Reshape", inputs[place], shape, allowzero=1)
        if given.dtype != kind.dtype:
            inputs[place] = _narrowed(graph, inputs[place], kind.dtype)
    return inputs


def _narrowed(graph: Graph, x: Value, dtype: np.dtype) -> Value:
    # A bare cast would wrap an id that is far out of range to a valid one.
    limits = (graph.constant(n, np.int64) for n in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return graph.cast(graph.op("Clip", x, *limits), dtype)


def _complaint(error: Untranslatable, traced: Traced) -> str:
    if not error.equations:
        return f"Cannot export the model's inputs or results: {error}."
    layer, operation = traced.layers.title_of(error.equations), error.equations[-1].primitive.name
    lines = (line for equation in error.equations for line in lines_of(equation)[:-1])
    source = next((f"{f}:{n}" for f, n in lines if not f.startswith(_LIBRARIES)), None)
    where = f", called at {source}" if source else ""
    return (
        f"Cannot export the operation `{operation}` in {layer}{where}: {error}. Compute it in "
        "another way or outside the model, or use fl.export."
    )


def write(path: FilePath, model: ir.Model) -> None:
    """Neither file takes the place of an earlier one until both are written."""
    weights = list(model.graph.initializers.values())
    with replacing(path) as file:
        if sum(_tensor(weight).nbytes for weight in weights) <= LARGEST_FILE:
            file.write(ir.to_proto(model).SerializeToString())
            return
        beside = Path(f"{os.path.realpath(os.path.expanduser(path))}.data")
        with replacing(beside) as data:
            for weight in weights:
                if _tensor(weight).size > SMALL:
                    weight.const_value = _moved(_tensor(weight), data, beside.name)
            file.write(ir.to_proto(model).SerializeToString())
            file.flush()
            os.fsync(file.fileno())


def _tensor(weight: Value) -> Any:
    return weight.const_value


def _moved(tensor: ir.Tensor, data: BinaryIO, location: str) -> ir.ExternalTensor:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    offset, length = data.tell(), data.write(tensor.tobytes())
    name = str(tensor.name)
    return ir.ExternalTensor(location, offset, length, tensor.dtype, shape=tensor.shape, name=name)

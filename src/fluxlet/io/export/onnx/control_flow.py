"""Rules for calls, loops and branches."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import onnx_ir as ir
from jax.extend.core import JaxprEqn

from fluxlet._jax_internals import bodies_of, is_gaussian, scan_inputs
from fluxlet.io.export.onnx.graph import Graph, Untranslatable, Value, may_be_empty, typed
from fluxlet.io.export.onnx.shapes import flipped
from fluxlet.io.export.onnx.translation import direct, translate

_COUNTER, _FLAG = jax.ShapeDtypeStruct((), np.int64), jax.ShapeDtypeStruct((), bool)


@direct("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
def _call(graph: Graph, equation: JaxprEqn, *inputs: Value) -> list[Value]:
    if is_gaussian(equation):  # ONNX cannot take a float's bits.
        return [graph.op("Exp", graph.op("Neg", graph.op("Mul", inputs[0], inputs[0])))]
    return translate(graph, bodies_of(equation)[0], inputs)


@direct("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint")
@direct("stop_gradient", "real")
def _unchanged(graph: Graph, equation: JaxprEqn, *inputs: Value) -> Sequence[Value]:
    return inputs


@direct("debug_callback", "debug_print")
def _left_out(graph: Graph, equation: JaxprEqn, *inputs: Value) -> Sequence[Value]:
    return []


@direct("platform_index")
def _platform(graph: Graph, equation: JaxprEqn) -> Value:
    """The branch of `lax.platform_dependent` that serves any platform, or else the CPU's."""
    platforms = equation.params["platforms"]
    on_cpu = (index for index, names in enumerate(platforms) if "cpu" in names)
    return graph.constant(platforms.index(None) if None in platforms else next(on_cpu), np.int32)


@direct("cond")
def _cond(graph: Graph, equation: JaxprEqn, index: Value, *inputs: Value) -> list[Value]:
    branches, kinds = equation.params["branches"], _kinds(equation.outvars)
    if index in graph.arrays:
        return translate(graph, branches[int(graph.arrays[index])], inputs)

    def from_branch(first: int) -> list[Value]:
        if first == len(branches) - 1:
            return translate(graph, branches[first], inputs)
        this, others = graph.body([]), graph.body([])
        with graph.inside(this):
            _finish(graph, this, translate(graph, branches[first], inputs), kinds)
        with graph.inside(others):
            _finish(graph, others, from_branch(first + 1), kinds)
        chosen = graph.op("Equal", index, graph.constant(first, np.int32))
        return graph.ops("If", [chosen], len(kinds), then_branch=this, else_branch=others)

    return from_branch(0) if kinds else []


@direct("while")
def _while(graph: Graph, equation: JaxprEqn, *inputs: Value) -> list[Value]:
    params, kinds = equation.params, _kinds(equation.outvars)
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(state: Sequence[Value]) -> Value:
        (flags,) = translate(graph, params["cond_jaxpr"], [*inputs[:middle], *state])
        return flags

    def step(state: Sequence[Value]) -> list[Value]:
        return translate(graph, params["body_jaxpr"], [*inputs[middle:end], *state])

    if params["cond_jaxpr"].out_avals[0].shape:
        raise Untranslatable("under vmap its examples stop at different times; use a scan")
    body = graph.body([_COUNTER, _FLAG, *kinds])
    with graph.inside(body):
        state = step(body.inputs[2:])
        _finish(graph, body, [goes_on(state), *state], [_FLAG, *kinds])
    return graph.ops("Loop", [None, goes_on(inputs[end:]), *inputs[end:]], len(kinds), body=body)


@direct("scan")
def _scan(graph: Graph, equation: JaxprEqn, *inputs: Value) -> list[Value]:
    (carry, sliced), params = scan_inputs(equation), equation.params
    kinds, carried = params["jaxpr"].out_avals, len(carry)
    if not kinds:
        return []

    def in_order(x: Value) -> Value:
        return flipped(graph, x, [0]) if params["reverse"] else x

    sequences = [in_order(inputs[place]) for place in sliced]
    body = graph.body([_COUNTER, _FLAG, *kinds[:carried]])
    with graph.inside(body):
        counter, flag, *state = body.inputs
        entries = [graph.op("Gather", x, counter) for x in sequences]
        results = translate(graph, params["jaxpr"], [*inputs[: carry.start], *state, *entries])
        _finish(graph, body, [flag, *results], [_FLAG, *kinds])
    start = graph.sizes.scalar(params["length"]), graph.constant(True), *(inputs[i] for i in carry)
    results = graph.ops("Loop", start, len(kinds), body=body)
    stacks = results[carried:]
    if may_be_empty((params["length"],)):  # With no step, a Loop cannot tell their free sizes.
        shapes = (graph.sizes.vector(kind.shape) for kind in _kinds(equation.outvars[carried:]))
        stacks = [
            graph.op("Reshape", *pair, allowzero=1) for pair in zip(stacks, shapes, strict=True)
        ]
    return [*results[:carried], *map(in_order, stacks)]


def _kinds(variables: Sequence[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def _finish(graph: Graph, body: ir.Graph, results: Sequence[Value], kinds: Sequence[Any]) -> None:
    """Each result of a body must come from a node of its own."""
    for result, kind in zip(results, kinds, strict=True):
        body.outputs.append(typed(graph.op("Identity", result), kind))

"""Every use of JAX that its manual does not cover, each with the reason.

A release of JAX may change any of these. `tests/test_jax_internals.py` has a test for each, which
then says which one broke. The linter keeps `jax.core` and `jax._src` out of every other file.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, TypeAlias

import jax
import jax.core
import jax.extend.core
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import mlir, partial_eval

# Traces. A handle must know under which of JAX's transforms it is read, and JAX does not say.

Trace: TypeAlias = Any
"""JAX's record of one running transform. Outside this file, traces are only compared with `is`."""

Tracer: TypeAlias = jax.core.Tracer
"""The class of arrays under a transform. Their numbers are not known, so cannot be checked."""

eval_jaxpr = jax.core.eval_jaxpr
"""Runs a traced program with other constants, which is how it gets the arrays of handles."""

current_trace: Callable[[], Trace] = functools.partial(jax.extend.core.find_top_trace, ())
"""The trace on which JAX would record the next operation.

`take_current_trace` is not used, since it unsets the trace meanwhile and Ctrl-C could leave it so.
"""

on_trace = jax.extend.core.set_current_trace
"""A block whose operations are recorded on an outer trace, which gives that trace new inputs."""

outside_traces = jax.core.eval_context
"""A block whose operations run at once, as when real weights are made while shapes are traced."""

with outside_traces():
    EAGER: Trace = current_trace()

_UNCACHED_TRACES = ("BatchTrace", "JVPTrace", "LinearizeTrace")


def past_uncached(trace: Trace, stop: Trace = None) -> Trace:
    """The first trace from `trace` outwards that is `stop`, or whose result JAX may cache.

    JAX runs a function afresh under each `vmap` and derivative, so a handle may be read there.
    The classes of those traces are not exported, so they are known by name.
    """
    while trace is not stop and type(trace).__name__ in _UNCACHED_TRACES:
        trace = trace.parent_trace
    return trace


def records_equations(trace: Trace) -> bool:
    """Whether `trace` writes each operation into a jaxpr as it is, without transforming it."""
    return type(trace).__name__ == "DynamicJaxprTrace"


def trace_of(value: object) -> Trace:
    """The trace that made `value`, or None. JAX lets a value outlive its trace without an error."""
    return value._trace if isinstance(value, jax.core.Tracer) else None


def differs_by_example(value: object) -> bool:
    """Whether `value` is batched by a `jax.vmap`, whose own error could not name the handle."""
    return getattr(value, "batch_dim", None) is not None


# Abstract arrays.

ArrayType: TypeAlias = jax.core.ShapedArray
"""What `jax.typeof` returns: an array's shape, dtype and weak type, without its numbers."""

type_and_sharding: Callable[[jax.Array], tuple[ArrayType, jax.sharding.Sharding]] = (
    operator.attrgetter("aval", "sharding")
)
"""Read for each argument of each compiled call, where `jax.typeof` would cost more."""


def slice_type(kind: ArrayType) -> ArrayType:
    """The type of one slice along the first axis, with the sharding that `lax.scan` gives it."""
    return jax.extend.core.mapped_aval(kind.shape[0], 0, kind)  # type: ignore[return-value]


# Jaxprs. The manual names their classes, but not how to read or edit one.

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """`jaxpr` without the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr)  # type: ignore[arg-type]


def edited(jaxpr: Any, **parts: list[Any]) -> Any:
    """A copy of an open or a closed jaxpr that has other `eqns`, `invars` or `outvars`."""
    copy = open_jaxpr(jaxpr).replace(**parts)
    return copy if open_jaxpr(jaxpr) is jaxpr else jaxpr.replace(jaxpr=copy)


def linear_jaxpr(pull_back: Any) -> Jaxpr:
    """The tangents' program, which a function from `jax.vjp` runs backwards."""
    return open_jaxpr(pull_back.jaxpr)


def bodies_of(equation: JaxprEqn) -> list[AnyJaxpr]:
    """The jaxprs among the parameters of `equation`, with their constants."""
    values = (v if isinstance(v, tuple) else (v,) for v in equation.params.values())
    return [body for bodies in values for body in bodies if isinstance(body, AnyJaxpr)]


def name_of(equation: JaxprEqn) -> str:
    """The scopes and transforms that `equation` was traced in, as XLA's program spells them."""
    return str(equation.source_info.name_stack)


def lines_of(equation: JaxprEqn) -> list[tuple[str, int]]:
    """The file and line of each call that led to `equation`, the innermost first."""
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def scan_inputs(equation: JaxprEqn) -> tuple[range, range]:
    """The places of a scan's carry, and of the arrays that it slices, among its operands."""
    params = equation.params
    if "ft_in" in params:  # Since JAX 0.11.
        first, carried, _ = map(len, params["ft_in"].unpack())
    else:
        first, carried = params["num_consts"], params["num_carry"]
    return range(first, first + carried), range(first + carried, len(equation.invars))


def evaluate_part(
    jaxpr: AnyJaxpr,
    equations: Sequence[JaxprEqn],
    known: Mapping[Var, Any],
    outputs: Sequence[Var | Literal],
) -> list[jax.Array]:
    """Any values of `jaxpr`, from some of its equations and the `known` values that they use."""
    part = open_jaxpr(jaxpr).replace(eqns=equations, invars=list(known), outvars=list(outputs))
    return eval_jaxpr(part, getattr(jaxpr, "consts", ()), *known.values())


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with all its inputs, but only the equations that have effects or make its outputs."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def without_dead_inputs(jaxpr: Jaxpr) -> tuple[Jaxpr, list[bool]]:
    """As `without_dead_code`, but with only the inputs that it needs; and which those are."""
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def recorded_origin(array: Any) -> tuple[Any, Sequence[jax.Array], int] | Literal | None:
    """For an array in a jaxpr that is still being traced: its value, if that is a literal; or the
    equation that made it, with its operands and the array's place among its results.
    """
    if not records_equations(trace_of(array)):
        return None
    value, equation = getattr(array, "val", None), getattr(array, "parent", None)
    if isinstance(value, Literal):
        return value
    return equation and (equation, equation.in_tracers, equation.outvars.index(value))


def is_call_of(equation: JaxprEqn, function: Callable[..., Any]) -> bool:
    """Whether `equation` is a call of `function`, which is under `jax.jit` or `jax.custom_jvp`.

    The name is not enough: the parts into which a derivative splits the call all keep it.
    """

    def identity(call: JaxprEqn) -> tuple[object, ...]:
        (body,) = jax.extend.core.jaxprs_in_params(call.params)
        return call.primitive, body.debug_info.func_src_info, str(body)

    (body,) = jax.extend.core.jaxprs_in_params(equation.params)
    if body.debug_info.func_name != function.__name__:
        return False
    kinds = (operand.aval for operand in equation.invars)
    traced = jax.make_jaxpr(lambda *operands: function(*operands))(*kinds)
    return len(traced.eqns) == 1 and identity(traced.eqns[0]) == identity(equation)


def is_gaussian(equation: JaxprEqn) -> bool:
    """Whether the call `equation` is `exp(-x * x)`, which newer JAX computes from bits."""
    function = getattr(sys.modules.get("jax._src.lax.erf"), "exp_neg_sq", None)
    return function is not None and is_call_of(equation, function)


def has_local_derivative(equation: JaxprEqn) -> bool:
    """Whether `equation` has a custom derivative that closes over variables of one of its callers.

    JAX runs such a rule only when it differentiates the jaxpr. It shows where the rule was
    written, but not the function itself.
    """
    rule = equation.params.get("jvp_jaxpr_fun") or equation.params.get("fwd_jaxpr_thunk")
    if rule is None or equation.source_info.traceback is None:
        return False
    callers, _ = equation.source_info.traceback.raw_frames()
    nested = (code for caller in callers for code in caller.co_consts if type(code) is CodeType)
    closures = {(code.co_filename, code.co_firstlineno) for code in nested if code.co_freevars}
    return (rule.debug_info.func_filename, rule.debug_info.func_lineno) in closures


# Settings. The manual says how to set them, but not how to read what a `with` block has set.


def x64_is_on() -> bool:
    return jax.enable_x64.value


def nans_are_debugged() -> bool:
    return jax.debug_nans.value


def jit_is_disabled() -> bool:
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


def tracing_settings() -> tuple[bool, str | None, object, bool]:
    """x64, the matmul precision, the default device and debug_nans: each changes a program."""
    return (
        jax.enable_x64.value,
        jax.default_matmul_precision.value,
        jax.default_device.value,
        jax.debug_nans.value,
    )


def backend_has_started() -> bool:
    """Whether JAX has made its clients. Every public way to ask would make them."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def after_each_compilation(callback: Callable[[], None]) -> None:
    """Call back once a program is compiled or read from the cache, and before it runs.

    `jax.monitoring` is public, but the names of its events are not.
    """

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            callback()

    jax.monitoring.register_event_duration_secs_listener(listen)


def forget_traces() -> None:
    """Empty the one cache of JAX's that has no bound: each jitted function's trace for each shape.

    `jax.clear_caches` would also throw away what the user's own `jax.jit` has compiled.
    """
    sys.modules["jax._src.interpreters.partial_eval"].trace_to_jaxpr.cache_clear()


# Lowering.


def is_for_export(context: mlir.LoweringRuleContext) -> bool:
    """Whether `jax.export` is lowering, whose programs must run without our libraries."""
    return context.module_context.lowering_parameters.for_export


def is_for_one_device(context: mlir.LoweringRuleContext) -> bool:
    """Whether the program is not sharded, so that a custom call may take whole arrays."""
    return getattr(context.module_context.axis_context, "num_devices", None) == 1


def lower_argmax_within(block: Callable[[ArrayType], AbstractContextManager[None]]) -> None:
    """Lower every argmax and argmin of this process inside `block(the operand's type)`.

    JAX's rule fails on float64 while x64 is off, and there is no public way to wrap a rule. In a
    JAX without this table, the two work on float64 only under `fl.jit`.
    """

    def lower(rule: Callable[..., Any], context: Any, *operands: Any, **options: Any) -> Any:
        with block(context.avals_in[0]):
            return rule(context, *operands, **options)

    rules = getattr(mlir, "_lowerings", {})
    for primitive in rules.keys() & {jax.lax.argmax_p, jax.lax.argmin_p}:
        wrapped = functools.partial(lower, rules[primitive].rule)
        mlir.register_lowering(primitive, wrapped, inline=rules[primitive].inline)


# Symbolic sizes. JAX calls two of them unequal if it cannot tell, and has no way to report that.

SizeWatcher: TypeAlias = Callable[[Any, Any, FrameType], None]
_size_watcher: ContextVar[SizeWatcher | None] = ContextVar("size_watcher", default=None)


@contextmanager
def watching_unequal_sizes(watcher: SizeWatcher) -> Iterator[None]:
    """A block that calls `watcher(size, other, the comparing frame)` for each unequal pair."""
    _wrap_size_comparisons()
    token = _size_watcher.set(watcher)
    try:
        yield
    finally:
        _size_watcher.reset(token)


@functools.cache
def _wrap_size_comparisons() -> None:
    kind: Any = type(jax.export.symbolic_shape("n")[0])
    are_equal = kind.__eq__

    def compare(size: Any, other: Any, *, equal: bool) -> bool:
        result = are_equal(size, other)
        if not result and (watcher := _size_watcher.get()):
            watcher(size, other, sys._getframe(2))
        return result == equal

    kind.__eq__ = lambda size, other: compare(size, other, equal=True)
    kind.__ne__ = lambda size, other: compare(size, other, equal=False)


# Clusters.

EVERY_LOCAL_DEVICE: tuple[int, ...] = ()
"""The `local_device_ids` that hide no GPU. None would let JAX pick one under SLURM or Open MPI."""

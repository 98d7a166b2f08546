"""What Fluxlet assumes about undocumented JAX. A failure here names what a new JAX changed."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import fluxlet as fl
from fluxlet import _jax_internals as internals


def seen_under(transform, look):
    """What `look(x)` gives inside a function under `transform`."""
    seen = []
    transform(lambda x: (seen.append(look(x)), x.sum())[1])(np.ones(2, np.float32))
    return seen[0]


def jvp(f):
    return lambda x: jax.jvp(f, (x,), (x,))


def test_the_trace_is_eager_only_outside_transforms():
    def look(x):
        with internals.outside_traces():
            outside = internals.current_trace()
        return internals.current_trace() is internals.EAGER, outside is internals.EAGER

    assert internals.current_trace() is internals.EAGER
    assert seen_under(jax.make_jaxpr, look) == seen_under(jax.vmap, look) == (False, True)


@pytest.mark.parametrize(
    ("transform", "uncached"),
    [
        (jax.vmap, True),
        (jax.grad, True),
        (jvp, True),
        (lambda f: jax.vmap(jax.grad(f)), True),
        (jax.jit, False),
        (jax.checkpoint, False),
        (lambda f: jax.jit(jax.grad(f)), False),
    ],
)
def test_only_vmap_and_derivatives_are_uncached(transform, uncached):
    def look(x):
        trace = internals.current_trace()
        assert internals.past_uncached(trace, stop=trace) is trace
        return internals.past_uncached(trace) is internals.EAGER

    assert seen_under(transform, look) is uncached


def test_an_operation_can_be_recorded_on_an_outer_trace():
    def outer(x):
        trace = internals.current_trace()

        def inner():
            with internals.on_trace(trace):
                sine = jax.lax.sin(x)
            return jax.lax.cos(sine)

        assert [eqn.primitive.name for eqn in jax.make_jaxpr(inner)().eqns] == ["cos"]

    assert [eqn.primitive.name for eqn in jax.make_jaxpr(outer)(1.0).eqns] == ["sin"]


def test_only_an_array_under_a_transform_is_a_tracer():
    def look(x):
        return isinstance(x, internals.Tracer)

    assert all(seen_under(transform, look) for transform in (jax.make_jaxpr, jax.vmap, jax.grad))
    assert not look(jnp.ones(2))


def test_a_traced_program_runs_with_other_constants():
    constant = jnp.ones(2)
    closed = jax.make_jaxpr(lambda: -constant)()
    assert internals.eval_jaxpr(closed.jaxpr, [jnp.arange(2.0)])[0].tolist() == [0, -1]


def test_a_batched_value_is_told_from_a_shared_one():
    def look(x):
        return internals.differs_by_example(x), internals.differs_by_example(jnp.ones(2))

    assert seen_under(jax.vmap, look) == (True, False)


def test_array_types():
    x = jax.device_put(np.ones((3, 2), np.float32))
    assert internals.type_and_sharding(x) == (jax.typeof(x), x.sharding)
    assert isinstance(jax.typeof(x), internals.ArrayType)
    assert internals.slice_type(jax.typeof(x)) == jax.typeof(x[0])


def test_settings_follow_with_blocks():
    device = jax.devices()[0]
    readers = internals.x64_is_on, internals.nans_are_debugged, internals.jit_is_disabled
    assert not any(read() for read in readers)
    with jax.enable_x64(True), jax.debug_nans(True), jax.disable_jit():
        assert all(read() for read in readers)
        with jax.default_matmul_precision("highest"), jax.default_device(device):
            assert internals.tracing_settings() == (True, "highest", device, True)


def test_asking_does_not_start_the_backend():
    script = (
        "import jax, runpy, sys; started = runpy.run_path(sys.argv[1])['backend_has_started'];"
        "print(started(), started(), bool(jax.devices()), started())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, internals.__file__], text=True)
    assert output.split() == ["False", "False", "True", "True"]


def test_compiling_calls_back_and_tracing_or_running_does_not():
    calls = []
    internals.after_each_compilation(lambda: calls.append(None))
    lowered = jax.jit(lambda x: x + 1).lower(1.0)
    assert not calls
    compiled = lowered.compile()
    assert len(calls) == 1
    compiled(1.0)
    assert len(calls) == 1


def test_argmax_and_argmin_of_float64_compile_while_x64_is_off():
    x = fl.f64(np.array([1.0, 1.0 + 1e-12, 1.0 - 1e-12]))
    assert (int(jnp.argmax(x)), int(jnp.argmin(x))) == (1, 2)


@pytest.mark.parametrize(
    ("transform", "records"),
    [(jax.jit, True), (jax.make_jaxpr, True), (jax.grad, False), (jax.vmap, False), (jvp, False)],
)
def test_only_tracing_to_a_jaxpr_records_equations(transform, records):
    def look(x):
        return internals.records_equations(internals.current_trace())

    assert seen_under(transform, look) is records


def test_a_value_knows_the_trace_that_made_it():
    assert seen_under(jax.jit, lambda x: internals.trace_of(x) is internals.current_trace())
    assert internals.trace_of(jnp.ones(2)) is None


def test_a_jaxpr_takes_other_equations():
    closed = jax.make_jaxpr(jax.lax.sin)(0.0)
    cosine = [closed.eqns[0].replace(primitive=jax.lax.cos_p)]
    assert jax.extend.core.jaxpr_as_fun(internals.edited(closed, eqns=cosine))(0.0) == [1]
    assert internals.edited(internals.open_jaxpr(closed), eqns=cosine).eqns == cosine


def test_a_pull_back_shows_the_program_of_its_tangents():
    _, pull_back = jax.vjp(lambda x: x.astype(jnp.bfloat16), jnp.ones(2))
    assert internals.linear_jaxpr(pull_back).outvars[0].aval.dtype == jnp.bfloat16


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.silu])
def test_a_call_of_a_function_is_recognised(function):
    def equation(f):
        return jax.make_jaxpr(lambda x: f(x))(np.ones(2, np.float32)).eqns[0]

    namesake = jax.jit(functools.wraps(function)(lambda x: -x))
    assert internals.is_call_of(equation(function), function)
    assert not internals.is_call_of(equation(namesake), function)
    assert not internals.is_call_of(equation(jax.nn.relu6), function)


def test_a_derivative_that_closes_over_its_callers_variables_is_recognised():
    def f(x, slope=2.0):
        closed, alone = jax.custom_jvp(lambda y: y), jax.custom_jvp(lambda y: y)
        closed.defjvp(lambda ys, dys: (ys[0], dys[0] * slope))
        alone.defjvp(lambda ys, dys: (ys[0], dys[0]))
        return closed(x), alone(x), jax.nn.relu(x), -x

    found = map(internals.has_local_derivative, jax.make_jaxpr(f)(1.0).eqns)
    assert list(found) == [True, False, False, False]


def test_a_lowering_rule_can_tell_what_its_program_is_for():
    seen, probe = [], jax.extend.core.Primitive("probe")

    def rule(context, x):
        seen.append((internals.is_for_export(context), internals.is_for_one_device(context)))
        return [x]

    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, rule)
    f, x = jax.jit(lambda x: probe.bind(x)), np.ones(2, np.float32)
    f.lower(x)
    jax.export.export(f)(x)
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((2,), ("rows",)), jax.P("rows"))
    f.trace(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows)).lower(
        lowering_platforms=("cpu",)
    )
    assert seen == [(False, True), (True, True), (False, False)]


def test_forgetting_traces_frees_them_and_keeps_what_is_compiled():
    traces = []
    compiled = jax.jit(lambda x: traces.append(x.shape) or x)
    compiled(np.ones(2))
    cache = sys.modules["jax._src.interpreters.partial_eval"].trace_to_jaxpr
    assert cache.cache_info().currsize > 0
    internals.forget_traces()
    assert cache.cache_info().currsize == 0
    compiled(np.ones(2))
    assert traces == [(2,)]


def test_part_of_a_scans_body_can_be_run_alone():
    def loop(scale, xs):
        return jax.lax.scan(lambda total, x: (total + jnp.sin(x) * scale, None), scale, xs)[0]

    (equation,) = jax.make_jaxpr(loop)(jnp.float32(2), jnp.ones(3)).eqns
    (body,) = internals.bodies_of(equation)
    assert internals.scan_inputs(equation) == (range(1, 2), range(2, 3))
    sine, x = body.eqns[0], internals.open_jaxpr(body).invars[2]
    assert internals.evaluate_part(body, [sine], {x: jnp.float32(0)}, sine.outvars) == [0]


def test_the_exponential_in_erfs_derivative_is_plain_or_recognised():
    equations = jax.make_jaxpr(jax.grad(jax.lax.erf))(1.0).eqns
    calls = [each for each in equations if internals.bodies_of(each)]
    plain = [each for each in equations if each.primitive is jax.lax.exp_p]
    assert len(plain) + sum(map(internals.is_gaussian, calls)) == 1
    assert not internals.is_gaussian(jax.make_jaxpr(jax.nn.relu)(1.0).eqns[0])


def test_a_traced_array_knows_the_equation_that_made_it():
    def look(x):
        equation, (first, second), position = internals.recorded_origin(jax.lax.mul(x, 2.0))
        return equation.primitive, first is x, internals.recorded_origin(second).val, position

    assert seen_under(jax.make_jaxpr, look) == (jax.lax.mul_p, True, 2, 0)
    assert seen_under(jax.make_jaxpr, internals.recorded_origin) is None
    assert internals.recorded_origin(jnp.ones(2)) is None


def test_dead_code_goes_and_the_inputs_stay():
    constant = np.ones(2, np.float32)
    closed = jax.make_jaxpr(lambda x, y: (jnp.sin(x * constant), jnp.cos(y))[1])(constant, 0.0)
    live = internals.without_dead_code(closed.jaxpr)
    assert [equation.primitive for equation in live.eqns] == [jax.lax.cos_p]
    assert internals.eval_jaxpr(live, closed.consts, constant, 0.0) == [1]
    assert internals.without_dead_inputs(closed.jaxpr)[1] == [False, True]


def test_an_equation_knows_its_scopes_and_its_line():
    def scoped(x):
        with jax.named_scope("part"):
            return jax.lax.sin(x)

    equations = jax.make_jaxpr(jax.grad(scoped))(1.0).eqns
    assert set(map(internals.name_of, equations)) == {"jvp(part)", "transpose(jvp(part))"}
    assert (__file__, scoped.__code__.co_firstlineno + 2) in internals.lines_of(equations[0])


def test_unequal_symbolic_sizes_are_reported_with_the_frame_that_compares_them():
    (n,), seen = jax.export.symbolic_shape("n"), []

    def watcher(size, other, frame):
        if frame.f_code.co_filename == __file__:
            seen.append((str(size), other))

    with internals.watching_unequal_sizes(watcher):
        assert [n == 1, n != 2, n + 1 == 1 + n, (n,) == (3,)] == [False, True, True, False]
    assert n != 4
    assert seen == [("n", 1), ("n", 2), ("n", 3)]

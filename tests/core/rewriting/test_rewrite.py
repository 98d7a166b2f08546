"""The rewrite pass leaves every program working, and layers leave their paths in it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, nn, ops, optim
from fluxlet.ops.dense import dense
from tests.oracle import assert_close, normal


def masked_backward(y):
    mask = y > 0
    passed = jax.custom_vjp(lambda y: y)
    passed.defvjp(lambda y: (y, None), lambda _, dy: (dy * jax.lax.stop_gradient(mask),))
    return passed(y)


def masked_tangent(y):
    mask = y > 0
    passed = jax.custom_jvp(lambda y: y)
    passed.defjvp(lambda ys, dys: (ys[0], dys[0] * mask))
    return passed(y)


@pytest.mark.parametrize("masked", [masked_backward, masked_tangent])
def test_a_custom_derivative_may_close_over_a_traced_value(masked):
    slopes = fl.jit(lambda x: fl.gradient(lambda x: masked(2 * x).sum(), x))
    assert slopes(np.float32([-1, 1])).tolist() == [0, 2]


def slopes_from_tangents(x):
    for slope in (2.0, 3.0):
        passed = jax.custom_jvp(lambda y: y)

        @passed.defjvp
        def jvp(ys, dys):
            return ys[0], dys[0] * slope  # noqa: B023

        x = passed(x)
    return x


def slopes_from_residuals(x):
    for slope in (2.0, 3.0):
        passed = jax.custom_vjp(lambda y: y)
        passed.defvjp(lambda y: (y, slope), lambda kept, dy: (dy * kept,))  # noqa: B023
        x = passed(x)
    return x


@pytest.mark.parametrize("f", [slopes_from_tangents, slopes_from_residuals])
def test_a_custom_derivative_sees_a_loop_variable_as_it_was_at_the_call(f):
    assert fl.jit(lambda x: fl.gradient(f, x))(1.0) == 6


def test_an_operation_may_be_evaluated_while_compiling():
    def f(x):
        with jax.ensure_compile_time_eval():
            repeats = int(ops.relu(jnp.array([-1.0, 2.0])).sum())
        return jnp.tile(x, repeats)

    assert fl.jit(f)(jnp.ones(1)).tolist() == [1, 1]


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x + 0], ids=["returned", "computed on"])
def test_a_loss_may_pass_out_a_value_that_has_no_gradient(use):
    def step(x, labels):
        seen = []

        def loss(x):
            seen.append(labels.sum())
            return x.sum()

        return fl.gradient(loss, x), use(seen[-1])

    assert fl.jit(step)(np.float32([1]), np.int32([2, 3]))[1] == 5


def test_the_loss_runs_once_for_each_compilation():
    calls = []
    fl.jit(lambda x: fl.gradient(lambda x: (calls.append(1), x.sum())[1], x))(jnp.ones(2))
    assert calls == [1]


def test_a_function_that_jax_cached_under_the_pass_works_outside_it():
    cached = jax.jit(lambda x: ops.gelu(dense(x, jnp.eye(3))))
    x = normal(2, 3)
    assert_close(fl.jit(cached)(x), ops.gelu(x))
    assert_close(cached(x), ops.gelu(x))
    assert_close(jax.vmap(cached)(x[None])[0], ops.gelu(x))
    assert_close(*(jax.grad(lambda x, f=f: f(x).sum())(x) for f in (cached, ops.gelu)))


def test_jax_alone_sees_no_operation():
    assert "fluxlet_operation" not in str(jax.make_jaxpr(ops.gelu)(normal(2)))


class Net(fl.Module):
    def __init__(self):
        self.body = nn.Chain(nn.Dense(3, 3), inner=nn.Chain(nn.LayerNorm(3)))
        self.head = nn.Dense(3, 1)

    def __call__(self, x):
        return self.head(self.body(x))


def metadata(compiled, *args):
    return compiled.lower(*args).as_text(debug_info=True)


def test_operations_carry_the_path_of_their_layer():
    model, x = Net(), normal(2, 3)
    paths = [path for path in fl.modules(model) if path]
    assert "body.layers.inner.layers.0" in paths
    by_parts = fl.jit(lambda x: model.head(model.body(x)))
    for text in (metadata(fl.jit(model), x), metadata(by_parts, x)):
        assert all(f"/{path}/" in text for path in paths)


def test_a_step_has_the_paths_in_both_directions():
    def loss(model, x):
        return losses.mse(model["net"].head(model["net"].body(x)), x[:, :1])

    trainer = fl.Trainer({"net": Net()}, loss, optim.Descent(0.1))
    text = metadata(trainer._step.train, normal(2, 3))
    assert "/jvp(net.head)/" in text
    assert "/transpose(jvp(net.head))/" in text


def test_a_layer_made_while_tracing_names_its_own_parts():
    text = metadata(
        fl.jit(lambda x: nn.Chain(nn.Dropout(0.5), nn.GlobalMeanPool())(x)), normal(2, 4, 3)
    )
    assert "/layers.1/" in text

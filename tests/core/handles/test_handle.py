import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet.core import as_array, assign, mirror
from tests.core.models import Linear, Stack, X, total
from tests.oracle import assert_close, normal


def test_a_param_describes_its_array():
    p = fl.Param(np.ones((2, 3)))
    assert (p.shape, p.size, p.dtype, p.device) == ((2, 3), 6, np.float32, jax.devices()[0])
    assert (p.grad, p.trainable) == (None, True)
    assert fl.Param([1, 2]).dtype == np.float32
    assert not fl.Param(np.arange(2)).trainable
    assert not fl.Param(jnp.asarray(1.0)).value.weak_type


def test_numpy_memory_is_not_aliased():
    source = np.ones(1024, np.float32)
    made, assigned = fl.Param(source), fl.Param(np.zeros(1024))
    assigned.set_value(source)
    source[:] = 7
    assert float(made.max()) == float(assigned.max()) == 1


@pytest.mark.parametrize("bad", ["1.5", None, [None], np.array(["a"]), {}, fl.Module()])
def test_only_numbers_go_in_a_handle(bad):
    with pytest.raises(TypeError):
        fl.Param(bad)
    with pytest.raises((TypeError, ValueError)):
        fl.Param(1.0).set_value(bad)


def test_a_handle_does_not_wrap_a_handle():
    with pytest.raises(TypeError, match="tie"):
        fl.Param(fl.Param(1.0))


def test_integers_never_wrap():
    big = np.array([2**31])
    for use in (as_array, fl.Buffer, fl.Buffer([0]).set_value, fl.jit(lambda x: x), fl.cpu):
        with pytest.raises(ValueError, match="2147483648 does not fit"):
            use(big)


def test_set_value_keeps_shape_and_dtype():
    p = fl.f64(fl.Param(np.zeros(2)))
    p.set_value(np.array([0.1, 0.2]))
    assert p.value.tolist() == [0.1, 0.2]
    p.set_value([0.3, 0.7])
    assert p.value.tolist() == [0.3, 0.7]
    with pytest.raises(ValueError, match=r"shape \(2,\); got \(3,\)"):
        p.set_value(np.ones(3))
    with pytest.raises(TypeError, match="complex"):
        p.set_value(np.ones(2, np.complex64))
    with pytest.raises(TypeError, match="cannot hold"):
        fl.Buffer(0).set_value(0.5)


def test_a_buffer_changes_shape_only_outside_transforms():
    buffer = fl.Buffer(np.zeros(1))
    read = fl.jit(lambda: buffer.sum())
    assert read() == 0
    buffer.set_value(np.ones(3))
    assert read() == 3
    with pytest.raises(ValueError, match="only outside transforms"):
        fl.jit(lambda: buffer.set_value(jnp.ones(4)))()


def test_a_buffer_may_hold_a_jax_key():
    key = fl.Buffer(jax.random.key(0))
    advance = fl.jit(lambda: key.set_value(jax.random.fold_in(key.value, 1)))
    advance(), advance()
    expected = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 1), 1)
    restored = fl.load_state(fl.Buffer(jax.random.key(5)), fl.state(key))
    for twin in (pickle.loads(pickle.dumps(key)), fl.f16(key), fl.fmap(abs, key), restored):
        assert twin.value == expected


def test_assign_is_all_or_nothing():
    a, b = fl.Param(1.0), fl.Param(1.0)
    with pytest.raises(ValueError, match="shape"):
        assign({a: 2.0, b: np.ones(2)})
    assert float(a) == 1


@pytest.mark.parametrize("op", ["add", "sub", "mul", "truediv", "pow", "matmul", "lt", "eq", "ne"])
def test_arithmetic(op):
    op, a, b = getattr(operator, op), abs(normal(2, 2)), abs(normal(2, 2, seed=1))
    for result in (op(fl.Param(a), b), op(a, fl.Param(b)), op(jnp.asarray(a), fl.Buffer(b))):
        assert isinstance(result, jax.Array)
        assert_close(result, op(a, b))


def test_jax_functions_take_handles_and_gradients_flow_through_them():
    p = fl.Param(X)
    for f in (jnp.exp, jax.nn.relu, jnp.sum, lambda a: jnp.concatenate([a, a]), jax.jit(jnp.sin)):
        grad = fl.gradient(lambda p, f=f: f(p).sum(), p)[p]
        assert_close(grad, jax.grad(lambda a, f=f: f(a).sum())(X))


def test_in_place_operators_do_not_drop_the_handle():
    model = Linear()
    with pytest.raises(TypeError, match="set_value"):
        model.weight -= 1
    assert isinstance(model.weight, fl.Param)


def test_assignment_does_not_drop_the_handle():
    model = Linear()
    model.mean = mean = fl.Buffer(0.0)
    with pytest.raises(TypeError, match=r"\.mean\.set_value"):
        model.mean = 0.9 * model.mean + 0.1
    with pytest.raises(TypeError, match=r"\.bias\.set_value"):
        model.bias = np.zeros(3)
    model.bias, model.weight = None, fl.Param(X)
    assert (model.mean is mean, list(fl.state(model))) == (True, ["weight", "mean"])


def test_grad_slots():
    p, unused = fl.Param([1.0, 2.0]), fl.Param(1.0)
    for _ in range(2):
        fl.backward(lambda: (p * p).sum(), fl.params(p, unused))
    assert (p.grad.tolist(), unused.grad) == ([4, 8], None)
    p.zero_grad()
    assert p.grad is None
    p.set_grad(np.ones(2))
    with pytest.raises(ValueError, match="gradient"):
        p.set_grad(np.ones(3))
    p.freeze()
    assert (p.grad, p.trainable) == (None, False)
    with pytest.raises(ValueError, match="does not train"):
        p.set_grad(np.ones(2))
    assert p.unfreeze().trainable


def test_a_transposed_view_is_live():
    p = fl.Param(normal(2, 3))
    view = p.T
    view.set_value(normal(3, 2))
    assert_close(p.value, normal(3, 2).T)
    view.set_grad(normal(3, 2))
    assert_close(p.grad, view.grad.T)
    assert view.shape == (3, 2)
    assert view.T is p
    view.freeze()
    assert not p.trainable


def test_a_mirror_follows_every_write():
    p, master = fl.f16(fl.Param(1.0)), fl.Buffer(1.0)
    halve = fl.jit(lambda: p.set_value(p / 2))
    halve()
    mirror(p, master)
    halve()
    assert float(master) == 0.25
    fl.load_params(p, [3.0])
    assert (float(master), master.dtype) == (3, np.float32)


def autoencoder():
    encoder, decoder, twice = Linear(3, 2), Linear(2, 3), Linear()
    decoder.weight = encoder.weight.T
    return Stack(twice, encoder, decoder, twice)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: fl.f32(fl.f64(model)),
        lambda model: fl.to_device(model, jax.devices()[1]),
        lambda model: fl.load_state(autoencoder(), fl.state(model)),
        lambda model: fl.destructure(model)[1](fl.destructure(model)[0]),
        fl.jit(lambda model: fl.fmap(lambda a: a * 1, model)),
    ],
)
def test_a_tie_is_one_param_with_summed_gradients(duplicate):
    model = duplicate(autoencoder())
    twice, encoder, decoder, again = model.layers
    assert twice is again
    assert decoder.weight.T is encoder.weight
    found = fl.params(model)
    assert len(found) == 5

    def untied(w, b, e, eb, db):
        return jnp.tanh(jnp.tanh(jnp.tanh(jnp.tanh(X @ w + b) @ e + eb) @ e.T + db) @ w + b).sum()

    expected = jax.grad(untied, range(5))(*(p.value for p in fl.params(autoencoder())))
    grads = fl.gradient(total, model, X)
    for param, oracle in zip(found, expected, strict=True):
        assert_close(grads[param], oracle)
    assert_close(grads["layers.2.weight"], expected[2].T)
    assert_close(grads["layers.3.bias"], expected[1])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent_and_keeps_flags_and_bits(duplicate):
    model = fl.testmode(fl.f64(Linear()))
    model.bias.freeze().set_value([0.1, 0.2, 0.3])
    twin = duplicate(model)
    model.bias.set_value(np.zeros(3))
    assert twin.bias.value.tolist() == [0.1, 0.2, 0.3]
    assert (twin.bias.trainable, twin.weight.trainable) == (False, True)
    assert "test mode" in repr(twin)

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import fluxlet as fl
from fluxlet import optim
from fluxlet.core import peek
from fluxlet.placement.mesh import DATA_AXIS, data_mesh
from tests.core.models import Counter, Linear, Stack, X, total, values
from tests.oracle import assert_close


@fl.jit
def doubled(x):
    return 2 * x


def test_a_model_that_holds_a_decorated_function_pickles():
    assert pickle.loads(pickle.dumps(Stack(doubled))).layers[0] is doubled


def test_the_function_is_traced_once_for_each_program():
    model, traces = Linear(), []
    compiled = fl.jit(lambda x: traces.append(len(x)) or model(x))
    for _ in range(3):
        compiled(X), compiled(X[:2])
    assert traces == [4, 2]
    assert compiled.reason == "argument 0 changed from float32[4, 3] to float32[2, 3]"


def test_python_changes_to_a_model_are_repeated_or_refused():
    class Steps(fl.Module):
        count = 0

        def __call__(self, x):
            self.count += 1
            return x * self.count

    compiled = fl.jit(Steps())
    assert [compiled(1.0) for _ in range(3)] == [1, 2, 3]

    model = Linear()
    freezing = fl.jit(lambda: fl.freeze(model)(X))
    for _ in range(2):
        fl.unfreeze(model)
        freezing()
        assert not model.bias.trainable
    for leak in (lambda: model(X), lambda: fl.Buffer(0.0)):
        with pytest.raises(ValueError, match=r"stored a traced value in .*model\.last"):
            fl.jit(lambda leak=leak: setattr(model, "last", leak()))()
        assert not hasattr(model, "last")


def test_a_failed_call_changes_nothing():
    model = fl.trainmode(Stack(Counter(), Linear(5, 5)))
    with pytest.raises(TypeError, match=r"Linear at layers\.1"):
        fl.jit(model)(X)
    assert int(model.layers[0].calls) == 0


def test_a_failed_callback_changes_nothing():
    p = fl.Param(1.0)

    def check(x):
        if x < 0 < p:  # A callback may read handles.
            raise ValueError("negative")

    @fl.jit
    def step(x):
        jax.experimental.io_callback(check, None, x)
        p.set_value(p + x)

    step(1.0)
    with pytest.raises(Exception, match="negative"):
        step(-1.0)
    assert float(p) == 2


def test_arrays_that_others_hold_are_never_donated():
    start = jnp.ones(3)
    p, q = fl.Param(start), fl.Param(start)

    @fl.jit
    def step():
        old, new = p.value, p + 1
        p.set_value(new), q.set_value(q * 0 + new)
        return old, new

    held = [start]
    for _ in range(3):
        held += [*step(), p.value, np.asarray(q), fl.state(p)[""], fl.cpu(p)]
    step(), step()
    expected = [1, *(n + (i > 0) for n in (1, 2, 3) for i in range(6))]
    assert [float(array[0]) for array in held] == expected


def test_a_step_reuses_the_memory_of_arrays_that_nobody_holds():
    p = fl.Param(np.ones(1000))
    step = fl.jit(lambda: p.set_value(p + 1))
    step()
    before = peek(p)
    step()
    assert before.is_deleted()
    assert float(p[0]) == 3


@pytest.mark.parametrize("style", ["update", "step", "accumulate"])
def test_a_compiled_training_step_matches_an_eager_one(style):
    def train(transform):
        model = Stack(Linear(), Counter())
        opt = optim.setup(optim.Momentum(0.1), model)
        backward = transform(lambda x: fl.backward(total, model, x))
        step = {
            "update": transform(lambda x: opt.update(fl.gradient(total, model, x))),
            "step": transform(lambda x: (backward(x), opt.step())),
            "accumulate": lambda x: (backward(x), backward(-2 * x), opt.step()),
        }[style]
        for _ in range(3):
            step(X)
        assert all(p.grad is None for p in fl.params(model))
        return values(model)

    for compiled, eager in zip(train(fl.jit), train(lambda f: f), strict=True):
        assert_close(compiled, eager)


def test_a_compiled_function_is_differentiable_and_stays_in_the_tree():
    class Method(Linear):
        @fl.jit
        def __call__(self, x):
            return super().__call__(x)

    expected = fl.gradient(total, Stack(Linear(), Linear()), X)
    grads = fl.gradient(total, Stack(fl.jit(Linear()), Method()), X)
    for actual, oracle in zip(grads.values(), expected.values(), strict=True):
        assert_close(actual, oracle)


def test_a_numpy_argument_may_be_refilled_as_soon_as_the_call_returns():
    # Only aligned memory is shared with JAX, and only a long program is run in the background.
    memory = np.zeros(256 * 256 + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][: 256 * 256].reshape(256, 256)
    compiled, results = fl.jit(lambda x: (x @ x).mean()), []
    for number in range(20):
        buffer[:] = number
        results.append(compiled(buffer))
    assert_close(results, 256 * np.arange(20) ** 2)


def test_debug_nans_raises_and_changes_nothing():
    p = fl.Param(0.0)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="div"):
        fl.jit(lambda: p.set_value(p / p))()
    assert float(p) == 0


def test_jax_settings_are_respected():
    compiled = fl.jit(lambda x: x + 0)
    assert compiled(np.ones(1)).dtype == np.float32
    with jax.enable_x64():
        assert compiled(np.ones(1)).dtype == np.float64
    with jax.default_device(jax.devices()[1]):
        assert compiled(np.ones(1)).device == jax.devices()[1]
    with jax.disable_jit():
        assert fl.jit(lambda x: float(x))(1.0) == 1


def test_sharded_handles_keep_their_sharding_and_replicas_draw_their_own_masks():
    mesh = data_mesh(jax.devices()[:2])
    rows, whole = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([DATA_AXIS], []))
    split, shared = fl.Param(X).to_device(rows), fl.Param(X).to_device(whole)
    dropout = fl.to_device(fl.trainmode(fl.nn.Dropout(0.5)), whole)

    @fl.jit
    def step(x):
        split.set_value(split + shared), shared.set_value(split.value)
        return dropout(x)

    with jax.set_mesh(mesh):
        for _ in range(2):
            y = step(jax.device_put(np.ones((2, 64), np.float32), rows))
            split.set_value(np.asarray(split))
    assert (split.sharding, shared.sharding, step.compilations) == (rows, whole, 1)
    assert_close(split, 4 * X)
    assert (np.asarray(y)[0] != np.asarray(y)[1]).any()

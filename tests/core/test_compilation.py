import dataclasses
import functools
import gc
import pickle
import random
import threading
import types
import weakref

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

EDITS = {
    "weight": lambda m: m.layers[0].weight.set_value(X[:3]),
    "attribute": lambda m: setattr(m.layers[0], "scale", 2.0),
    "param": lambda m: setattr(m.layers[0], "bias", fl.Param(X[0])),
    "bare array": lambda m: setattr(m.layers[0], "scale", X.copy()),
    "in place": lambda m: m.layers[0].scale.fill(0.5),
    "layer": lambda m: m.layers.__setitem__(0, Linear(seed=5)),
    "append": lambda m: m.layers.append(jnp.exp),
    "pop": lambda m: m.layers.pop(),
    "reorder": lambda m: m.layers.reverse(),
    "tie": lambda m: setattr(m.layers[1], "weight", m.layers[0].weight.T),
}


class Owner:
    def __init__(self, model):
        self.model, self.steps = model, 0

    def predict(self, x):
        return self.run(x)

    def run(self, x):
        return self.model(x)


def by_reflection(model):
    holder = types.SimpleNamespace(**{"the model": model})
    return lambda x: vars(holder)["the model"](x)


ROUTES = {
    "itself": fl.jit,
    "closure": lambda model: fl.jit(lambda x: model(x)),
    "argument": lambda model: functools.partial(fl.jit(lambda m, x: m[0](x)), [model]),
    "method": lambda model: fl.jit(Owner(model).predict),
    "nested": lambda model: fl.jit(fl.remat(fl.jit(model))),
    "reflection": lambda model: fl.jit(by_reflection(model)),
}


@pytest.mark.filterwarnings("ignore:.*compiled 8 times")
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_next_call_sees_every_edit(route):
    model = Stack(Linear(), Linear(seed=1))
    compiled = route(model)
    for name, edit in EDITS.items():
        before = compiled(X)
        edit(model)
        assert not np.allclose(compiled(X), before), name
        assert_close(compiled(X), model(X))


def test_compiling_again_and_again_warns_once_and_says_why():
    model = Linear()
    compiled = fl.jit(lambda: model.scale)
    with pytest.warns(RuntimeWarning, match=r"8 times.*model\.scale changed from 6 to 7") as caught:
        results = [setattr(model, "scale", scale) or compiled() for scale in range(10)]
    assert (results, len(caught)) == (list(range(10)), 1)


SCALE = 1.0


def test_globals_closures_and_settings_are_watched(monkeypatch):
    @dataclasses.dataclass
    class Config:
        shift: float = 0.0

    class Base(fl.Module):
        power = 1

        def __call__(self, x):
            return x**self.power * SCALE + self.options.offset

    model, config, factor = Base(), Config(), 1.0
    model.options = types.SimpleNamespace(offset=0.0)
    compiled = fl.jit(lambda x: model(x) * factor + config.shift)
    assert compiled(2.0) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert compiled(2.0) == 6
    factor = 10.0
    assert compiled(2.0) == 60
    config.shift = 1.0
    assert compiled(2.0) == 61
    Base.power = 2
    assert compiled(2.0) == 121
    model.options.offset = 1.0
    assert compiled(2.0) == 131
    assert "options.offset changed from 0.0 to 1.0" in compiled.reason


class Settings:
    scale = 1.0


SHARED = Settings()


class Scaled(fl.Module):
    def by_shared(self, x):
        return x * SHARED.scale


def scaled(settings, x):
    return x * settings.scale


def through_a_helper(settings):
    return lambda x: scaled(settings, x)


@pytest.mark.parametrize(
    "route",
    [
        lambda s: (scaled, s),
        lambda s: (lambda held, x: scaled(held["s"], x), {"s": s}),
        lambda s: (through_a_helper(s),),
        lambda s: (lambda x: x * getattr(s, "scale", 1.0),),
    ],
    ids=["argument", "inside an argument", "helper", "getattr"],
)
@pytest.mark.parametrize("make", [Settings, lambda: types.SimpleNamespace(scale=1.0)])
def test_a_plain_object_is_watched_wherever_it_is_handed(route, make):
    settings = make()
    f, *args = route(settings)
    compiled = fl.jit(f)
    assert compiled(*args, 3.0) == 3
    settings.scale, settings.unread = 2.0, 0
    assert compiled(*args, 3.0) == 6
    settings.unread = 1
    assert (compiled(*args, 3.0), compiled.compilations) == (6, 2)


def test_an_attribute_that_appears_later_is_seen():
    settings = types.SimpleNamespace()
    compiled = fl.jit(lambda x: x * getattr(settings, "scale", 1.0))
    assert compiled(3.0) == 3
    settings.scale = 2.0
    assert compiled(3.0) == 6


def test_any_method_of_a_model_that_is_passed_is_watched(monkeypatch):
    compiled, model = fl.jit(lambda model, x: model.by_shared(x)), Scaled()
    assert compiled(model, 3.0) == 3
    monkeypatch.setattr(SHARED, "scale", 2.0)
    assert compiled(model, 3.0) == 6


@fl.jit
def doubled(x):
    return 2 * x


def test_a_model_that_holds_a_decorated_function_pickles():
    assert pickle.loads(pickle.dumps(Stack(doubled))).layers[0] is doubled


def test_what_does_not_matter_compiles_nothing():
    owner = Owner(Stack(Linear()))
    compiled, layer = fl.jit(owner.predict), owner.model.layers[0]
    compiled(X)
    owner.steps += 1
    layer.weight.set_value(X[:3])
    layer.scale = float("1")
    compiled(jnp.asarray(X)), compiled(X.astype(np.float64)), compiled(fl.cpu(X))
    assert compiled.compilations == 1
    for _ in range(3):
        for change in (fl.freeze, fl.unfreeze, fl.testmode, lambda m: fl.testmode(m, None)):
            change(layer)
            compiled(X)
    assert compiled.compilations == 3


def test_one_program_serves_every_model_of_a_structure_and_keeps_none_alive():
    compiled = fl.jit(total)
    for seed in range(3):
        model = Linear(seed=seed)
        assert_close(compiled(model, X), total(model, X))
    assert compiled.compilations == 1
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def test_results_refer_to_the_model_that_was_passed():
    compiled = fl.jit(lambda model: (model, fl.gradient(total, model, X)))
    for model in (Linear(), Linear(seed=1)):
        same, grads = compiled(model)
        assert same is model
        assert_close(grads[model.bias], fl.gradient(total, model, X)["bias"])


def test_an_optimiser_never_updates_a_model_that_is_not_its_own():
    model = Linear()
    opt = optim.setup(optim.Adam(), model)
    step = fl.jit(lambda model: opt.update(fl.gradient(total, model, X)))
    step(model)
    with pytest.raises((ValueError, KeyError), match="optimiser"):
        step(Linear())


def test_a_table_keyed_by_params_is_not_applied_to_another_model():
    model = Linear()
    factors = {model.bias: 2.0}
    compiled = fl.jit(lambda model: factors.get(model.bias, 1.0))
    assert (compiled(model), compiled(Linear())) == (2, 1)


def test_floats_are_traced_and_the_rest_is_static():
    compiled = fl.jit(lambda x, n=1, *, name=None: (x * jnp.ones(n), name))
    assert compiled(1.0)[0] + compiled(2.0)[0] == 3
    assert compiled.compilations == 1
    assert compiled(1.0, 2)[0].shape == (2,)
    assert compiled(1.0, name="a")[1] == "a"
    assert compiled(1.0, name=True)[1] is True
    assert compiled(1.0, name=1)[1] is not True
    assert compiled.reason == "argument name changed from True to 1"
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"fl\.cond"):
        fl.jit(lambda x: 1 if x else 0)(1.0)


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


@pytest.mark.parametrize(
    "rng", [np.random.default_rng(0), np.random.RandomState(0), random.Random()]
)
def test_a_host_generator_is_refused(rng):
    model = Linear()
    model.rng = rng
    with pytest.raises(TypeError, match=r"rng is a .*fl\.next_key"):
        fl.jit(model)(X)


@pytest.mark.parametrize(
    "draw", [lambda: np.random.normal(), lambda: random.random(), np.random.normal, random.random]
)
def test_the_global_host_generators_are_refused(draw):
    with pytest.raises(TypeError, match=r"fl\.next_key"):
        fl.jit(lambda x: x + draw())(X)


@pytest.mark.parametrize(
    "run", [lambda f: fl.vmap(f)(X), lambda f: fl.scan(lambda c, x: (c, f(x)), None, X)]
)
def test_examples_and_iterations_do_not_share_one_host_draw(run):
    with pytest.raises(TypeError, match=r"drew from numpy\.random"):
        run(lambda x: x + np.random.normal())


def test_draws_in_another_thread_are_not_blamed_on_the_function():
    loader = threading.Thread(target=np.random.normal)

    def f(x):
        loader.start()
        loader.join()
        return x * np.pi + 0 * jax.random.normal(fl.next_key())

    assert_close(fl.jit(f)(X), X * np.pi)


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

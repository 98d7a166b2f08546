import copy
import pickle

import jax
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, optim
from tests.core.models import Linear, X, total
from tests.oracle import assert_close


@pytest.mark.parametrize(
    ("cast", "real", "statistics", "complex_"),
    [
        (fl.f16, "float16", "float32", "complex64"),
        (fl.bf16, "bfloat16", "float32", "complex64"),
        (fl.f32, "float32", "float32", "complex64"),
        (fl.f64, "float64", "float64", "complex128"),
    ],
)
def test_only_floating_arrays_are_converted(cast, real, statistics, complex_):
    norm, key = nn.BatchNorm(2), jax.random.key(0)
    tree = [norm.weight, fl.Buffer(X), X, norm.var, fl.Param(1j), fl.Buffer(1), X > 0, key]
    expected = [real, real, real, statistics, complex_, "int32", "bool", key.dtype.name]
    assert [each.dtype.name for each in cast(fl.f64(tree))] == expected
    assert norm.weight.dtype == np.float32


def test_float64_needs_no_setting_and_changes_no_default():
    model, x = fl.f64(Linear()), fl.f64(X / np.float64(3))
    grad = fl.jit(lambda x: fl.gradient(total, model, x))(x)["weight"]
    weight, bias, x = np.asarray(model.weight), np.asarray(model.bias), X / np.float64(3)
    assert_close(grad, x.T @ (1 - np.tanh(x @ weight + bias) ** 2), tolerance=1e-14)
    assert jax.numpy.ones(1).dtype == Linear().weight.dtype == np.float32


def test_python_floats_keep_their_digits_beside_float64():
    one = fl.f64(fl.Param(1.0))
    assert (one * 0.1).item() == fl.jit(lambda: one * 0.1)().item() == 0.1


def test_a_compiled_function_can_take_the_argmax_of_float64():
    p = fl.f64(fl.Param([1.0, 3.0, 2.0]))
    assert fl.jit(lambda: p.value.argmax())() == 1


def test_argmax_and_argmin_of_float64_work_uncompiled():
    x = fl.f64(np.array([1.0, 1 + 1e-12, 1 - 1e-12]))
    assert (x.argmax(), x.argmin(), x.argmax().dtype) == (1, 2, np.int32)


def test_host_arguments_keep_their_digits_in_a_float64_program_only():
    scaled, x = fl.jit(lambda p, x, s: p * x * s), np.full(2, 0.1)
    for _ in range(2):
        assert scaled(fl.f64(fl.Param(1.0)), x, 0.3).tolist() == [0.1 * 0.3] * 2
        assert scaled(fl.Param(1.0), x, 0.3).dtype == np.float32
    slope = fl.gradient(lambda p: scaled(p, x, 0.3).sum(), fl.f64(np.ones(())))
    assert slope.item() == 2 * 0.1 * 0.3


def test_gradients_flow_through_a_cast():
    model = Linear()
    grad = fl.gradient(lambda m: total(fl.bf16(m), fl.bf16(X)), model)["bias"]
    assert grad.dtype == np.float32
    assert_close(grad, fl.gradient(total, model, X)["bias"], tolerance=0.05)


def test_a_full_precision_param_stays_float32_in_casts_copies_and_views():
    param = fl.Param(np.ones((2, 2)), full_precision=True)
    for same in (param, copy.deepcopy(param), pickle.loads(pickle.dumps(param)), fl.f64(param)):
        halved = fl.bf16({"view": same.T, "other": fl.Param(1.0)})
        assert (halved["view"].dtype.name, halved["other"].dtype.name) == ("float32", "bfloat16")


def test_mixed_precision_reads_a_full_precision_param_as_it_is():
    model = {"year": fl.Param(2021.0, full_precision=True), "other": fl.Param(2021.0)}

    def loss(model, x):
        return 0.0 * model["other"], {name: param.value for name, param in model.items()}

    trainer = fl.Trainer(model, loss, optim.Descent(0), precision="bf16")
    assert trainer.evaluate([np.ones(1)]) == {"loss": 0, "year": 2021, "other": 2024}
    model["other"].full_precision = True
    assert trainer.evaluate([np.ones(1)])["other"] == 2021

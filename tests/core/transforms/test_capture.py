import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fluxlet as fl
from fluxlet import nn, ops

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def close(found, expected):
    assert np.shape(found) == np.shape(expected)
    assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def affine(layer, x):
    return x @ np.asarray(layer.weight.value, np.float64) + np.asarray(layer.bias.value)


def mlp():
    return nn.Chain(nn.Dense(4, 4), ops.relu, nn.Dense(4, 4))


class Calls(fl.Module):
    def __init__(self, how, layer=None):
        self.how, self.layer = how, layer or nn.Dense(4, 4)

    def __call__(self, x):
        return self.how(self.layer, x)


@pytest.fixture(params=[lambda f: f, fl.jit], ids=["eager", "jit"])
def run(request):
    return request.param


def test_outputs_of_modules_and_functions_follow_the_weights(run):
    model = mlp()
    captured = run(fl.capture(model, ["layers.1", "layers.0"]))
    for _ in range(2):
        y, found = captured(X)
        assert list(found) == ["layers.0", "layers.1"]
        close(found["layers.0"], affine(model[0], X))  # Without the ReLU that is fused into it.
        close(found["layers.1"], np.maximum(affine(model[0], X), 0))
        close(y, affine(model[2], found["layers.1"]))
        model[0].bias.set_value(np.ones(4))


def test_each_kind_of_select():
    model = nn.Chain(body=mlp(), head=nn.Dense(4, 4, ops.tanh))

    def paths(select):
        return list(fl.capture(model, select)(X)[1])

    assert paths("layers.*") == paths("layers") == ["layers.body", "layers.head"]
    nested = ["layers.body", "layers.body.layers.2"]
    assert paths(nested) == paths([model.body[2], model.body]) == nested
    assert paths(lambda path, _: "head" in path) == ["layers.head"]
    assert len(paths(lambda _, layer: isinstance(layer, nn.Dense))) == 3
    for select, message in (("tail", "selects no layer"), ([], "no layer"), (model, "anyway")):
        with pytest.raises(ValueError, match=message):
            fl.capture(model, select)


def test_a_layer_does_not_bring_the_other_places_of_its_parts():
    def built():
        return nn.Chain(nn.Dense(4, 4, ops.relu), nn.Dense(4, 4, ops.relu), ops.relu)

    model = built()
    assert list(fl.capture(model, model[0])(X)[1]) == ["layers.0"]
    assert list(fl.capture(model, model[2])(X)[1]) == ["layers.2"]
    assert list(fl.capture(model, [model[1], model[2]])(X)[1]) == ["layers.1", "layers.2"]
    with pytest.raises(ValueError, match="not from a copy"):
        fl.capture(model, built()[0])
    tied = nn.Chain(model, model[0])
    assert list(fl.capture(tied, model)(X)[1]) == ["layers.0"]


def test_a_transform_and_the_layer_in_it_can_both_be_selected():
    model = nn.Chain(fl.remat(nn.Dense(4, 4)))
    y, found = fl.capture(model, lambda *_: True)(X)
    close([found["layers.0"], found["layers.0.function"]], [y, y])


def test_a_tied_layer_gives_each_place_its_own_output(run):
    shared = nn.Dense(4, 4)
    model = nn.Chain(shared, Calls(lambda layer, x: layer(x), shared), shared)
    _, found = run(fl.capture(model, shared))(X)
    x = X
    assert list(found) == ["layers.0", "layers.1.layer", "layers.2"]
    for output in found.values():
        close(output, x := affine(shared, x))


def test_several_calls_give_a_list_and_a_base_class_is_no_second_call(run):
    class Doubled(nn.Dense):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = Calls(lambda layer, x: layer(layer(x)), Doubled(4, 4))
    y, found = run(fl.capture(model, "layer"))(X)
    first, second = found["layer"]
    close(first, 2 * affine(model.layer, X))
    close(second, y)


@pytest.mark.parametrize("transform", [fl.remat, fl.jit, fl.vmap])
def test_values_and_gradients_leave_a_transform(run, transform):
    model = Calls(lambda layer, x: jnp.tanh(layer(x)), transform(nn.Dense(4, 4)))
    dense, captured = model.layer.function, fl.capture(model, "layer")

    def loss(_):
        output = captured(X)[1]["layer"]
        return (output**2).sum(), output

    (_, output), grads = run(lambda: fl.value_and_gradient(loss, model, has_aux=True))()
    close(output, affine(dense, X))
    close(grads[dense.weight], 2 * X.T @ affine(dense, X))


def test_a_scan_stacks_the_outputs(run):
    def thrice(layer, x):
        return fl.scan(lambda x, _: (layer(x), None), x, length=3)[0]

    model, x = Calls(thrice), X
    _, found = run(fl.capture(model, "layer"))(X)
    close(found["layer"], [x := affine(model.layer, x) for _ in range(3)])


def test_a_trace_that_is_thrown_away_adds_no_output():
    def widened(layer, x):  # The carry changes its type, so the body is traced twice.
        return fl.scan(lambda total, row: (total + layer(row).sum(), None), 0, x)[0]

    model = Calls(widened)
    close(fl.capture(model, "layer")(X)[1]["layer"], affine(model.layer, X))


@pytest.mark.parametrize(
    ("model", "select", "message"),
    [
        (lambda: nn.WeightNorm(nn.Dense(4, 4)), "layer", "saw no call of 'layer'"),
        (lambda: nn.Dense(4, 4, ops.relu), "activation", "saw no call of 'activation'"),
        (lambda: Calls(lambda f, x: x @ f.weight), "layer", "saw no call of 'layer'"),
        (lambda: Calls(lambda f, x: fl.cond(True, f, lambda x: x, x)), "layer", "'layer'.*fl.cond"),
        (lambda: Calls(lambda f, x: jax.vmap(f)(x)), "layer", "'layer'.*JAX's own"),
    ],
)
def test_an_output_that_cannot_be_had_raises(model, select, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fl.capture(model(), select)(X)


def test_add_gives_the_gradient_for_each_output(run):
    model = mlp()

    def score(add):
        return fl.capture(model, list(add), add=add)(X)[0][:, 0].sum()

    zeros = {"layers.0": jnp.zeros((3, 4)), "layers.1": jnp.zeros((3, 4))}
    grads = run(lambda: fl.gradient(score, zeros))()
    slope = np.broadcast_to(model[2].weight.value[:, 0], (3, 4))
    close(grads["layers.1"], slope)
    close(grads["layers.0"], slope * (affine(model[0], X) > 0))
    with pytest.raises(ValueError, match=r"shape \(2, 3, 4\) for 'layers.0'"):
        score({"layers.0": np.zeros((2, 3, 4))})
    with pytest.raises(ValueError, match=r"add has 'layers\.2'"):
        fl.capture(model, "layers.0", add={"layers.2": 0.0})


def test_it_is_a_layer_that_nests_trains_and_pickles():
    inner = fl.capture(mlp(), "layers.0")
    model = pickle.loads(pickle.dumps(Calls(first_output, inner)))
    assert len(fl.params(model)) == 4
    y, found = fl.capture(model, "layer.function.layers.0")(X)
    close(found["layer.function.layers.0"], y)
    assert fl.output_shape(model, (3, 4)) == (3, 4)


def first_output(layer, x):
    return layer(x)[1]["layers.0"]


def test_a_method_with_keywords_and_a_tuple_of_outputs():
    class Reader(fl.Module):
        def __init__(self):
            self.rnn = nn.GRU(4, 2)

        def last(self, x, *, lengths):
            return self.rnn(x, lengths=lengths, return_state=True)[1]

    y, found = fl.capture(Reader().last, "rnn")(X[None], lengths=[2])
    outputs, state = found["rnn"]
    close(state, y)
    close(outputs[:, 1], y)

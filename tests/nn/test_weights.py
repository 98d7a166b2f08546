"""How layers make, share and check their weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from tests.oracle import assert_close, normal


def test_init_and_bias_take_arrays_initialisers_and_params():
    given = nn.Dense(2, 1, init=[[1], [2]], bias=np.array([3]))
    assert given(np.array([[1, 10]])).tolist() == [[24]]
    tied = nn.Dense(2, 1, init=given.weight, bias=given.bias)
    assert tied.weight is given.weight
    assert tied.bias is given.bias
    for init in (nn.init.ones, np.ones, jax.nn.initializers.ones):
        layer = nn.Dense(2, 1, init=init, bias=init)
        assert [(p.dtype, p.value.min()) for p in fl.params(layer)] == [(np.float32, 1)] * 2


@pytest.mark.parametrize("size", [2, ...])
def test_a_transposed_tie_sums_its_gradients(size):
    w, x = normal(3, 2), normal(4, 3)
    encoder = nn.Dense(3, 2, bias=False, init=w)
    model = nn.Chain(encoder, nn.Dense(size, 3, bias=False, init=encoder.weight.T))
    fl.autosize(model, x.shape)
    grads = fl.jit(lambda: fl.gradient(lambda m: m(x).sum(), model))()
    assert len(grads) == 1
    assert_close(grads[encoder.weight], (x.sum(0)[:, None] + x.sum(0)[None]) @ w)


def test_float64_layers_lose_no_bit_of_a_numpy_input():
    x = np.array([[1 + 2.0**-40]])
    assert fl.f64(nn.Dense(1, 1, init=nn.init.ones))(x).item() == x.item()


def test_a_complex_input_keeps_its_imaginary_part():
    assert nn.Dense(1, 1, init=nn.init.ones)(np.array([[2j]])).item() == 2j


class Fused(fl.Module):
    def __init__(self):
        self.w, self.b, self.alpha = (fl.Param(np.ones(shape)) for shape in ((1, 1, 2, 2), 2, ()))

    def __call__(self, x):
        return ops.conv_bias_act(x, self.w, self.b, z=x, alpha=self.alpha)


@pytest.mark.parametrize(
    "layer",
    [
        nn.ConvTranspose((1, 1), 2, 2, init=nn.init.ones),
        nn.Scale(2),
        nn.Bilinear(2, 2, 2, init=nn.init.ones),
        nn.Chain(lambda x: x[:1, :2, :2], nn.Scale(2), nn.Upsample(size=(1, 4097))),
        nn.SkipConnection(nn.Chain(lambda x: x[:1, :1, :1], nn.Scale(2))),
        Fused(),
    ],
    ids=["bias", "Scale", "Bilinear", "Upsample", "broadcast branch", "conv_bias_act"],
)
def test_half_precision_sums_the_gradient_of_every_pixel(layer):
    def gradients(model, x):
        grads = fl.gradient(lambda m: m(x).astype(np.float32).sum(), model)
        return jnp.concatenate([gradient.ravel() for gradient in grads.values()])

    half, x = fl.bf16(layer), np.ones((16, 16, 16, 2), np.float32)
    run = fl.jit(lambda x: (gradients(half, x.astype(jnp.bfloat16)), gradients(layer, x)))
    assert_close(*run(x), 1e-2)


def test_a_layer_with_weights_may_be_an_activation():
    layer = nn.Dense(2, 3, nn.Scale(3, bias=False))
    assert "activation.weight" in fl.params(layer).paths


def test_a_subclass_with_its_own_constructor_prints_what_it_adds():
    class Adapted(nn.Dense):
        def __init__(self, size):
            super().__init__(size, size)
            self.adapter = nn.Dense(size, 1)

    assert "adapter=Dense(3, 1)" in repr(Adapted(3))


def test_bilinear_takes_two_inputs_or_a_pair():
    layer, x, y = nn.Bilinear(2, 3, 4, bias=False), normal(5, 2), normal(5, 3)
    expected = np.einsum("ni,nj,ijk->nk", x, y, layer.weight.value)
    for result in fl.jit(lambda: (layer(x, y), layer((x, y))))():
        assert_close(result, expected)


def test_weight_norm_starts_as_its_layer_and_leaves_it_alone():
    layer, x = nn.Dense(3, 2), normal(4, 3)
    weight, normed = layer.weight, nn.WeightNorm(layer)
    assert_close(*fl.jit(lambda: (normed(x), layer(x)))())
    assert layer.weight is weight


def test_weight_norm_serves_a_users_layer():
    class Product(fl.Module):
        def __init__(self):
            self.w = fl.Param(np.float32([[3], [4]]))

        def __call__(self, x):
            return x @ self.w.value + (self.w.T @ x.T).T

    model = nn.WeightNorm(Product(), "w")
    grads = fl.jit(lambda: fl.gradient(lambda m: m(np.float32([[1, 0]])).sum(), model))()
    params, state, apply = fl.functional(model)
    raw = jax.jit(jax.grad(lambda p: apply(p, state, np.float32([[1, 0]]))[0].sum()))(params)
    assert_close(grads["gain"], [1.2])
    assert_close(raw["gain"], [1.2])
    assert_close(grads["layer.w"], [[1.28], [-0.96]])


def test_building_a_model_compiles_nothing(caplog):
    with jax.log_compiles():
        nn.Chain(
            nn.Conv((3, 3), 13, 17),
            nn.BatchNorm(17),
            nn.Dropout(0.1),
            nn.WeightNorm(nn.Dense(17, 19, bias=np.arange(19))),
            nn.Embedding(23, 19, padding_idx=0),
            nn.GRU(19, 29, hidden_init=nn.init.orthogonal),
            nn.TransformerBlock(29, 1, dropout=0.1),
        )
        assert "Compiling" not in caplog.text
        jnp.zeros((13, 17, 19))
        assert "Compiling" in caplog.text


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: nn.Dense(2.0, 3), TypeError, "in_features to be an int; got 2.0"),
        (lambda: nn.Dense(2, 0), ValueError, "out_features to be positive"),
        (lambda: nn.Dense(2, ...), TypeError, "out_features to be an int"),
        (lambda: nn.Dense(2, 3, False), TypeError, "activation to be a function"),
        (lambda: nn.Dense(2, 3, init=np.ones((3, 2))), ValueError, r"\(2, 3\).*Transpose"),
        (lambda: nn.Dense(2, 3, bias=np.ones(2)), ValueError, r"bias of shape \(3,\)"),
        (lambda: nn.Dense(2, 3, init="zeros"), TypeError, "an initialiser, an array"),
        (lambda: nn.Conv(3, 8, 3), TypeError, r"such as \(3, 3\)"),
        (lambda: nn.Conv((3, 3), 3, 8, groups=2), ValueError, "multiples of its 2 groups"),
        (lambda: nn.Conv((3, 3), 3, 8, stride=(1, 1, 1)), ValueError, "stride"),
        (lambda: nn.Conv((3, 3), 3, 8, padding="full"), ValueError, "padding"),
        (lambda: nn.Conv((3, 3), ..., 8, algorithm="winnograd"), ValueError, "must be one of"),
        (lambda: nn.Conv((3,), 3, 8, algorithm="winograd"), ValueError, r"got kernel \(3,\)"),
        (lambda: nn.ConvTranspose((3, 3), 3, 8, stride=2, algorithm="winograd"), ValueError, "3x3"),
        (lambda: nn.ConvTranspose((3,), 3, 8, output_padding=1), ValueError, "output_padding"),
        (lambda: nn.MaxPool(2), TypeError, "as a tuple"),
        (lambda: nn.GroupNorm(32, 4), ValueError, r"GroupNorm\(groups, channels\)"),
        (lambda: nn.BatchNorm(4, momentum=9), ValueError, "momentum"),
        (lambda: nn.BatchNorm(4, 1e-5), TypeError, "activation"),
        (lambda: nn.Dropout(1.5), ValueError, "probability"),
        (lambda: nn.MultiHeadAttention(6, 4), ValueError, "multiple of the 4 heads"),
        (lambda: nn.WeightNorm(ops.relu), TypeError, "Param named 'weight'"),
        (lambda: nn.WeightNorm(nn.Dense(2, 2, init=nn.init.zeros)), ValueError, "only zeros"),
    ],
)
def test_wrong_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("layer", "shape", "repair"),
    [
        (nn.Conv((3, 3), 3, 8), (2, 3, 9, 9), "channels-first"),
        (nn.BatchNorm(3), (2, 3, 9, 9), "channels-first"),
        (nn.Conv((3, 3), 1, 8), (2, 9, 9), r"x\[\.\.\., None\]"),
        (nn.MaxPool((2, 2)), (9, 9, 3), r"x\[None\]"),
        (nn.Dense(81, 8), (2, 9, 9), "nn.flatten"),
        (nn.LSTM(3, 8), (2, 3), "whole sequences"),
        (nn.MultiHeadAttention(4, 2), (5, 4), r"\(N, T, features\)"),
    ],
)
def test_a_wrong_input_comes_with_its_repair(layer, shape, repair):
    with pytest.raises(ValueError, match=rf"{type(layer).__name__}.* at layers\.0: .*{repair}"):
        fl.output_shape(nn.Chain(layer), shape)

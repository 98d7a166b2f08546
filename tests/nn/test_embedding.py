import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.nn.comparison import assert_matches_pytorch
from tests.oracle import normal

IDS, OFFSETS = np.array([1, 4, 0, 2, 2, 0]), np.array([0, 3, 3, 5])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_index_out_of_range_is_an_error_or_nan(kind):
    model = nn.Chain(kind(5, 3))
    compiled = fl.jit(model)
    for index in (-1, 5):
        ids = np.array([[4], [index]])
        with pytest.raises(ValueError, match=rf"at layers\.0: .*0 to 4; got {index}"):
            model(ids)
        good, bad = np.asarray(compiled(ids))
        np.testing.assert_array_equal(good.ravel(), np.asarray(model[0].weight.value)[4])
        assert np.isnan(bad).all()
    with pytest.raises(TypeError, match="integer; got float32"):
        model(np.float32([[1]]))


def test_the_padding_row_starts_at_zero_unless_given():
    table = np.asarray(nn.Embedding(5, 3, padding_idx=-1).weight.value)
    assert table.any(1).tolist() == [True] * 4 + [False]
    assert np.all(nn.Embedding(5, 3, padding_idx=0, init=np.ones((5, 3))).weight.value)


@pytest.mark.parametrize("mode", ["mean", "sum", "max"])
def test_ragged_bags_match_pytorch(mode):
    F = pytest.importorskip("torch").nn.functional

    def ours(layer, ids, offsets, weights):
        return layer(ids, offsets, weights=weights if mode == "sum" else None)

    def theirs(layer, w, ids, offsets, weights):
        options = {"per_sample_weights": weights if mode == "sum" else None, "padding_idx": 0}
        return F.embedding_bag(ids, w["weight"], offsets, mode=mode, **options)

    layer = nn.EmbeddingBag(5, 3, mode=mode, padding_idx=0, init=normal(5, 3))
    assert_matches_pytorch(layer, ours, theirs, IDS, OFFSETS, normal(6))


def test_offsets_out_of_order_are_an_error_or_nan():
    layer, offsets = nn.EmbeddingBag(5, 3), np.array([0, 3, 2])
    with pytest.raises(ValueError, match="never fall"):
        layer(IDS, offsets)
    assert np.isnan(fl.jit(layer)(IDS, offsets)).all()


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_an_index_past_32_bits_does_not_wrap_to_another_row(dtype):
    table, bag = nn.Embedding(4, 2), nn.EmbeddingBag(4, 2)
    ids = jnp.asarray(np.array([[1], [2**32 + 1]], dtype), dtype)
    for rows in fl.jit(lambda ids: (table(ids)[:, 0], bag(ids)))(ids):
        assert np.isnan(rows).tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("cast", [fl.bf16, fl.f16])
def test_a_half_precision_row_gets_the_gradient_of_every_use(cast):
    table, ids = cast(nn.Embedding(2, 1)), np.zeros(4096, np.int32)
    grads = fl.jit(lambda: fl.gradient(lambda m: m(ids).astype(np.float32).sum(), table))()
    assert grads["weight"].tolist() == [[4096], [0]]

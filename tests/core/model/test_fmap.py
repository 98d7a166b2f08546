import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet.core import RandomStream
from tests.core.models import Counter, Linear, Stack, X, total
from tests.oracle import assert_close


def test_fmap_touches_only_numeric_arrays():
    stream, words = RandomStream(), np.array(["a"])
    tree = {"p": fl.Param(1.0).freeze(), "n": np.arange(2), "x": 1.5, "s": stream, "w": words}
    mapped = fl.fmap(lambda a: a + 1, tree)
    assert (float(mapped["p"]), mapped["n"].tolist(), mapped["x"]) == (2, [1, 2], 1.5)
    assert mapped["w"] is words
    assert mapped["s"].tolist() == stream.tolist()
    assert not mapped["p"].trainable


def test_fmap_over_several_trees():
    a, b = Linear(seed=0), Linear(seed=1)
    assert_close(fl.fmap(jnp.add, a, b).weight, a.weight + b.weight)
    assert fl.fmap(np.subtract, {"x": X, "y": 2 * X}, {"y": X, "x": X})["x"].max() == 0
    with pytest.raises(ValueError, match="at 'layers' one has a list with 1 items"):
        fl.fmap(jnp.add, Stack(a), Stack(a, b))


def test_fmap_takes_gradients_beside_a_model():
    model = Stack(Linear(), Counter())
    model.layers[0].bias.freeze()
    grads = fl.gradient(total, model, X)
    stepped = fl.fmap(lambda p, g: p - g, model, grads).layers[0]
    assert_close(stepped.weight, model.layers[0].weight - grads["layers.0.weight"])
    assert_close(stepped.bias, model.layers[0].bias)


def test_fmap_with_other_leaves():
    model = Stack(Linear(), Counter())
    swapped = fl.fmap(lambda _: abs, model, leaf=lambda x: isinstance(x, Linear))
    assert swapped.layers[0] is abs
    assert fl.fmap(str.upper, ["a", 1], leaf=lambda x: isinstance(x, str)) == ["A", 1]
    assert fl.fmap(lambda a: a.shape, model).layers[0].weight == (3, 3)
    pairs = fl.fmap(max, ((1, 2), (1, 2)), ((0, 5), (7, 0)), leaf=lambda x: isinstance(x, int))
    assert pairs == ((1, 5), (7, 2))


def test_a_view_is_mapped_through_its_param():
    p, seen = fl.Param(np.ones((2, 3))), []
    view, base = fl.fmap_with_path(lambda path, a: seen.append((path, a.shape)) or a, [p.T, p])
    assert seen == [("1", (2, 3))]
    assert view.T is base

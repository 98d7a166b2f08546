import operator

import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, ops
from tests.nn.cases import IMAGES, build

X = np.float32([[-1, 2]])


def test_a_chain_is_indexed_by_position_name_and_slice():
    first, stem, head = nn.Dense(2, 3), nn.Dense(3, 4), nn.Dense(4, 1)
    model = nn.Chain(first, stem=stem, head=head)
    assert list(model) == [model[0], model["stem"], model.head] == [first, stem, head]
    assert model[-1] is model[1:].head is head
    assert (len(model), list(model[:2])) == (3, [first, stem])
    assert fl.params(model).paths[::2] == tuple(f"layers.{k}.weight" for k in (0, "stem", "head"))
    with pytest.raises(KeyError, match=r"'tail'.*'head'"):
        model["tail"]
    with pytest.raises(AttributeError, match="tail"):
        _ = model.tail
    with pytest.raises(AttributeError, match=r"Use fl\.params\(model\)"):
        model.parameters()


def test_a_reversed_slice_keeps_its_order():
    model = nn.Chain(ops.relu, ops.tanh, last=ops.sigmoid)
    assert list(model[::-1]) == [ops.sigmoid, ops.tanh, ops.relu]


def test_a_slice_keeps_the_pinned_mode():
    model = fl.trainmode(nn.Chain(nn.Dropout(1.0), ops.relu))
    assert model[:1](X).tolist() == [[0, 0]]


def test_a_replaced_layer_is_the_one_that_runs():
    model = nn.Chain(ops.identity, head=ops.identity)
    compiled = fl.jit(model)
    assert compiled(X).tolist() == [[-1, 2]]
    model.head = ops.relu
    assert compiled(X).tolist() == [[0, 2]]
    model[0] = operator.neg
    assert compiled(X).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    "code", ["Dense(4, 4{})", "Conv((3, 3), 4, 4{})", "BatchNorm(4{})", "InstanceNorm(4{})"]
)
def test_an_activation_after_a_layer_compiles_as_if_it_were_the_layers_own(code):
    def program(*layers):
        model = nn.Chain(*layers)
        step = fl.jit(lambda x: fl.gradient(lambda x: model(x).sum(), x, training=True))
        return step.lower(np.ones(IMAGES, np.float32)).as_text()

    apart, together = (build(code.format(end)) for end in ("", ", relu"))
    assert program(apart, ops.relu) == program(together)


def test_fusing_skips_no_activation_no_subclass_and_no_error():
    class Negated(nn.Dense):
        def __call__(self, x):
            return -super().__call__(x)

    eye = nn.init.identity
    assert nn.Chain(Negated(2, 2, init=eye), ops.relu)(X).tolist() == [[1, 0]]
    assert nn.Chain(nn.Dense(2, 2, operator.neg, init=eye), ops.relu)(X).tolist() == [[1, 0]]
    with pytest.raises(ValueError, match=r"Dense\(3, 2\) at layers\.0"):
        nn.Chain(nn.Dense(3, 2), ops.relu)(X)
    assert fl.autosize(nn.Chain(nn.Dense(..., 5), ops.relu), X.shape)[0].in_features == 2


def test_the_first_layer_gets_every_argument():
    assert nn.Chain(lambda a, b, *, c: a + b + c, operator.neg)(1, 2, c=3) == -6
    assert nn.Chain()(X) is X


def test_parallel_pairs_inputs_with_layers():
    pairwise = nn.Parallel(operator.sub, ops.relu, operator.neg)
    assert pairwise(X, 2 * X).tolist() == pairwise((X, 2 * X)).tolist() == [[-2, 6]]
    assert nn.Parallel(operator.sub, ops.relu)(X, -X).tolist() == [[-1, 2]]
    with pytest.raises(ValueError, match=r"one input or 2.*got 3"):
        pairwise(X, X, X)


@pytest.mark.parametrize("add", [operator.add, jnp.add, np.add, sum, lambda *ys: sum(ys)])
def test_a_connection_of_two_is_folded_over_more(add):
    assert nn.Parallel(add, ops.relu, ops.relu, ops.identity)(X).tolist() == [[-1, 6]]


def test_a_skip_connection_gives_the_result_then_the_input():
    joined = nn.SkipConnection(ops.relu, lambda y, x: jnp.concatenate([y, x], -1))
    assert joined(X).tolist() == [[0, 2, -1, 2]]


def test_a_residual_of_another_width_is_named():
    model = nn.Chain(ops.relu, nn.SkipConnection(nn.Dense(2, 3)))
    with pytest.raises(ValueError, match=r"at layers\.1: .*\(1, 3\) and \(1, 2\)"):
        model(X)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Chain([nn.Dense(1, 1)]), TypeError, r"Unpack it with \*"),
        (lambda: nn.Chain(nn.GlobalMeanPool), TypeError, r"Call it: GlobalMeanPool\("),
        (lambda: nn.Chain(layers=ops.relu), ValueError, "choose another"),
        (lambda: nn.Parallel(operator.add), ValueError, "at least one layer"),
        (lambda: nn.Maxout(nn.Dense(2, 1), ops.relu)(X), ValueError, "one shape"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_fusion_joins_each_result_to_the_next_input():
    fusion = nn.PairwiseFusion(lambda y, x: y + x, str.upper, str.swapcase, last=str.title)
    assert fusion("a", "b", "c") == fusion(("a", "b", "c")) == ("A", "aB", "Abc")
    assert fusion("a") == ("A", "aA", "Aaa")
    with pytest.raises(ValueError, match="one input or 3"):
        fusion("a", "b")

"""The rules that every layer obeys."""

import copy
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn
from tests.nn.cases import CASES, each, output
from tests.nn.comparison import assert_matches_pytorch
from tests.oracle import assert_close

PRECISIONS = {
    fl.f16: (jnp.float16, 1e-2),
    fl.bf16: (jnp.bfloat16, 6e-2),
    fl.f64: (jnp.float64, 2e-5),
}


def as_code(layer):
    """The printed layer without its comments, on one line."""
    lines = [line.split("#")[0].strip() for line in repr(layer).splitlines()]
    return re.sub(r",\s+\)", ")", re.sub(r"\(\s+", "(", " ".join(lines))).strip()


def shapes(layer):
    return {path: array.shape for path, array in fl.state(layer).items()}


def test_the_list_holds_every_layer():
    listed = {name for case in CASES for name in re.findall(r"\w+", case.code)}
    assert set(nn.__all__) - listed == {"init", "lora", "merge_lora", "quantize", "KVCache"}


@each([case for case in CASES if not case.random])
def test_value_and_gradients_match_pytorch(case):
    in_torch = pytest.importorskip("tests.nn.in_torch", exc_type=ModuleNotFoundError)
    assert_matches_pytorch(case.build(), output, in_torch.run, case.x)


@each(CASES)
def test_precisions_vmap_and_copies_agree(case):
    layer, x = case.build(), case.x
    casts = [cast(layer) for cast in PRECISIONS]
    twins = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]

    def run(x):
        mapped = fl.vmap(lambda x: output(layer, x))(jnp.stack([x[::-1], x]))
        converted = [output(model, cast(x)) for model, cast in zip(casts, PRECISIONS, strict=True)]
        return output(layer, x), converted, [mapped[1], *(output(twin, x) for twin in twins)]

    y, converted, repeats = fl.jit(run)(x)
    for other, (dtype, tolerance) in zip(converted, PRECISIONS.values(), strict=True):
        assert other.dtype == dtype
        assert_close(other, y, tolerance)
    for repeat in repeats:
        assert_close(repeat, y)
    for twin in twins:
        assert repr(twin) == repr(layer)
        assert not set(fl.params(twin)) & set(fl.params(layer))


@each([case for case in CASES if fl.params(case.build())])
@pytest.mark.parametrize(("cast", "dtype"), [(fl.bf16, jnp.bfloat16), (fl.f64, jnp.float64)])
def test_the_weights_decide_the_type_of_results_and_gradients(case, cast, dtype):
    params, state, apply = fl.functional(cast(case.build()))

    def loss(params):
        y = jax.tree.leaves(apply(params, state, case.x, training=True)[0])[0]
        # A branch with no weights keeps the input's type, which a sum then widens to.
        bypassed = case.code.startswith(("Parallel", "Skip"))
        assert y.dtype == (jnp.promote_types(dtype, jnp.float32) if bypassed else dtype)
        return y.sum()

    with jax.numpy_rank_promotion("raise"):
        gradients = jax.eval_shape(jax.grad(loss), params)
    assert {g.dtype for g in jax.tree.leaves(gradients)} == {jnp.dtype(dtype)}


@each(CASES)
def test_prints_as_the_code_that_built_it(case):
    assert as_code(case.build()) == case.code
    assert as_code(case.unsized()) == re.sub(r"{\d+}", "...", case.template)


@each([case for case in CASES if "{" in case.template])
def test_autosize_finds_the_sizes(case):
    layer = case.unsized()
    with pytest.raises(ValueError, match="autosize"):
        layer(case.x)
    assert fl.autosize(layer, case.input) is layer
    assert as_code(layer) == case.code
    assert shapes(layer) == shapes(case.build())
    assert all(np.isfinite(param.value).all() for param in fl.params(layer))


@each([case for case in CASES if "{" in case.template])
def test_a_wrong_width_names_the_layer_and_both_shapes(case):
    *leading, width = case.input
    wrong = np.ones((*leading, width + 1), np.float32)
    shown = re.escape(str(wrong.shape))
    with pytest.raises(ValueError, match=rf"at layers\.part.*: Expected.*, {width}\); got {shown}"):
        fl.jit(nn.Chain(part=case.build()))(wrong)


@each([case for case in CASES if isinstance(case.input, tuple)])
def test_an_empty_batch_keeps_its_other_axes(case):
    layer = case.build()
    params, state, apply = fl.functional(layer)

    def shape(x):
        return jax.tree.leaves(jax.eval_shape(apply, params, state, x)[0])[0].shape

    assert shape(case.x[:0]) == (0, *shape(case.x)[1:])

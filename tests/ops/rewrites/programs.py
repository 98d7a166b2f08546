"""Looking at what the rewrite pass makes of a function, and comparing that with the pass off."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params

import fluxlet as fl
from fluxlet.core.rewriting.graph import Node
from fluxlet.core.rewriting.operation import Operation
from fluxlet.core.tracing.staging import stage
from tests.oracle import assert_close, normal


def operations(f, *args):
    """The Operations of `f` after the pass, in order, with what each has taken in."""
    staged = stage(lambda arrays: f(*arrays), [jax.typeof(jnp.asarray(a)) for a in args])
    return list(_operations(staged.pure.jaxpr))


def _operations(jaxpr):
    for equation in jaxpr.eqns:
        node = Node(equation, 0)
        if isinstance(node.kind, Operation):
            takes_bias = node.kind.name in ("dense", "conv_with_epilogue")
            activation = getattr(node.options.get("activation"), "__name__", None)
            parts = (
                node.kind.name,
                takes_bias and node.inputs[2] is not None and "bias",
                activation or (node.options.get("relu") and "relu"),
            )
            yield "+".join(filter(None, parts))
        for body in jaxprs_in_params(equation.params):
            yield from _operations(body)


def with_gradients(f):
    """`f`, then each argument's `fl.gradient` of a projection that is the same in any precision."""

    def projection(args):
        y = f(*args)
        return (y * normal(*y.shape, seed=1).astype(jnp.bfloat16).astype(y.dtype)).sum(), y

    def run(*args):
        (_, y), gradients = fl.value_and_gradient(projection, args, has_aux=True)
        return y, *gradients

    return run


def derivatives(f, *args):
    """`f(*args)`, the gradient of a projection of its square, and that of the gradient's size."""

    def projection(args):
        y = f(*args)
        return (y**2 * normal(*y.shape, seed=1)).sum()

    def steepness(args):
        return sum((g**2).sum() for g in fl.gradient(projection, args))

    def everything(*args):
        return [f(*args), *fl.gradient(projection, args), *fl.gradient(steepness, args)]

    return fl.jit(everything)(*args)


def assert_same_without_the_pass(f, *args):
    rewritten = derivatives(f, *args)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLUXLET_REWRITE", "0")
        assert operations(f, *args) == []
        plain = derivatives(f, *args)
    for actual, expected in zip(rewritten, plain, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)

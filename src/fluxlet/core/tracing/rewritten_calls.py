"""Sending a function through the rewrite pass on behalf of a gradient or a `vmap`."""

from collections.abc import Callable
from typing import cast

import jax
from jax.errors import JAXIndexError, JAXTypeError
from jax.extend.core import Jaxpr, subjaxprs

from fluxlet._jax_internals import linear_jaxpr
from fluxlet.core.arrays import is_half
from fluxlet.core.handles import frames
from fluxlet.core.rewriting.rewrite import rewriting_is_on
from fluxlet.core.tracing.staging import StagingFrame, running_pass, stage
from fluxlet.core.types import Function
from fluxlet.tree import Tree


def call_rewritten(f: Callable[[], Tree]) -> Tree:
    """`f()`. While compiling, `f` goes through the rewrite pass before a transform sees it.

    A derivative or a `vmap` splits each Operation into parts that no rule would recognise.
    """
    rewriting = running_pass.get()
    if not (rewriting and rewriting.stages_ahead and frames.is_being_staged()):
        return f()

    def call(_: object) -> Tree:
        frame = cast(StagingFrame, frames.current_frame())
        rewriting.ended += (frame.supplier, frame.trace)
        return f()

    staged = stage(call, [])
    rewriting.delayed_a_derivative |= staged.pure.has_local_derivatives()
    return staged.run(staged.pure, [])


def pulled_back(pull_back: Function, cotangent: jax.Array) -> Tree:
    """`pull_back(cotangent)`. In half precision it needs the pass for its sums, even uncompiled."""
    if running_pass.get() or not rewriting_is_on() or not _has_half(linear_jaxpr(pull_back)):
        return pull_back(cotangent)
    try:
        staged = stage(lambda _: pull_back(cotangent), [])
    except (JAXIndexError, JAXTypeError):  # A custom backward pass looked at its numbers.
        return pull_back(cotangent)
    return staged.run(staged.pure, [])


def _has_half(jaxpr: Jaxpr) -> bool:
    values = (value for equation in jaxpr.eqns for value in equation.outvars)
    return any(is_half(value.aval) for value in values) or any(map(_has_half, subjaxprs(jaxpr)))

"""The text of a program as XLA would be given it on a GPU, which takes no GPU to make."""

import functools
import re

import jax

from fluxlet.placement.target import tracing_for
from tests.gpu.cases import LABELS, trainer_for


def lowered(f, *arrays, platform="cuda"):
    traced = jax.jit(lambda *arrays: f(*arrays)).trace(*arrays)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def lowered_step(network, platform, **options):
    model, x = network()
    step = trainer_for(model, **options)._step
    lower = functools.partial(step.train.lower, platforms=(platform,))
    with tracing_for("gpu"):
        return step.strategy.call(lower, *step.strategy.put((x, LABELS))[1]).as_text()


def custom_calls(text):
    """The functions outside XLA that a program calls."""
    targets = set(re.findall(r'custom_call @"?([^\s"(]+)', text))
    return targets - {"Sharding", "CustomSPMDPartitioning"}

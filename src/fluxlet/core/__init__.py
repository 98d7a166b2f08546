"""Handles, Modules, modes, random state, and the transforms that understand them.

`__all__` is the public part. The other names are for the rest of Fluxlet.
"""

# ruff: noqa: F401
from fluxlet.core.arrays import as_array
from fluxlet.core.compilation import Jit, jit
from fluxlet.core.control import cond, remat, scan
from fluxlet.core.differentiation import backward, gradient, value_and_gradient
from fluxlet.core.exclusion import atomic
from fluxlet.core.frames import depends_on, eagerly
from fluxlet.core.grads import Grads
from fluxlet.core.handle import Handle, assign
from fluxlet.core.mapping import fmap, fmap_with_path
from fluxlet.core.modes import (
    flags,
    freeze,
    load_flags,
    mode,
    testmode,
    trainmode,
    unfreeze,
    uses_batch_statistics,
)
from fluxlet.core.module import Module, modules, supervised
from fluxlet.core.names import Names
from fluxlet.core.overlays import held_writes, params_as
from fluxlet.core.param import Buffer, Param, Transposed
from fluxlet.core.parameters import Params, destructure, load_params, params
from fluxlet.core.printing import call_text
from fluxlet.core.purity import functional
from fluxlet.core.randomness import RandomStream, next_key, numpy_rng, seed, using_stream
from fluxlet.core.shapes import autosize, output_shape, summary
from fluxlet.core.state import load_state, match_state, state
from fluxlet.core.strays import untrained
from fluxlet.core.vectorisation import vmap

__all__ = [
    "Buffer",
    "Grads",
    "Module",
    "Param",
    "Params",
    "autosize",
    "backward",
    "cond",
    "destructure",
    "fmap",
    "fmap_with_path",
    "freeze",
    "functional",
    "gradient",
    "jit",
    "load_params",
    "load_state",
    "modules",
    "next_key",
    "output_shape",
    "params",
    "remat",
    "scan",
    "seed",
    "state",
    "summary",
    "testmode",
    "trainmode",
    "unfreeze",
    "value_and_gradient",
    "vmap",
]

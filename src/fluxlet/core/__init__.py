"""Handles, Modules, modes, random state, and the transforms that understand them.

`__all__` is the public part. The other names are for the rest of Fluxlet.
"""

# ruff: noqa: F401
from fluxlet.core.arrays import as_array
from fluxlet.core.compiler.jit import Jit, jit
from fluxlet.core.handles import signals
from fluxlet.core.handles.frames import depends_on, eagerly
from fluxlet.core.handles.handle import Handle, assign, peek
from fluxlet.core.handles.locking import atomic
from fluxlet.core.handles.param import Buffer, Param, Transposed, check_loads, load_fault, mirror
from fluxlet.core.handles.random import RandomStream, next_key, numpy_rng, seed, using_stream
from fluxlet.core.handles.scopes import held_writes, params_as
from fluxlet.core.model.fmap import fmap, fmap_with_path
from fluxlet.core.model.grads import Grads
from fluxlet.core.model.layer_calls import following_calls, in_slots
from fluxlet.core.model.layer_scopes import naming_layers
from fluxlet.core.model.modes import (
    flags,
    freeze,
    load_flags,
    mode,
    testmode,
    trainmode,
    unfreeze,
    uses_batch_statistics,
)
from fluxlet.core.model.module import (
    Module,
    defer_sizing,
    head_and_new_paths,
    is_unsized,
    modules,
    size_from,
    supervised,
)
from fluxlet.core.model.params import Params, destructure, load_params, params
from fluxlet.core.model.paths import Names
from fluxlet.core.model.printing import call_text
from fluxlet.core.model.replace import replace
from fluxlet.core.model.state import load_state, match_state, state
from fluxlet.core.rewriting.graph import Graph, Node, Replacement, Value
from fluxlet.core.rewriting.operation import Operation
from fluxlet.core.rewriting.rewrite import rule
from fluxlet.core.tracing.counts import Count, call_counting, marked_mean
from fluxlet.core.transforms.capture import capture
from fluxlet.core.transforms.control_flow import Remat, cond, remat, scan
from fluxlet.core.transforms.functional import functional
from fluxlet.core.transforms.gradient import (
    backward,
    gradient,
    reached_gradient,
    value_and_gradient,
)
from fluxlet.core.transforms.shape_inference import autosize, output_shape, summary
from fluxlet.core.transforms.untrained_check import untrained
from fluxlet.core.transforms.vmap import vmap

__all__ = [
    "Buffer",
    "Grads",
    "Module",
    "Param",
    "Params",
    "autosize",
    "backward",
    "capture",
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
    "replace",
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

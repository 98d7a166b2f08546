"""A model's weights as a PyTorch state dict."""

import collections
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from fluxlet import nn
from fluxlet.core import Handle, Module, RandomStream
from fluxlet.io.host_arrays import storable, to_host
from fluxlet.io.ties import is_view
from fluxlet.io.torch.flatten_order import layers_by_path
from fluxlet.io.torch.image_order import reorder_images
from fluxlet.io.torch.layouts import Arrays
from fluxlet.io.torch.renaming import Rename, with_new_names
from fluxlet.io.torch.their_layouts import restored
from fluxlet.nn.low_rank import AdaptedDense
from fluxlet.nn.quantization import dequantized
from fluxlet.tree import Tree, walk
from fluxlet.tree.nodes import split


def to_torch(
    model: Tree, rename: Rename = None, *, flattened: Mapping[str, int] | None = None
) -> dict[str, np.ndarray]:
    """The state dict of `model`'s PyTorch counterpart, as NumPy arrays: `load_torch`'s inverse.

    The arrays are copies, and a tied weight is under each of its names. Adapters are merged, and
    quantized and bfloat16 weights become floats that `torch.from_numpy` takes. A model from
    `fl.models.load` gets the names that transformers' own class has.

    Args:
        model: The model.
        rename: As for `load_torch`, but from the names that this would give to those wanted.
        flattened: As for `load_torch`.

    Examples:
        >>> model = nn.Chain(nn.Dense(4, 8, ops.relu), nn.Dense(8, 2, bias=False))
        >>> {name: array.shape for name, array in fl.to_torch(model, {"1": "2"}).items()}
        {'0.weight': (8, 4), '0.bias': (8,), '2.weight': (2, 8)}
    """
    model = dequantized(_without_adapters(model))
    ours = {visit.path: on_host(visit.node) for visit in walk(model) if _is_weight(visit.node)}
    reorder_images(ours, layers_by_path(model), flattened, to_torch=True)
    arrays = with_new_names(_in_their_layout(model, ours), rename)
    if not arrays and not callable(model):
        raise TypeError(f"to_torch expects a model; got a {type(model).__name__} with no weights.")
    return {name: np.array(array, _numpy_type(array), order="C") for name, array in arrays.items()}


@functools.singledispatch
def as_stored(model: Tree) -> Arrays | None:
    """The whole state dict of a pretrained model, which has its own names; None for any other."""
    return None


def _in_their_layout(model: Tree, arrays: Arrays) -> Arrays:
    """`arrays` has a shared layer only under its first path."""
    first_paths = {id(layer): path for path, layer in layers_by_path(model).items()}

    def below(node: Tree, path: str) -> Arrays:
        if (whole := as_stored(node)) is not None:
            return whole
        path, found = first_paths.get(id(node), path), {}
        parts = None if isinstance(node, Handle) else split(node)
        for key, child in zip(parts.keys, parts.values, strict=True) if parts else ():
            place = f"{path}.{key}" if path else str(key)
            if _is_weight(child):
                found[str(key)] = arrays[place] if isinstance(node, Module) else on_host(child)
            else:
                found |= {f"{key}.{name}": array for name, array in below(child, place).items()}
        return restored(node, found)

    return below(model, "")


def on_host(handle: Handle) -> np.ndarray:
    """Its numbers, perhaps without a copy."""
    array = to_host(storable(handle.base))
    return array.T if is_view(handle) else array


def _is_weight(node: Tree) -> bool:
    return isinstance(node, Handle) and not isinstance(node, RandomStream)


def _numpy_type(array: np.ndarray) -> Any:
    is_foreign = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.isbuiltin == 2
    return np.float32 if is_foreign else array.dtype


def _without_adapters(model: Tree) -> Tree:
    layers = layers_by_path(model)
    adapted = {path: layer for path, layer in layers.items() if isinstance(layer, AdaptedDense)}
    uses = collections.Counter(v.node.base for v in walk(model) if isinstance(v.node, Handle))
    for path, layer in adapted.items():
        if uses[getattr(layer.weight, "codes", layer.weight).base] > 1:
            warnings.warn(
                f"The weight at {path!r} is tied, and differs from its twin once its adapter is "
                "merged. Untie the two in PyTorch, or one will overwrite the other.",
                stacklevel=3,
            )
    return nn.merge_lora(model) if adapted else model

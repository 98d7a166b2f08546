"""Copies of a model with its dense and embedding weights in int8, and back in floats."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core import Handle, Param, Transposed
from fluxlet.core.arrays import from_host, placement
from fluxlet.core.handles.fixed import Codes, Fixed
from fluxlet.core.handles.handle import copy_with, handles
from fluxlet.core.model.fmap import current_values, map_leaves
from fluxlet.core.model.paths import check_sized
from fluxlet.nn.embedding import Embedding
from fluxlet.nn.linear import Dense
from fluxlet.nn.low_rank import heads_and_new_parts
from fluxlet.nn.quantized_weight import QuantizedWeight
from fluxlet.tree import Tree, TreeT, Visit, walk

_LARGEST_CODE = 127


def quantize(model: TreeT, bits: int = 8) -> TreeT:
    """A copy of `model` whose `Dense` and `Embedding` weights are frozen int8 with scales.

    Layers compute in the type that they did before, and `layer.weight` still reads as floats. Ties
    are kept. A weight with `full_precision`, and a head from `fl.models.load(classes=)`, stay as
    they are and can still train.

    Args:
        model: Any tree that holds such layers, with adapters from `nn.lora` or without.
        bits: Only 8.

    Examples:
        >>> layer = nn.quantize(nn.Dense(64, 10))
        >>> layer
        Dense(64, 10)  # 10 parameters, 640 int8
        >>> layer.weight.dtype.name, layer.weight.codes.dtype.name
        ('float32', 'int8')
    """
    if not isinstance(bits, numbers.Integral) or bits != 8:
        raise ValueError(f"Expected bits=8, the only width that nn.quantize has; got {bits!r}.")
    check_sized(visits := walk(model))
    chosen, current = _chosen_weights(model, visits), current_values(visits)

    def converted(visit: Visit) -> Tree:
        if not isinstance(visit.node, Handle):
            return visit.node
        base = visit.node.base
        if base in chosen:
            return _quantized(current[base], chosen[base])
        return copy_with(base, current[base])

    return map_leaves(converted, visits)


def dequantized(model: TreeT) -> TreeT:
    """`model` with a frozen Param for each quantized weight. It shares the other handles."""
    floats: dict[Handle, Param] = {}

    def converted(visit: Visit) -> Tree:
        if not isinstance(weight := visit.node, QuantizedWeight):
            return weight.base if isinstance(weight, Handle) else weight
        codes, is_view = weight.codes.base, isinstance(weight.codes, Transposed)
        if codes not in floats:
            floats[codes] = Param((weight.T if is_view else weight).value).freeze()
        return floats[codes].T if is_view else floats[codes]

    return map_leaves(converted, walk(model, lambda node: isinstance(node, QuantizedWeight)))


def _chosen_weights(model: Tree, visits: list[Visit]) -> dict[Handle, Visit]:
    """Each weight to quantize, with the first layer that holds it."""
    layers = [visit for visit in visits if isinstance(visit.node, Dense | Embedding)]
    spared = set(handles(heads_and_new_parts(model)[1]))
    chosen: dict[Handle, Visit] = {}
    for visit in layers:
        weight = visit.node.weight
        if isinstance(weight, Param) and not (weight.full_precision or weight.base in spared):
            chosen.setdefault(weight.base, visit)
    if not chosen and not any(isinstance(v.node.weight, QuantizedWeight) for v in layers):
        but = " without full_precision" * bool(layers)
        raise ValueError(
            f"This {type(model).__name__} has no Dense or Embedding weight{but} to quantize."
        )
    return chosen


def _quantized(array: jax.Array, holder: Visit) -> QuantizedWeight:
    """`array` is the weight of `holder`, or its transpose if that layer holds a view."""
    weight = _checked(array, f"the weight of the {type(holder.node).__name__} at {holder.place}")
    # Each output of a Dense, and each row of a table, uses the whole range of the codes.
    if isinstance(holder.node, Embedding) != isinstance(holder.node.weight, Transposed):
        codes, columns, rows = _codes_and_scales(weight.swapaxes(-1, -2))
        codes = codes.swapaxes(-1, -2)
    else:
        codes, rows, columns = _codes_and_scales(weight)

    def placed(host: np.ndarray) -> jax.Array:
        sharding = placement(array)
        if isinstance(sharding, jax.NamedSharding) and host is not codes:
            sharding = jax.NamedSharding(sharding.mesh, jax.P())
        return from_host(host, host.dtype, sharding)

    precision = Fixed(placed(np.zeros((*weight.shape[:-2], 0), array.dtype)))
    scales = (Fixed(placed(each), full_precision=True) for each in (rows, columns))
    return QuantizedWeight(precision, Codes(placed(codes)), *scales)


def _checked(array: jax.Array, subject: str) -> np.ndarray:
    if isinstance(array, Tracer):
        raise ValueError("nn.quantize reads the weights; call it outside fl.jit and gradients.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"Cannot quantize {subject}: it is {array.dtype}, not real floating-point.")
    weight = np.asarray(array, np.promote_types(array.dtype, np.float32))
    if not np.isfinite(weight).all():
        raise ValueError(f"Cannot quantize {subject}: it holds NaN or infinity.")
    return weight


def _codes_and_scales(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For `(..., in, out)`. In NumPy with sums in float64, so that every machine gets the same.

    The inputs' scales even out the rows' sizes, which keeps a few large rows from coarsening every
    column. The outputs' then stretch each column over the codes.
    """
    peaks = _peaks(weight, -2)
    unit = weight / peaks  # Its squares cannot overflow.
    inputs = _root_mean_square(unit / _root_mean_square(unit, -2), -1)
    unit /= inputs
    outputs = _peaks(unit, -2)
    unit /= outputs
    # A row that holds no column's peak has room left.
    room = _peaks(unit, -1)
    unit *= _LARGEST_CODE
    unit /= room
    codes = np.rint(unit, out=unit).astype(np.int8)
    return codes, (inputs * room)[..., 0], (peaks * (outputs / _LARGEST_CODE))[..., 0, :]


def _peaks(x: np.ndarray, axis: int) -> np.ndarray:
    return _or_one(np.maximum(x.max(axis, keepdims=True), -x.min(axis, keepdims=True)))


def _root_mean_square(x: np.ndarray, axis: int) -> np.ndarray:
    return _or_one(np.sqrt(np.square(x).mean(axis, np.float64, keepdims=True)).astype(x.dtype))


def _or_one(scales: np.ndarray) -> np.ndarray:
    return np.where(scales == 0, 1, scales)

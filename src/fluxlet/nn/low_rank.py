"""Low-rank adaptation (LoRA): training a small change to each frozen weight."""

import math
import numbers
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import checked_count
from fluxlet._jax_internals import Tracer
from fluxlet.core import (
    Buffer,
    Module,
    Param,
    as_array,
    atomic,
    eagerly,
    fmap,
    freeze,
    head_and_new_paths,
    modules,
    numpy_rng,
)
from fluxlet.core.handles.handle import copy_with, handles
from fluxlet.core.model.paths import check_sized
from fluxlet.core.model.selection import Select, every_route, selected_visits
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import check_last_axes
from fluxlet.nn._layer import activated
from fluxlet.nn.dropout import Dropout
from fluxlet.nn.linear import Dense
from fluxlet.nn.quantized_weight import QuantizedWeight, affine
from fluxlet.nn.spectral_norm import SpectralNorm
from fluxlet.nn.weight_norm import WeightNorm
from fluxlet.ops.dense import dense
from fluxlet.ops.dropout import checked_probability
from fluxlet.tree import Tree, TreeT, Visit, walk


class Adapter(Module):
    """`scale * dropout(x) @ a @ b`, which starts at zero. It computes in the type of `x`."""

    def __init__(self, weight: Param, rank: int, scale: float, dropout: float) -> None:
        inputs, outputs = weight.shape
        # Small updates would be rounded away in half precision.
        dtype, bound = jnp.promote_types(weight.dtype, np.float32), inputs**-0.5
        self.a = Param(as_array(numpy_rng().uniform(-bound, bound, (inputs, rank)), dtype))
        self.b = Param(as_array(np.zeros((rank, outputs)), dtype))
        # Saved with the weights, which mean something else under another scale.
        self.scale = Buffer(as_array(np.float64(scale), dtype), full_precision=True)
        self.dropout = Dropout(dropout) if dropout else None
        if isinstance(weight.device, jax.Device) and weight.device != self.a.device:
            for handle in handles(self):
                handle.to_device(weight.device)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x if self.dropout is None else self.dropout(x)
        return dense(dense(x, as_array(self.a, x.dtype)), self._scaled_b().astype(x.dtype))

    def change(self) -> jax.Array:
        """What this adds to the weight."""
        return jnp.matmul(as_array(self.a), self._scaled_b(), precision="highest")

    def options(self) -> str:
        """The arguments of `lora` that made this adapter, as text."""
        rank, words = self.a.shape[-1], ""
        with eagerly():
            scale = self.scale.value
            if not isinstance(scale, Tracer) and scale.shape == () and float(scale) != 1:
                words = f", alpha={float(scale) * rank:g}"
        return f"rank={rank}{words}" + (f", dropout={self.dropout.p}" if self.dropout else "")

    def _scaled_b(self) -> jax.Array:
        return self.b * as_array(self.scale, self.b.dtype)


class AdaptedDense(Dense):
    """What `lora` makes of a Dense: `activation(x @ weight + bias + lora(x))`."""

    lora: Adapter

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = self._input(x)
        check_last_axes(x, self.weight.shape[:1])
        y = affine(x, self.weight, self.bias, None)
        return activated(y + self.lora(x), None, self.activation)

    def _describe(self) -> str:
        plain = str(super()._describe()).replace(AdaptedDense.__name__, Dense.__name__, 1)
        return f"lora({plain}, {self.lora.options()})"


def lora(
    model: TreeT,
    rank: int = 8,
    *,
    alpha: float | None = None,
    where: Select = None,
    dropout: float = 0,
) -> TreeT:
    """Gives `Dense` layers low-rank adapters and freezes the rest, in place. Returns `model`.

    A layer then computes with `weight + alpha / rank * lora.a @ lora.b`, where `b` starts at zero.
    Earlier adapters, and a head from `fl.models.load(classes=)`, go on training.

    Args:
        model: Any tree that holds `Dense` layers.
        rank: The inner size of each adapter.
        alpha: By default `rank`, for a scale of 1.
        where: A part of the model, a predicate `(path, dense) -> bool`, or patterns of paths. By
            default, every `Dense` outside a pretrained model's head.
        dropout: The rate at which an adapter's inputs are dropped while training.

    Examples:
        >>> block = nn.lora(nn.TransformerBlock(16, 4), rank=2, where=["*.query", "*.value"])
        >>> sum(param.size for param in fl.params(block) if param.trainable)
        128
    """
    rank, dropout = checked_count(rank, "rank", least=1), checked_probability(dropout, "dropout")
    scale = 1.0 if alpha is None else _checked_alpha(alpha) / rank
    check_sized(walk(model))
    heads, new = heads_and_new_parts(model)
    layers = _chosen_layers(model, where, spared=[heads, new])
    adapters = [Adapter(layer.weight, rank, scale, dropout) for layer in layers]
    earlier = [layer.lora for layer in _adapted(model)]
    training = set(handles([new, earlier]))
    with atomic():
        freeze([handle for handle in handles(model) if handle not in training])
        for layer, adapter in zip(layers, adapters, strict=True):
            # The layer stays the same object, so its paths, ties and holders need no care.
            layer.__class__ = AdaptedDense
            layer.lora = adapter  # type: ignore[attr-defined]
    return model


def merge_lora(model: TreeT) -> TreeT:
    """A copy of `model` with each adapter added into its weight, and plain `Dense` layers.

    An adapted weight that was tied becomes the layer's own. What was frozen stays so. A quantized
    one becomes floats, since int8 would round a small change away.

    Examples:
        >>> nn.merge_lora(nn.lora(nn.Dense(4, 2)))
        Dense(4, 2)  # 10 frozen
    """
    if not _adapted(model):
        raise ValueError(f"This {type(model).__name__} has no adapters to merge; see nn.lora.")
    merged = fmap(lambda array: array, model)
    for path, norm in modules(merged).items():
        if isinstance(norm, SpectralNorm) and isinstance(norm.layer, AdaptedDense):
            raise ValueError(
                f"The SpectralNorm at {path!r} would rescale its layer's adapter once that was in "
                "the weight. Keep the adapters, or leave that layer out with nn.lora(where=)."
            )
        if isinstance(norm, WeightNorm) and isinstance(norm.layer, AdaptedDense):
            _merge_normalised(norm)
    for layer in _adapted(merged):
        _merge(layer)
    return merged


def _merge(layer: AdaptedDense) -> None:
    change, weight = vars(layer).pop("lora").change(), layer.weight
    total = (as_array(weight, change.dtype) + change).astype(weight.dtype)
    # Sums that queued up would each hold their terms.
    layer.weight = _in_place_of(weight, jax.block_until_ready(total))
    layer.__class__ = Dense  # type: ignore[assignment]


def _merge_normalised(norm: WeightNorm) -> None:
    """The adapter acts after the normalisation, so the sum needs a gain of its own."""
    layer, gain = norm.layer, norm.gain
    if norm.name == "weight":
        layer.weight = _in_place_of(layer.weight, norm._weight())
        _merge(layer)
        norm._measure()
        norm.gain = copy_with(gain, norm.gain.value)


def _in_place_of(weight: Param | QuantizedWeight, array: jax.Array) -> Param:
    if isinstance(weight, QuantizedWeight):
        return Param(array).freeze()
    return copy_with(weight.base, array)


def _adapted(model: Tree) -> list[AdaptedDense]:
    return [layer for layer in modules(model).values() if isinstance(layer, AdaptedDense)]


def heads_and_new_parts(model: Tree) -> tuple[list[Tree], list[Tree]]:
    """The heads of the pretrained models in `model`, and their layers that were made afresh."""
    heads: list[Tree] = []
    new: list[Tree] = []
    for layer in modules(model).values():
        head_paths, new_paths = head_and_new_paths(layer)
        heads += _at(layer, head_paths)
        new += _at(layer, new_paths)
    return heads, new


def _at(layer: Module, paths: Iterable[str]) -> Iterator[Tree]:
    if wanted := set(paths):
        yield from (visit.node for visit in every_route(layer) if visit.path in wanted)


def _chosen_layers(model: Tree, where: Select, spared: Tree) -> list[Dense]:
    visits = [visit for visit in every_route(model) if isinstance(visit.node, Dense)]
    if where is None:
        excluded = set(map(id, modules(spared).values()))
        chosen = [visit for visit in visits if id(visit.node) not in excluded]
    else:
        chosen = selected_visits(where, visits, "Dense layer")
    if not chosen:
        but = " outside its head" * bool(visits)
        raise ValueError(f"This {type(model).__name__} has no Dense layer to adapt{but}.")
    for visit in chosen:
        _check_is_plain(visit)
    return list({id(visit.node): visit.node for visit in chosen}.values())


def _check_is_plain(visit: Visit) -> None:
    if isinstance(visit.node, AdaptedDense):
        raise ValueError(
            f"The Dense at {visit.place} has an adapter already. Choose other layers with where=, "
            "or adapt nn.merge_lora(model)."
        )
    if type(visit.node) is not Dense:
        raise TypeError(
            f"The {type(visit.node).__name__} at {visit.place} is a subclass of Dense, which may "
            "use its weight in another way. Leave it out with where=."
        )


def _checked_alpha(alpha: object) -> float:
    if isinstance(alpha, bool) or not isinstance(alpha, numbers.Real) or not 0 < alpha < math.inf:  # type: ignore[operator]
        raise ValueError(f"Expected alpha to be a positive number; got {alpha!r}.")
    return float(alpha)

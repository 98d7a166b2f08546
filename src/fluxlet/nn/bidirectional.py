"""A recurrent layer in each direction."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet._checks import checked_callable
from fluxlet.core import Module, Param, as_array, numpy_rng
from fluxlet.core.handles.handle import copy_with
from fluxlet.core.types import ArrayLike
from fluxlet.nn._keywords import AnyLayer
from fluxlet.nn._layer import Parts
from fluxlet.nn._recurrent_stack import through_levels
from fluxlet.nn.recurrent import GRU, LSTM, RNN
from fluxlet.ops.dtypes import as_float
from fluxlet.ops.indexing import checked_lengths


class Bidirectional(Module):
    """Runs `forward` along each sequence and `backward` from its end, and joins their features.

    `backward` defaults to an independent copy of `forward`. The call is a recurrent layer's, and
    a state is a pair: the forward layer's, then the backward one's.

    With several `layers`, each upper one reads both directions of the one below, as in PyTorch. So
    it gets a new input weight of twice the rows, and the layers that were given stay as they are.

    >>> nn.Bidirectional(nn.GRU(3, 8))(np.ones((2, 5, 3)), lengths=[5, 2]).shape
    (2, 5, 16)
    """

    def __init__(self, forward: AnyLayer, backward: AnyLayer | None = None) -> None:
        checked_callable(self, "forward", forward)
        backward = copy.deepcopy(forward) if backward is None else backward
        checked_callable(self, "backward", backward)
        if _depth(forward) != _depth(backward):
            raise ValueError(
                "Bidirectional expects the same number of layers in each direction; "
                f"got {_depth(forward)} and {_depth(backward)}."
            )
        self.forward: Any
        self.backward: Any
        self.forward, self.backward = _reading_both(forward, backward)

    def _parts(self) -> Parts:
        return [(None, self.forward), (None, self.backward)]

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        return_state: bool = False,
    ) -> Any:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"Expected a state for each direction; got a {type(state).__name__}.")
        forward, backward, (ahead, back) = self.forward, self.backward, state or (None, None)
        if _depth(forward) == 1:
            outputs, state = _both_ways(forward, backward, lengths, x, (ahead, back))
        else:
            pairs = zip(forward.stack, backward.stack, strict=True)
            levels = [functools.partial(_both_ways, *pair, lengths) for pair in pairs]
            states = forward._states_by_level(ahead), backward._states_by_level(back)
            by_level = list(zip(*states, strict=True))
            outputs, state = through_levels(levels, forward._between_levels, x, by_level)
        return (outputs, state) if return_state else outputs


def _both_ways(
    forward: AnyLayer, backward: AnyLayer, lengths: Any, x: Any, states: tuple[Any, Any]
) -> tuple[jax.Array, tuple[Any, Any]]:
    ahead, ahead_state = forward(x, states[0], lengths=lengths, return_state=True)
    turned = _reversed(as_float(x), lengths)
    back, back_state = backward(turned, states[1], lengths=lengths, return_state=True)
    return jnp.concatenate([ahead, _reversed(back, lengths)], -1), (ahead_state, back_state)


def _depth(layer: AnyLayer) -> int:
    return layer.layers if isinstance(layer, RNN | LSTM | GRU) else 1


def _reading_both(*layers: Any) -> tuple[Any, ...]:
    if _depth(layers[0]) == 1:
        return layers
    return tuple(_reading(sum(each._outputs for each in layers), layer) for layer in layers)


def _reading(features: int, layer: Any) -> Any:
    """A twin of a stack, whose upper layers take so many features."""
    twin = copy.copy(layer)
    twin.stack = [layer.stack[0], *map(copy.copy, layer.stack[1:])]
    for level in twin.stack[1:]:
        if level.in_features != features:
            level.weight, level.in_features = _with_rows(features, level.weight), features
    return twin


def _with_rows(rows: int, weight: Param) -> Param:
    """Its entries are drawn from the old ones, which keeps the spread that the user chose."""
    old = np.asarray(weight.value, np.float64)
    new = numpy_rng().choice(old.ravel(), (rows, old.shape[1])) * (len(old) / rows) ** 0.5
    return copy_with(weight, as_array(new, weight.dtype))


def _reversed(x: jax.Array, lengths: ArrayLike | None) -> jax.Array:
    """Each sequence back to front, with its padding still at the end."""
    if lengths is None:
        return x[:, ::-1]
    lengths = checked_lengths(lengths, x.shape[0], x.shape[1])[:, None]
    times = jnp.arange(x.shape[1])[None]
    sources = jnp.where(times < lengths, lengths - 1 - times, times)
    return jnp.take_along_axis(x, sources[..., None], 1)

"""A recurrent layer in each direction."""

import copy
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._checks import checked_callable
from fluxlet.core import Module
from fluxlet.nn._keywords import AnyLayer
from fluxlet.nn._layer import Parts
from fluxlet.ops.dtypes import as_float
from fluxlet.ops.indexing import checked_lengths


class Bidirectional(Module):
    """Runs `forward` along each sequence and `backward` from its end, and joins their features.

    `backward` defaults to an independent copy of `forward`. The call is a recurrent layer's, and
    a state is a pair: the forward layer's, then the backward one's.

    >>> nn.Bidirectional(nn.GRU(3, 8))(np.ones((2, 5, 3)), lengths=[5, 2]).shape
    (2, 5, 16)
    """

    def __init__(self, forward: AnyLayer, backward: AnyLayer | None = None) -> None:
        self.forward = checked_callable(self, "forward", forward)
        backward = copy.deepcopy(forward) if backward is None else backward
        self.backward = checked_callable(self, "backward", backward)

    def _parts(self) -> Parts:
        return [(None, self.forward), (None, self.backward)]

    def __call__(
        self, x: Any, state: Any = None, *, lengths: Any = None, return_state: bool = False
    ) -> Any:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError(f"Expected a state for each direction; got a {type(state).__name__}.")
        ahead_state, back_state = state or (None, None)
        ahead, ahead_state = self.forward(x, ahead_state, lengths=lengths, return_state=True)
        back, back_state = self.backward(
            _reversed(as_float(x), lengths), back_state, lengths=lengths, return_state=True
        )
        outputs = jnp.concatenate([ahead, _reversed(back, lengths)], -1)
        return (outputs, (ahead_state, back_state)) if return_state else outputs


def _reversed(x: jax.Array, lengths: Any) -> jax.Array:
    """Each sequence back to front, with its padding still at the end."""
    if lengths is None:
        return x[:, ::-1]
    lengths = checked_lengths(lengths, x.shape[0], x.shape[1])[:, None]
    times = jnp.arange(x.shape[1])[None]
    sources = jnp.where(times < lengths, lengths - 1 - times, times)
    return jnp.take_along_axis(x, sources[..., None], 1)

"""One step of each gated recurrent layer, in plain JAX: the twins of native/recurrent/cells.h.

`forward(terms, hidden, state)` takes the input's and the hidden state's terms of the gates, and
returns the new state, the gates' values and a memo. `backward(gates, memo, old, d)` takes those,
the last array of the old state and the gradient of the new one. It returns the gradients of both
sets of terms, and that of the old state apart from what passes through the hidden weight.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

Array = jax.Array
State = tuple[Array, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Cell:
    """`name` is that of its kernel, and `states` the number of arrays in its state."""

    name: str
    gates: int
    states: int
    forward: Callable[..., Any]
    backward: Callable[..., Any]

    def __repr__(self) -> str:
        return self.name


def _joined(*gates: Array) -> Array:
    return jnp.concatenate(gates, -1)


def _lstm_forward(terms: Array, hidden: Array, state: State) -> tuple[State, Array, Array]:
    i, f, g, o = jnp.split(terms + hidden, 4, -1)
    admit, keep, candidate, emit = sigmoid(i), sigmoid(f), jnp.tanh(g), sigmoid(o)
    c = keep * state[1] + admit * candidate
    return (emit * jnp.tanh(c), c), _joined(admit, keep, candidate, emit), c


def _lstm_backward(gates: Array, c: Array, old_c: Array, d: State) -> tuple[Array, Array, State]:
    admit, keep, candidate, emit = jnp.split(gates, 4, -1)
    squashed = jnp.tanh(c)
    dc = d[1] + d[0] * emit * (1 - squashed**2)
    dterms = _joined(
        dc * candidate * admit * (1 - admit),
        dc * old_c * keep * (1 - keep),
        dc * admit * (1 - candidate**2),
        d[0] * squashed * emit * (1 - emit),
    )
    return dterms, dterms, (jnp.zeros_like(dc), dc * keep)


def _gru_forward(terms: Array, hidden: Array, state: State) -> tuple[State, Array, Array]:
    (r, z, n), (hidden_r, hidden_z, recalled) = jnp.split(terms, 3, -1), jnp.split(hidden, 3, -1)
    reset, keep = sigmoid(r + hidden_r), sigmoid(z + hidden_z)
    candidate = jnp.tanh(n + reset * recalled)
    return (candidate + keep * (state[0] - candidate),), _joined(reset, keep, candidate), recalled


def _gru_backward(
    gates: Array, recalled: Array, old_h: Array, d: State
) -> tuple[Array, Array, State]:
    reset, keep, candidate = jnp.split(gates, 3, -1)
    dn = d[0] * (1 - keep) * (1 - candidate**2)
    dr = dn * recalled * reset * (1 - reset)
    dz = d[0] * (old_h - candidate) * keep * (1 - keep)
    return _joined(dr, dz, dn), _joined(dr, dz, dn * reset), (d[0] * keep,)


LSTM = Cell("lstm", 4, 2, _lstm_forward, _lstm_backward)
GRU = Cell("gru", 3, 1, _gru_forward, _gru_backward)

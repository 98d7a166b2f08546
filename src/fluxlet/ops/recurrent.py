"""The LSTM over a whole sequence."""

from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import as_array
from fluxlet.ops.dense import dense

State = tuple[jax.Array, jax.Array]


def lstm(
    x: Any,
    state: tuple[Any, Any],
    input_weight: Any,
    hidden_weight: Any,
    bias: Any,
    lengths: Any = None,
) -> tuple[jax.Array, State]:
    """Every step's output, `(N, T, hidden)`, and the last `(h, c)`.

    `x` is `(N, T, in)`, and `state` a pair of `(N, hidden)` arrays. The weights are
    `(in, 4 * hidden)` and `(hidden, 4 * hidden)`, their gates in the order input, forget, cell,
    output. Past an example's length its outputs are zero and its state is held.
    """
    x, input_weight, hidden_weight = as_array(x), as_array(input_weight), as_array(hidden_weight)
    h, c = (as_array(part) for part in state)
    _check_shapes(x, h, c, input_weight, hidden_weight)
    lengths = _checked_lengths(lengths, x)
    # Padding may hold anything, and a NaN there would otherwise reach the weights' gradients.
    if lengths is not None:
        x = jnp.where(jnp.arange(x.shape[1])[None, :, None] < lengths[:, None, None], x, 0)
    projected = dense(x, input_weight, bias)
    dtype = jnp.result_type(projected, hidden_weight)
    outputs, h, c = _recur(projected, h.astype(dtype), c.astype(dtype), hidden_weight, lengths)
    return outputs, (h, c)


def _recur(
    projected: jax.Array, h: jax.Array, c: jax.Array, weight: jax.Array, lengths: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def step(state: State, inputs: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
        (h, c), (time, gates) = state, inputs
        admit, keep, candidate, emit = jnp.split(gates + h @ weight, 4, axis=-1)
        new_c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        new_h = jax.nn.sigmoid(emit) * jnp.tanh(new_c)
        if lengths is None:
            return (new_h, new_c), new_h
        live = (time < lengths)[:, None]
        return (jnp.where(live, new_h, h), jnp.where(live, new_c, c)), jnp.where(live, new_h, 0)

    times = jnp.arange(projected.shape[1])
    (h, c), outputs = jax.lax.scan(step, (h, c), (times, projected.swapaxes(0, 1)))
    return outputs.swapaxes(0, 1), h, c


def _check_shapes(
    x: jax.Array, h: jax.Array, c: jax.Array, input_weight: jax.Array, hidden_weight: jax.Array
) -> None:
    if hidden_weight.ndim != 2 or hidden_weight.shape[1] != 4 * hidden_weight.shape[0]:
        raise ValueError(
            "lstm expects a hidden weight of shape (hidden, 4 * hidden), "
            f"but got {hidden_weight.shape}"
        )
    hidden = hidden_weight.shape[0]
    if input_weight.shape[1:] != (4 * hidden,):
        raise ValueError(
            f"lstm expects an input weight of shape (in, {4 * hidden}), "
            f"but got {input_weight.shape}"
        )
    if x.ndim != 3 or x.shape[2] != input_weight.shape[0]:
        raise ValueError(
            f"lstm expects an input of shape (N, T, {input_weight.shape[0]}), but got {x.shape}"
        )
    if not h.shape == c.shape == (x.shape[0], hidden):
        raise ValueError(
            f"lstm expects a state of two arrays of shape {(x.shape[0], hidden)}, "
            f"but got {h.shape} and {c.shape}"
        )


def _checked_lengths(lengths: Any, x: jax.Array) -> jax.Array | None:
    if lengths is None:
        return None
    lengths = as_array(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lstm expects integer lengths, but got {lengths.dtype}")
    if lengths.shape != x.shape[:1]:
        raise ValueError(f"lstm expects lengths of shape {x.shape[:1]}, but got {lengths.shape}")
    return lengths

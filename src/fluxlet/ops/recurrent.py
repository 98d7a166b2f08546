"""Elman's network, the LSTM and the GRU over whole sequences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.core import as_array, scan
from fluxlet.ops import activations
from fluxlet.ops.activations import Activation
from fluxlet.ops.dense import dense
from fluxlet.ops.dtypes import as_float, widened
from fluxlet.ops.indexing import checked_lengths, without_padding
from fluxlet.ops.kernels.recurrent import recur, recur_projected
from fluxlet.ops.kernels.recurrent_cells import GRU, LSTM, Cell


def elman(
    x: jax.Array,
    h: jax.Array,
    input_weight: Any,
    hidden_weight: Any,
    bias: Any,
    activation: Activation,
    lengths: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """As `lstm`, for checked inputs and `h = activation(x @ w + h @ hidden_weight + bias)`."""
    inputs = dense(without_padding(x, lengths), input_weight, bias)
    # The weight's gradient sums over the steps, which half precision could not do for long.
    weight = widened(hidden_weight)
    if any(activation is own for own in vars(activations).values()):
        return _cached_unroll(jax.lax.scan, activation, inputs, h, weight, lengths)
    # Any other may read handles or settings, which JAX's cache cannot see.
    return _unroll(scan, activation, inputs, h, weight, lengths)


def _unroll(
    loop: Callable[..., tuple[jax.Array, jax.Array]],
    activation: Activation,
    inputs: jax.Array,
    h: jax.Array,
    weight: jax.Array,
    lengths: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    def advance(h: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        time, x = now
        new = activation(x + dense(h, weight.astype(h.dtype)))
        if lengths is None:
            return new, new
        live = (time < lengths)[:, None]
        return jnp.where(live, new, h), jnp.where(live, new, 0)

    h, outputs = loop(advance, h, (jnp.arange(inputs.shape[1]), inputs.swapaxes(0, 1)))
    return outputs.swapaxes(0, 1), h


# Without it, every uncompiled call would compile the loop again.
_cached_unroll = jax.jit(_unroll, static_argnums=(0, 1))


def lstm(
    x: Any,
    state: tuple[Any, Any],
    input_weight: Any,
    hidden_weight: Any,
    bias: Any,
    lengths: Any = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Every step's output, `(N, T, hidden)`, and the last `(h, c)`.

    `x` is `(N, T, in)`, and `state` a pair of `(N, hidden)` arrays. The weights are
    `(in, 4 * hidden)` and `(hidden, 4 * hidden)`, their gates in the order input, forget, cell,
    output. Past an example's length its outputs are zero and its state is held.
    """
    y, h, c = _run(LSTM, x, state, input_weight, hidden_weight, bias, None, lengths)
    return y, (h, c)


def projected_lstm(
    x: jax.Array,
    state: tuple[jax.Array, jax.Array],
    input_weight: Any,
    hidden_weight: Any,
    projection: Any,
    bias: Any,
    lengths: jax.Array | None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """As `lstm`, for checked inputs, where each step's `h` is multiplied by `projection`.

    That is `(hidden, size)`, so `h` is `(N, size)` and the hidden weight `(size, 4 * hidden)`.
    """
    terms = dense(without_padding(x, lengths), input_weight, bias)
    y, h, c = recur_projected(lengths, terms, state, as_array(hidden_weight), as_array(projection))
    return y, (h, c)


def gru(
    x: Any,
    h: Any,
    input_weight: Any,
    hidden_weight: Any,
    bias: Any,
    hidden_bias: Any,
    lengths: Any = None,
) -> tuple[jax.Array, jax.Array]:
    """As `lstm`, with the gates reset, update and candidate, and one array of state.

    As in PyTorch, the reset gate multiplies the hidden state's term after its bias is added.
    """
    y, h = _run(GRU, x, (h,), input_weight, hidden_weight, bias, hidden_bias, lengths)
    return y, h


def _run(
    cell: Cell,
    x: Any,
    state: Any,
    input_weight: Any,
    hidden_weight: Any,
    bias: Any,
    hidden_bias: Any,
    lengths: Any,
) -> tuple[jax.Array, ...]:
    x, hidden_weight, state = as_array(x), as_float(hidden_weight), [as_array(s) for s in state]
    hidden_bias = None if hidden_bias is None else as_array(hidden_bias)
    _check_weights(cell, input_weight, hidden_weight, hidden_bias)
    _check_inputs(cell, x, state, input_weight.shape[0], hidden_weight.shape[0])
    if lengths is not None:
        lengths = checked_lengths(lengths, *x.shape[:2]).astype(jnp.int32)
    terms = dense(without_padding(x, lengths), input_weight, bias)
    dtype = jnp.result_type(terms, hidden_weight)
    arrays = (terms, state[0], state[1] if cell is LSTM else None, hidden_weight, hidden_bias)
    inputs = [None if array is None else array.astype(dtype) for array in arrays]
    if x.shape[1] == 1 and lengths is None:
        return _one_step(cell, *inputs)
    return recur(lengths, *inputs, cell=cell)


@functools.partial(jax.jit, static_argnums=0)
def _one_step(cell: Cell, terms: jax.Array, h: jax.Array, c: Any, *weights: Any) -> Any:
    """The loop's kernel first rearranges the hidden weight, which one step does not repay."""
    state = tuple(map(widened, (h, c)[: cell.states]))
    state, _, _ = cell.forward(widened(terms[:, 0]), widened(dense(h, *weights)), state)
    return tuple(x.astype(terms.dtype) for x in (state[0][:, None], *state))


def _check_weights(
    cell: Cell, input_weight: jax.Array, hidden_weight: jax.Array, hidden_bias: jax.Array | None
) -> None:
    if hidden_weight.ndim != 2 or hidden_weight.shape[1] != cell.gates * hidden_weight.shape[0]:
        raise ValueError(
            f"{cell} expects a hidden weight of shape (hidden, {cell.gates} * hidden), "
            f"but got {hidden_weight.shape}"
        )
    width = hidden_weight.shape[1]
    if input_weight.shape[1:] != (width,):
        raise ValueError(
            f"{cell} expects an input weight of shape (in, {width}), but got {input_weight.shape}"
        )
    if hidden_bias is not None and hidden_bias.shape != (width,):
        raise ValueError(
            f"{cell} expects a hidden bias of shape ({width},), but got {hidden_bias.shape}"
        )


def _check_inputs(
    cell: Cell, x: jax.Array, state: list[jax.Array], features: int, hidden: int
) -> None:
    if x.ndim != 3 or x.shape[2] != features:
        raise ValueError(f"{cell} expects an input of shape (N, T, {features}), but got {x.shape}")
    shapes, expected = [part.shape for part in state], [(x.shape[0], hidden)] * cell.states
    if shapes != expected:
        raise ValueError(f"{cell} expects a state with the shapes {expected}, but got {shapes}")

"""The whole loop of an LSTM or a GRU as one kernel each way, with the state kept wide.

The arguments are in the order that native/recurrent/forward.cc and backward.cc describe.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.dtypes import widened
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.cpu.backend import EVERY_FLOAT, CpuLibrary
from fluxlet.ops.kernels.dense import grad_weight
from fluxlet.ops.kernels.dispatch.custom_backward import with_backward
from fluxlet.ops.kernels.dispatch.kernel import Kernel
from fluxlet.ops.kernels.dispatch.shards import Split
from fluxlet.ops.kernels.recurrent_cells import LSTM, Cell, State

Array = jax.Array


def _scan_steps(
    step: Any, state: State, sequences: Any, lengths: Array | None, reverse: bool = False
) -> tuple[State, Any]:
    """`lax.scan` along axis 1. Past an example's length its state is held and its outputs are 0."""

    def masked(state: State, inputs: Any) -> tuple[State, Any]:
        new_state, outputs = step(state, *inputs[1])
        if lengths is None:
            return new_state, outputs
        live = (inputs[0] < lengths)[:, None]
        held = tuple(jnp.where(live, new, old) for new, old in zip(new_state, state, strict=True))
        return held, [jnp.where(live, output, 0) for output in outputs]

    def exchanged(arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), arrays)

    times = jnp.arange(sequences[0].shape[1])
    state, outputs = jax.lax.scan(masked, state, (times, exchanged(sequences)), reverse=reverse)
    return state, exchanged(outputs)


def _product(x: Array, weight: Array) -> Array:
    return jnp.matmul(x.astype(weight.dtype), weight, preferred_element_type=x.dtype)


def _recur(*inputs: Any, cell: Cell, keep: bool) -> tuple[Array, ...]:
    lengths, terms, *first, weight, bias = inputs

    def step(state: State, terms: Array) -> tuple[State, list[Array]]:
        hidden = _product(state[0], weight) + (0 if bias is None else widened(bias)[None])
        state, gates, memo = cell.forward(widened(terms), hidden, state)
        return state, [state[0], gates, memo] if keep else [state[0]]

    start = tuple(map(widened, first[: cell.states]))
    state, (y, *kept) = _scan_steps(step, start, [terms], lengths)
    return *(x.astype(terms.dtype) for x in (y, *state)), *kept


@jax.jit
def recur_projected(
    lengths: Array | None, terms: Array, state: State, weight: Array, projection: Array
) -> tuple[Array, ...]:
    """`(y, h, c)` of an LSTM whose `h` is multiplied by `projection`. It has no kernel."""
    # Their gradients sum over the steps, which half precision could not do for long.
    weight, projection, dtype = widened(weight), widened(projection), terms.dtype

    def step(state: State, terms: Array) -> tuple[State, list[Array]]:
        hidden = _product(state[0], weight.astype(dtype))
        (unprojected, c), _, _ = LSTM.forward(widened(terms), hidden, state)
        h = _product(unprojected, projection.astype(dtype))
        return (h, c), [h]

    state, (y,) = _scan_steps(step, tuple(map(widened, state)), [terms], lengths)
    return tuple(x.astype(dtype) for x in (y, *state))


def _delayed(first: Array, sequence: Array) -> Array:
    """The state before each step, from `first` and the state after each."""
    return jnp.concatenate([first[:, None].astype(sequence.dtype), sequence], 1)[:, :-1]


def _recur_grad(*inputs: Any, cell: Cell) -> tuple[Array, ...]:
    lengths, gates, memos, trail, first, weight, dy, *last = inputs

    def step(d: State, gates: Array, memo: Array, old: Array, dy: Array | None) -> Any:
        d = d if dy is None else (d[0] + dy, *d[1:])
        dterms, dhidden, d = cell.backward(gates, memo, old, d)
        return (d[0] + _product(dhidden, weight.T), *d[1:]), [dterms, dhidden]

    start = tuple(widened(jnp.zeros_like(first) if d is None else d) for d in last[: cell.states])
    sequences = [gates, memos, _delayed(first, trail), dy]
    d, (dterms, dhidden) = _scan_steps(step, start, sequences, lengths, reverse=True)
    return tuple(x.astype(weight.dtype) for x in (dterms, d[0], d[1] if cell is LSTM else dhidden))


def _native(*inputs: Any, cell: Cell, keep: bool) -> Sequence[Array]:
    terms, h = inputs[1:3]
    y_shape = (*terms.shape[:2], h.shape[1])
    wide = [*[h.shape] * cell.states, *([terms.shape, y_shape] if keep else [])]
    in_place = {1: 1 + cell.states} if keep and terms.dtype == jnp.float32 else None
    options = library.product_options(terms)
    return library.call(
        cell.name,
        inputs,
        [library.like(terms, y_shape), *wide],
        keep=keep,
        in_place=in_place,
        **options,
    )


def _native_grad(*inputs: Any, cell: Cell) -> Sequence[Array]:
    _, gates, _, _, first = inputs[:5]
    dterms = library.like(first, gates.shape)
    outputs: list[library.Output] = [dterms, first.shape, first.shape if cell is LSTM else dterms]
    in_place = {1: 0} if first.dtype == gates.dtype else None
    options = library.product_options(first)
    return library.call(f"{cell.name}_grad", inputs, outputs, in_place=in_place, **options)


_value = Kernel(
    "recurrent",
    _recur,
    [CpuLibrary(_native, EVERY_FLOAT)],
    Split((0, 1, 2, 3), (0, 1, 2, 3, 4), separable=True),
)
_gradient = Kernel(
    "recurrent_grad",
    _recur_grad,
    [CpuLibrary(_native_grad, EVERY_FLOAT)],
    Split((0, 1, 2, 3, 4, 6, 7, 8), (0, 1, 2), separable=True),
)


def _forward(*inputs: Any, cell: Cell) -> Any:
    lengths, _, h, c, weight, _ = inputs
    y, *state, gates, memos = _value(*inputs, cell=cell, keep=True)
    return (y, *state), (lengths, gates, memos, y, h, c, weight)


def _backward(
    residuals: Any, dy: Array | None, dh: Array | None, dc: Array | None = None, *, cell: Cell
) -> Sequence[Array | None]:
    lengths, gates, memos, y, h, c, weight = residuals
    trail = (memos, c) if cell is LSTM else (y, h)
    dterms, dh, third = _gradient(lengths, gates, memos, *trail, weight, dy, dh, dc, cell=cell)
    dc, dhidden = (third, dterms) if cell is LSTM else (None, third)
    return None, dterms, dh, dc, *grad_weight(_delayed(h, y), dhidden)


def _inference(*inputs: Any, cell: Cell) -> tuple[Array, ...]:
    return _value(*inputs, cell=cell, keep=False)


recur = with_backward("recur", _forward, _backward, inference=_inference)
"""`(lengths, terms, h, c, hidden_weight, hidden_bias, *, cell) -> (y, *state)`, in one type."""

"""Recurrent layers over `(N, T, features)`, and their single steps.

The gates are PyTorch's, in its order. `weight` is `(in_features, gates * hidden)` and
`hidden_weight` is `(hidden, gates * hidden)`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet._checks import checked_callable, checked_count, checked_size
from fluxlet._jax_internals import Tracer
from fluxlet.core import RandomStream, as_array
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import check_last_axes
from fluxlet.nn._layer import Bias, Init, InputSize, Weighted, parameter
from fluxlet.nn._recurrent_stack import by_level, through_levels
from fluxlet.nn.dropout import dropped_by
from fluxlet.nn.init import glorot_uniform, zeros
from fluxlet.ops.activations import Activation, tanh
from fluxlet.ops.dropout import checked_probability
from fluxlet.ops.dtypes import widened
from fluxlet.ops.indexing import checked_lengths
from fluxlet.ops.recurrent import elman, gru, lstm, projected_lstm

_WEIGHTS = ("weight", "hidden_weight", "bias")
_SETTINGS = ("in_features", "hidden", "activation", "layers", "dropout", "proj_size", "bias")


class _Recurrence(Weighted):
    """The weights and the loop, which a layer and its cell have in common."""

    _GATES = 1
    proj_size = 0

    def __init__(
        self,
        in_features: InputSize,
        hidden: int,
        *,
        bias: Bias = True,
        init: Init = glorot_uniform,
        hidden_init: Init = glorot_uniform,
    ) -> None:
        self.in_features = checked_size(self, "in_features", in_features, inferable=True)
        self.hidden = checked_size(self, "hidden", hidden)
        self._build_or_wait(self.in_features, init=init, hidden_init=hidden_init, bias=bias)

    @property
    def _outputs(self) -> int:
        return self.proj_size or self.hidden

    def _build(self, in_features: int, init: Init, hidden_init: Init, bias: Bias) -> None:
        self.in_features, width = in_features, self._GATES * self.hidden
        self._create(init, (in_features, width), bias, (width,))
        shape = (self._outputs, width)
        self.hidden_weight = parameter(self, "hidden_init", hidden_init, shape, self.weight.dtype)

    def _run(self, x: jax.Array, state: Any, lengths: jax.Array | None) -> tuple[jax.Array, Any]:
        """Every step's output, and the last state."""
        raise NotImplementedError

    def _checked_input(self, x: ArrayLike, *leading: str) -> jax.Array:
        x, axes = self._input(x), ", ".join(leading)
        if x.ndim != len(leading) + 1:
            raise ValueError(
                f"Expected an input of shape ({axes}, {self.weight.shape[0]}); got {x.shape}. "
                "A layer takes whole sequences, and a cell one step of each."
            )
        check_last_axes(x, self.weight.shape[:1], axes)
        return x

    def _initial(self, state: Any, x: jax.Array, size: int | None = None) -> jax.Array:
        shape = (x.shape[0], size or self.hidden)
        if state is None:
            return jnp.zeros(shape, x.dtype)
        state = as_array(state, x.dtype)
        if state.shape not in (shape, shape[1:]):
            raise ValueError(
                f"Expected a state of shape {shape} or {shape[1:]}; got {state.shape}."
            )
        return jnp.broadcast_to(widened(state), shape).astype(x.dtype)


class _Elman(_Recurrence):
    def __init__(
        self,
        in_features: InputSize,
        hidden: int,
        activation: Activation = tanh,
        *,
        bias: Bias = True,
        init: Init = glorot_uniform,
        hidden_init: Init = glorot_uniform,
    ) -> None:
        self.activation = checked_callable(self, "activation", activation)
        super().__init__(in_features, hidden, bias=bias, init=init, hidden_init=hidden_init)

    def _run(self, x: jax.Array, state: Any, lengths: jax.Array | None) -> tuple[jax.Array, Any]:
        weights = self.weight, self.hidden_weight, self.bias
        return elman(x, self._initial(state, x), *weights, self.activation, lengths)


class _LongShortTerm(_Recurrence):
    _GATES = 4
    projection: Any = None

    def _build(self, in_features: int, init: Init, hidden_init: Init, bias: Bias) -> None:
        super()._build(in_features, init, hidden_init, bias)
        if self.proj_size:
            start = hidden_init if callable(hidden_init) else glorot_uniform
            shape = (self.hidden, self.proj_size)
            self.projection = parameter(self, "hidden_init", start, shape, self.weight.dtype)

    def _run(self, x: jax.Array, state: Any, lengths: jax.Array | None) -> tuple[jax.Array, Any]:
        h, c = _pair(state)
        state = self._initial(h, x, self._outputs), self._initial(c, x)
        weights = self.weight, self.hidden_weight
        if self.proj_size:
            return projected_lstm(x, state, *weights, self.projection, self.bias, lengths)
        return lstm(x, state, *weights, self.bias, lengths)


class _Gated(_Recurrence):
    _GATES = 3

    def _build(self, in_features: int, init: Init, hidden_init: Init, bias: Bias) -> None:
        super()._build(in_features, init, hidden_init, bias)
        self.hidden_bias = None
        if self.bias is not None:
            self.hidden_bias = parameter(self, "bias", zeros, self.bias.shape, self.weight.dtype)

    def _run(self, x: jax.Array, state: Any, lengths: jax.Array | None) -> tuple[jax.Array, Any]:
        weights = self.weight, self.hidden_weight, self.bias, self.hidden_bias
        return gru(x, self._initial(state, x), *weights, lengths)


def _held_by_each_layer(name: str) -> AttributeError:
    return AttributeError(f"Each of the layers has its own {name}, as in .stack[0].{name}.")


class _OverSequence(_Recurrence):
    """One layer, with weights of its own; or several, each of which is a layer in `stack`."""

    layers, dropout = 1, 0.0

    def _stack_up(
        self,
        level: Callable[[Any], "_OverSequence"],
        in_features: InputSize,
        layers: int,
        dropout: float,
    ) -> bool:
        """Whether this is a stack. If so, `level` makes each of its layers from an input size."""
        layers = checked_size(self, "layers", layers)
        dropout = checked_probability(dropout, "dropout")
        if layers == 1:
            if dropout:
                message = (
                    "dropout acts between layers, so with one it does nothing. Use nn.Dropout."
                )
                warnings.warn(message, stacklevel=3)
            return False
        first = level(in_features)
        self.layers, self.dropout, self.random = layers, dropout, RandomStream()
        self.stack = [first, *(level(first._outputs) for _ in range(layers - 1))]
        self.hidden = first.hidden
        return True

    def __getattr__(self, name: str) -> Any:
        if name in ("in_features", "activation") and self.layers > 1:
            return getattr(self.stack[0], name)
        if name in _WEIGHTS and self.layers > 1:
            raise _held_by_each_layer(name)
        return super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("activation", *_WEIGHTS) and self.layers > 1:
            raise _held_by_each_layer(name)
        super().__setattr__(name, value)

    def _settings(self) -> dict[str, Any]:
        if self.layers == 1:
            return super()._settings()
        settings = self.stack[0]._settings() | {"layers": self.layers, "dropout": self.dropout}
        return {name: settings[name] for name in _SETTINGS if name in settings}

    def _states_by_level(self, state: Any) -> list[Any]:
        return by_level(state, self.layers)

    def _between_levels(self, x: jax.Array) -> jax.Array:
        return dropped_by(self, x, self.dropout)

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        return_state: bool = False,
    ) -> Any:
        """Every step's output, `(N, T, hidden)`; with `return_state`, also the last state.

        A state is `(N, hidden)`, or `(hidden,)` for all examples, and starts at 0. With several
        `layers` it is `(layers, N, hidden)`. Past its entry in `lengths`, `(N,)`, an example's
        outputs are 0 and its state is held.
        """
        if self.layers == 1:
            outputs, state = self._alone(x, state, lengths)
        else:
            levels = [functools.partial(m, lengths=lengths, return_state=True) for m in self.stack]
            states = self._states_by_level(state)
            outputs, state = through_levels(levels, self._between_levels, x, states)
        return (outputs, state) if return_state else outputs

    def _alone(self, x: ArrayLike, state: Any, lengths: ArrayLike | None) -> tuple[jax.Array, Any]:
        x = self._checked_input(x, "N", "T")
        if lengths is not None:
            lengths = checked_lengths(lengths, x.shape[0], x.shape[1])
        outputs, state = self._run(x, state, lengths)
        if isinstance(lengths, Tracer):
            # What raises outside compilation must not pass unseen inside it.
            fit = jnp.where((lengths >= 0) & (lengths <= x.shape[1]), 1, jnp.nan).astype(x.dtype)
            outputs *= fit[:, None, None]
            state = jax.tree.map(lambda part: part * fit[:, None], state)
        return outputs, state


class _OneStep(_Recurrence):
    def __call__(self, x: ArrayLike, state: Any = None) -> Any:
        """The state after one step on `x`, `(N, in_features)`."""
        return self._run(self._checked_input(x, "N")[:, None], state, None)[1]


class RNN(_OverSequence, _Elman):
    """Elman's network: `h = activation(x @ weight + h @ hidden_weight + bias)`.

    `layers` and `dropout` are as in `LSTM`.
    """

    def __init__(
        self,
        in_features: InputSize,
        hidden: int,
        activation: Activation = tanh,
        *,
        layers: int = 1,
        dropout: float = 0.0,
        bias: Bias = True,
        init: Init = glorot_uniform,
        hidden_init: Init = glorot_uniform,
    ) -> None:
        options: dict[str, Any] = {"bias": bias, "init": init, "hidden_init": hidden_init}
        level = functools.partial(RNN, hidden=hidden, activation=activation, **options)
        if not self._stack_up(level, in_features, layers, dropout):
            super().__init__(in_features, hidden, activation, **options)


class LSTM(_OverSequence, _LongShortTerm):
    """Long short-term memory. Its state is `(h, c)`, and its gates input, forget, cell, output.

    Several `layers` are kept in the list `stack`, with `dropout` between them while training. With
    `proj_size`, each step's `h` is multiplied down to that size by the weight `projection`.

    >>> outputs, (h, c) = nn.LSTM(3, 8)(np.ones((2, 5, 3)), lengths=[5, 2], return_state=True)
    >>> outputs.shape, h.shape
    ((2, 5, 8), (2, 8))
    """

    def __init__(
        self,
        in_features: InputSize,
        hidden: int,
        *,
        layers: int = 1,
        dropout: float = 0.0,
        proj_size: int = 0,
        bias: Bias = True,
        init: Init = glorot_uniform,
        hidden_init: Init = glorot_uniform,
    ) -> None:
        if checked_count(proj_size, "proj_size", least=0):
            self.proj_size = int(proj_size)
        options: dict[str, Any] = {"bias": bias, "init": init, "hidden_init": hidden_init}
        level = functools.partial(LSTM, hidden=hidden, proj_size=proj_size, **options)
        if not self._stack_up(level, in_features, layers, dropout):
            super().__init__(in_features, hidden, **options)

    def _states_by_level(self, state: Any) -> list[Any]:
        return list(zip(*(by_level(part, self.layers) for part in _pair(state)), strict=True))


class GRU(_OverSequence, _Gated):
    """Gated recurrent unit, with the gates reset, update, new.

    The reset gate scales `h @ hidden_weight + hidden_bias`, as in PyTorch and cuDNN. `layers` and
    `dropout` are as in `LSTM`.
    """

    def __init__(
        self,
        in_features: InputSize,
        hidden: int,
        *,
        layers: int = 1,
        dropout: float = 0.0,
        bias: Bias = True,
        init: Init = glorot_uniform,
        hidden_init: Init = glorot_uniform,
    ) -> None:
        options: dict[str, Any] = {"bias": bias, "init": init, "hidden_init": hidden_init}
        level = functools.partial(GRU, hidden=hidden, **options)
        if not self._stack_up(level, in_features, layers, dropout):
            super().__init__(in_features, hidden, **options)


class RNNCell(_OneStep, _Elman):
    """One step of an `RNN`: `cell(x, h)` gives the next `h`."""


class LSTMCell(_OneStep, _LongShortTerm):
    """One step of an `LSTM`: `cell(x, (h, c))` gives the next `(h, c)`."""


class GRUCell(_OneStep, _Gated):
    """One step of a `GRU`: `cell(x, h)` gives the next `h`."""


def _pair(state: Any) -> Any:
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(f"Expected the state as a pair (h, c); got a {type(state).__name__}.")
    return state or (None, None)

"""The Transformer block."""

from contextlib import nullcontext
from typing import Any

import jax

from fluxlet._checks import checked_size
from fluxlet.core import is_unsized, modules
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import check_last_axes, checked_activation
from fluxlet.nn._layer import Initialiser, InputSize, Sized, first_weight, in_type_of
from fluxlet.nn.attention import MultiHeadAttention, is_plain_dense
from fluxlet.nn.init import glorot_uniform
from fluxlet.nn.kv_cache import KVCache
from fluxlet.nn.linear import Dense
from fluxlet.nn.normalisation import LayerNorm
from fluxlet.nn.positions import RotaryPositions
from fluxlet.ops.activations import Activation, gelu
from fluxlet.ops.dropout import checked_probability, dropout


class TransformerBlock(Sized):
    """Self-attention, then a two-layer network, each with a `LayerNorm` and a skip connection.

    Args:
        size: The features of the input and the result, or `...` for `fl.autosize`.
        heads: The number of attention heads.
        hidden: The width of the network; by default `4 * size`.
        activation: The network's activation.
        causal: Hides later tokens, unless a call says otherwise.
        norm_first: Normalises each branch's input, as GPT-2 does; otherwise each sum, as BERT does.
        dropout: Applies to the attention weights, the hidden layer and each branch's result.
        bias: Whether the projections and the norms have biases.
        eps: The norms'.
        key_heads: As in `MultiHeadAttention`.
        head_size: As in `MultiHeadAttention`.
        scale: As in `MultiHeadAttention`.
        window: As in `MultiHeadAttention`.
        rotary: As in `MultiHeadAttention`.
        init: The projections' initialiser.

    Examples:
        >>> nn.TransformerBlock(16, 4, causal=True)(np.ones((2, 5, 16))).shape
        (2, 5, 16)
    """

    def __init__(
        self,
        size: InputSize,
        heads: int,
        hidden: int | None = None,
        activation: Activation = gelu,
        *,
        causal: bool = False,
        norm_first: bool = True,
        dropout: float = 0,
        bias: bool = True,
        eps: float = 1e-5,
        key_heads: int | None = None,
        head_size: int | None = None,
        scale: float | None = None,
        window: int | None = None,
        rotary: bool | RotaryPositions = False,
        init: Initialiser = glorot_uniform,
    ) -> None:
        self.size = checked_size(self, "size", size, inferable=True)
        self.hidden = None if hidden is None else checked_size(self, "hidden", hidden)
        self.causal, self.norm_first = causal, norm_first
        self.dropout = checked_probability(dropout, "dropout")
        self.attention = MultiHeadAttention(
            size,
            heads,
            bias=bias,
            dropout=dropout,
            key_heads=key_heads,
            head_size=head_size,
            scale=scale,
            window=window,
            rotary=rotary,
            init=init,
        )
        activation = checked_activation(self, activation)
        self._build_or_wait(self.size, activation=activation, bias=bias, eps=eps, init=init)

    def _build(
        self, size: int, activation: Activation, bias: bool, eps: float, init: Initialiser
    ) -> None:
        self.size, hidden = size, self.hidden or 4 * size
        self.linear1 = Dense(size, hidden, activation, bias=bias, init=init)
        self.linear2 = Dense(hidden, size, bias=bias, init=init)
        self.norm1 = LayerNorm(size, bias=bias, eps=eps)
        self.norm2 = LayerNorm(size, bias=bias, eps=eps)

    def _describe(self) -> str | None:
        return super()._describe() if is_unsized(self) or self._is_as_built() else None

    def _is_as_built(self) -> bool:
        """Whether the constructor's arguments say all that there is to print."""
        attention = self.attention
        return (
            type(attention) is MultiHeadAttention
            and attention._is_as_built()
            and attention.query_norm is attention.key_norm is None
            and all(is_plain_dense(x, attention.bias) for x in (self.linear1, self.linear2))
            and type(self.norm1) is type(self.norm2) is LayerNorm
        )

    def _inner_attention(self) -> MultiHeadAttention | None:
        """The attention layer, through any wrappers."""
        found = modules(self.attention).values()
        return next((layer for layer in found if isinstance(layer, MultiHeadAttention)), None)

    def _settings(self) -> dict[str, Any]:
        shared = ("heads", "bias", "key_heads", "head_size", "scale", "window", "rotary")
        attention = self._inner_attention()
        settings = super()._settings() | {name: getattr(attention, name, None) for name in shared}
        if not is_unsized(self):
            settings |= {"activation": self.linear1.activation, "eps": self.norm1.eps}
        return settings

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty `KVCache` for this block, with room for `capacity` tokens of each example."""
        return (self._inner_attention() or self.attention).new_cache(batch, capacity)

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        causal: bool | None = None,
        cache: KVCache | None = None,
        key_lengths: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> jax.Array:
        """`(N, T, size)` to the same shape. The options are `MultiHeadAttention`'s."""
        x = in_type_of(first_weight(self.linear2, self), x)
        check_last_axes(x, (self.size,), "N, T")
        causal = self.causal if causal is None else causal
        # Only when given, so that an attention of the user's need not take them.
        given = {"key_lengths": key_lengths, "bias": bias, "positions": positions}
        extras: dict[str, Any] = {name: value for name, value in given.items() if value is not None}

        def attend(x: jax.Array) -> jax.Array:
            return self._dropped(self.attention(x, mask=mask, causal=causal, cache=cache, **extras))

        def transform(x: jax.Array) -> jax.Array:
            return self._dropped(self.linear2(self._dropped(self.linear1(x))))

        for norm, branch in ((self.norm1, attend), (self.norm2, transform)):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x

    def _dropped(self, x: jax.Array) -> jax.Array:
        attention = self._inner_attention()
        with nullcontext() if attention is None else attention._own_randomness():
            return dropout(x, self.dropout, training=self.dropout != 0 and self.training)

"""What the models share whose decoder attends to the output of an encoder."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from fluxlet import nn
from fluxlet.core import Jit, Module, as_array
from fluxlet.core.types import ArrayLike
from fluxlet.models.text.decoding import Start
from fluxlet.models.text.generation_settings import Generative
from fluxlet.models.text.padding import checked_batch, checked_mask, over_keys, positions_of
from fluxlet.models.wrappers import unwrapped


class Memory(NamedTuple):
    """The encoder's output as one block's cross-attention takes it: itself, or else cached."""

    encoded: jax.Array | None
    cache: nn.KVCache | None
    mask: jax.Array | None


class Caches(NamedTuple):
    """For each block of a decoder, its own keys and values, and the encoder's."""

    own: Sequence[nn.KVCache | None]
    memories: Sequence[Memory]


class Block(Module):
    """Self-attention, cross-attention in a decoder, and a network; each adds to its input.

    `norm()` makes the layer that normalises each one's input.
    """

    def __init__(self, attention: Any, cross: Any, mlp: Any, norm: Any, dropout: float) -> None:
        self.attention_norm, self.attention = norm(), attention
        self.cross_norm, self.cross = None if cross is None else norm(), cross
        self.mlp_norm, self.mlp = norm(), mlp
        self.drop = nn.Dropout(dropout)

    def __call__(self, x: jax.Array, memory: Memory | None = None, **options: Any) -> jax.Array:
        x += self.drop(self.attention(self.attention_norm(x), causal=bool(memory), **options))
        if memory:
            queries = self.cross_norm(x)  # type: ignore[misc]
            x += self.drop(
                self.cross(queries, memory.encoded, cache=memory.cache, mask=memory.mask)
            )
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class EncoderDecoder(Generative):
    """Inputs and the decoder's ids, `(N, T)`, to the logits of each one's successor.

    With no head, the result is the decoder's last hidden states.
    """

    _encodes_prompts: ClassVar = True
    decoder: Any
    head: Any

    def _encoded(self, inputs: ArrayLike, mask: ArrayLike | None) -> jax.Array:
        raise NotImplementedError

    def _decoded(
        self, ids: jax.Array, caches: Caches, mask: jax.Array | None, positions: jax.Array
    ) -> jax.Array:
        """What the head sees. `mask` is self-attention's, over the caches' slots."""
        raise NotImplementedError

    def features(
        self, inputs: ArrayLike, decoder_ids: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        """What the head sees, `(N, T, size)`. `mask` marks the real inputs."""
        ids, _ = checked_batch(decoder_ids, None, getattr(self, "context", None))
        encoded, depth = self._encoded(inputs, mask), len(self.decoder.layers)
        if ids.shape[0] != (count := encoded.shape[0]):
            raise ValueError(f"Expected decoder_ids for {count} inputs; got {ids.shape}.")
        mask = None if mask is None else checked_mask(mask, encoded.shape[:2])
        caches = Caches([None] * depth, [Memory(encoded, None, over_keys(mask))] * depth)
        return self._decoded(ids, caches, None, positions_of(ids, None))

    def __call__(
        self, inputs: ArrayLike, decoder_ids: ArrayLike, mask: ArrayLike | None = None
    ) -> jax.Array:
        x = self.features(inputs, decoder_ids, mask)
        return x if self.head is None else self.head(x)

    def next_logits(
        self, ids: jax.Array, caches: Caches, mask: jax.Array, positions: jax.Array
    ) -> jax.Array:
        """`(N, vocab)`, after the last of `ids`. `mask` marks the caches' slots of real tokens."""
        return self.head(self._decoded(ids, caches, over_keys(mask), positions)[:, -1])

    def _blocks(self) -> list[Block]:
        return unwrapped(self.decoder).layers

    def _start_from(self, inputs: np.ndarray, mask: np.ndarray | None = None) -> Start:
        """Runs the encoder, and projects its output once for each block."""
        token, encoded = self._start_token(), _encode(self, inputs, mask)
        keys = None if mask is None else over_keys(as_array(mask))
        memories = [Memory(None, b.cross.cross_cache(encoded), keys) for b in self._blocks()]
        prompts = [np.array([token], np.int32)] * len(inputs)
        return Start(prompts, functools.partial(self._new_caches, memories))

    def _start_token(self) -> int:
        config = self._generation_config()
        key = "decoder_start_token_id"
        key = "bos_token_id" if config.has("bos_token_id") and not config.has(key) else key
        token = config.token(key, None, self._embedding().weight.shape[0])
        if token is None or token < 0:
            config.refuse(key, f"a {key}, the token that the decoder starts from")
        return token

    def _new_caches(self, memories: Sequence[Memory], batch: int, capacity: int) -> Caches:
        return Caches([b.attention.new_cache(batch, capacity) for b in self._blocks()], memories)


def _run_encoder(model: EncoderDecoder, inputs: jax.Array, mask: jax.Array | None) -> jax.Array:
    return model._encoded(inputs, mask)


_encode = Jit(_run_encoder, name="fl.generate", warn_after=None)

"""What the models share that predict each token from those before it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet import nn
from fluxlet.core.types import ArrayLike
from fluxlet.models.config import Config
from fluxlet.models.pretrained import Head, blank
from fluxlet.models.text.decoding import Start
from fluxlet.models.text.generation_settings import Generative
from fluxlet.models.text.padding import at_last_token, checked_batch, over_keys, positions_of

Caches = Sequence[nn.KVCache]


class Decoder(Generative):
    """Token ids, `(N, T)`, and a mask of the real ones, to what the head makes of them.

    That is the logits of each token's successor, `(N, T, vocab)`; those of each token's class or of
    the whole text's, read at its last token; or with no head the last hidden states.
    """

    _padding: int | None = None
    """The configuration's `pad_token_id`, which a head for whole texts skips."""

    def _hidden(
        self, ids: jax.Array, mask: jax.Array | None, positions: jax.Array, caches: Caches | None
    ) -> jax.Array:
        """The last hidden states. `mask` is attention's, over any caches' slots."""
        raise NotImplementedError

    def _attentions(self) -> list[nn.MultiHeadAttention]:
        raise NotImplementedError

    def features(self, ids: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        """What the head sees, `(N, T, size)`."""
        ids, mask = checked_batch(ids, mask, self._longest)
        return self._hidden(ids, over_keys(mask), positions_of(ids, mask), None)

    def __call__(self, ids: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        ids, mask = checked_batch(ids, mask, self._longest)
        x = self.features(ids) if mask is None else self.features(ids, mask=mask)
        head = getattr(self, self._head_path)
        if head is None:
            return x
        return head(self._summary(x, ids, mask) if self._head_kind == "sequence" else x)

    def _summary(self, x: jax.Array, ids: jax.Array, mask: jax.Array | None) -> jax.Array:
        """Where the end token also pads, the head was trained on the token before it."""
        if self._padding is None:
            return at_last_token(x, mask)
        real = jnp.ones(ids.shape, bool) if mask is None else mask
        words = real & (ids != self._padding)
        first = jnp.arange(ids.shape[1])[None] == real.argmax(1)[:, None]
        return at_last_token(x, words | first)

    def new_caches(self, batch: int, capacity: int) -> list[nn.KVCache]:
        """Empty caches for `next_logits`, with room for `capacity` tokens in each row."""
        return [attention.new_cache(batch, capacity) for attention in self._attentions()]

    def next_logits(
        self, ids: jax.Array, caches: Caches, mask: jax.Array, positions: jax.Array
    ) -> jax.Array:
        """`(N, vocab)`, after the last of `ids`. `mask` marks the caches' slots of real tokens."""
        x = self._hidden(ids, over_keys(mask), positions, caches)
        return getattr(self, self._head_path)(x[:, -1])

    def _start(self, prompts: Sequence[np.ndarray]) -> Start:
        return Start(prompts, self.new_caches)


def decoder_head(config: Config, head: Head, embedding: nn.Embedding, *, tied: bool) -> Any:
    """`tied` is the architecture's default."""
    vocab, size = embedding.weight.shape
    if head.kind == "language":
        init = embedding.weight.T if config.flag("tie_word_embeddings", tied) else blank
        return nn.Dense(size, vocab, bias=False, init=init)
    if head.kind == "token":
        keys = [key for key in ("classifier_dropout", "hidden_dropout") if config.has(key)]
        drop = nn.Dropout(config.rate((*keys, "classifier_dropout")[0], 0.1))
        bias = config.flag("token_classification_bias", True)
        return nn.Chain(drop=drop, score=nn.Dense(size, head.classes, bias=bias, init=blank))
    return head.kind and nn.Dense(size, head.classes, bias=False, init=blank)

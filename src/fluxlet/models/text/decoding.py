"""Running a decoder with key-value caches over one batch of prompts.

Two programs run the model: one for the prompts and one for each new token. Lengths are rounded up,
so that other prompts reuse them. Padding goes on the left, so every row writes the same slot.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core import Jit
from fluxlet.models.text.sampling import NO_TOKEN, Rules
from fluxlet.tree import Tree

SHORTEST_PROMPT = 16
_LONGEST_PIECE = 128  # Longer prompts go in pieces, which bounds the padding and the masks' size.
_SMALLEST_CACHE = 256


class Start(NamedTuple):
    """What a decoder is fed first, and what makes its caches from a batch size and a capacity."""

    prompts: Sequence[np.ndarray]
    new_caches: Callable[[int, int], Tree]


class Rows:
    """A batch's tokens so far, and the model's caches, with room for `room` more in each row."""

    def __init__(self, model: Any, start: Start, room: int) -> None:
        lengths = np.array([len(prompt) for prompt in start.prompts], np.int32)
        check_fits(model, longest := int(lengths.max()), room)
        self._piece = min(rounded(longest, SHORTEST_PROMPT), _LONGEST_PIECE)
        self._fed, self._end = 0, longest + -longest % self._piece
        self._starts, capacity = self._end - lengths, rounded(self._end + room, _SMALLEST_CACHE)
        self._model, self._caches = model, start.new_caches(len(lengths), capacity)
        # Each row is padded with its own tokens, so a repetition penalty needs no mask.
        widths = [(first, capacity - self._end) for first in self._starts]
        self.ids = np.stack(
            [np.pad(row, width, "edge") for row, width in zip(start.prompts, widths, strict=True)]
        )

    def append(self, tokens: np.ndarray) -> None:
        self.ids[:, self._end] = tokens
        self._end, self._piece = self._end + 1, 1

    def next_logits(self) -> jax.Array:
        for first in range(self._fed, self._end, self._piece):
            ids, slot = self.ids[:, first : first + self._piece].copy(), np.array(first, np.int32)
            logits = feed(self._model, self._caches, ids, slot, self._starts, self.ids.shape[1])
        self._fed = self._end
        return logits


def steps(
    model: Any, start: Start, wanted: int, count: int, rules: Rules
) -> Iterator[list[tuple[int, int]]]:
    """Up to `count` times, `(row, token)` for the first `wanted` rows, until each ends."""
    rows, running = Rows(model, start, count), list(range(wanted))
    for step in range(count):
        tokens = rules.choose(rows.next_logits(), rows.ids, step)
        check_chosen(tokens[running])
        yield [(row, int(tokens[row])) for row in running]
        if not (running := [row for row in running if tokens[row] not in rules.end_tokens]):
            return
        rows.append(np.maximum(tokens, 0))


def _feed(
    model: Any, caches: Tree, ids: jax.Array, slot: jax.Array, starts: jax.Array, capacity: int
) -> jax.Array:
    """The logits that follow `ids`, which go at `slot`. Each row's padding ends at its start."""
    slots, starts = jnp.arange(capacity)[None], starts[:, None]
    mask = (starts <= slots) & (slots < slot + ids.shape[1])
    positions = jnp.maximum(slot + jnp.arange(ids.shape[1])[None] - starts, 0)
    logits = model.next_logits(ids, caches, mask, positions)
    if logits.shape[:-1] != (len(ids),):
        raise ValueError(
            f"Expected next_logits to return ({len(ids)}, vocab), the logits after each row's last "
            f"token; got {logits.shape}."
        )
    return logits.astype(jnp.float32)


feed = Jit(_feed, name="fl.generate", warn_after=None)


def rounded(length: int, least: int) -> int:
    """Up to a power of two."""
    return max(1 << (length - 1).bit_length(), least)


def check_chosen(tokens: np.ndarray) -> None:
    if (tokens == NO_TOKEN).any():
        raise ValueError(
            "The model's logits are not finite, so there is no next token. Look for NaN in its "
            "weights, an overflow in float16, or an id or position past the end of an embedding."
        )


def check_fits(model: Any, length: int, new_tokens: int) -> None:
    context = getattr(model, "context", None)
    if context is not None and length + new_tokens > context:
        raise ValueError(
            f"A prompt of {length} tokens and {new_tokens} new ones exceed the model's "
            f"context of {context}. Shorten the prompt, or lower max_new_tokens."
        )


def checked_ids(prompt: Any, vocab: int = 2**31) -> np.ndarray:
    if isinstance(prompt, str):
        raise TypeError("Expected token ids; got text. Pass model.preprocess(texts).")
    ids = np.asarray(prompt)
    if ids.ndim != 1 or ids.size == 0:
        raise ValueError(
            "Expected a list of prompts, each a list of ids that is not empty; got a prompt of "
            f"shape {ids.shape}.{' For one prompt, write [ids].' * (ids.ndim == 0)}"
        )
    if not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"Expected integer token ids; got {ids.dtype}.")
    if (outside := ids[(ids < 0) | (ids >= vocab)]).size:
        raise ValueError(f"Expected token ids from 0 to {vocab - 1}; got {outside[0]}.")
    return ids.astype(np.int32)

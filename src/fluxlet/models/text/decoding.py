"""Running a decoder with key-value caches over one batch of prompts.

Two programs run the model: one for the prompts and a loop over the new tokens. Lengths are rounded
up, so that other prompts reuse them. Padding goes on the left, so every row writes the same slot.
"""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core import Jit
from fluxlet.models.text.device_loop import while_loop
from fluxlet.models.text.sampling import NO_TOKEN, Plan, Plans, Rules
from fluxlet.models.text.spare_caches import in_spare_caches
from fluxlet.ops.attention import with_ordinary_keys
from fluxlet.tree import Tree

SHORTEST_PROMPT = 16
_LONGEST_PIECE = 128  # Longer prompts go in pieces, which bounds the padding and the masks' size.
_SMALLEST_CACHE = 256
# Starting a program costs as much as a token of a small model, but Ctrl-C waits for its end.
_FIRST_RUN, _SECONDS_OF_A_RUN = 8, 0.5


class Start(NamedTuple):
    """What a decoder is fed first, and what makes its caches from a batch size and a capacity."""

    prompts: Sequence[np.ndarray]
    new_caches: Callable[[int, int], Tree]


class Rows:
    """A batch's tokens so far, with room for `room` more in each row."""

    def __init__(self, model: Any, start: Start, room: int) -> None:
        lengths = np.array([len(prompt) for prompt in start.prompts], np.int32)
        check_fits(model, longest := int(lengths.max()), room)
        self._piece = min(rounded(longest, SHORTEST_PROMPT), _LONGEST_PIECE)
        self._model, self._end = model, longest + -longest % self._piece
        self._starts, capacity = self._end - lengths, rounded(self._end + room, _SMALLEST_CACHE)
        # Each row is padded with its own tokens, so a repetition penalty needs no mask.
        widths = [(first, capacity - self._end) for first in self._starts]
        self.ids = np.stack(
            [np.pad(row, width, "edge") for row, width in zip(start.prompts, widths, strict=True)]
        )

    def read_prompts(self, caches: Tree) -> jax.Array:
        """The logits that follow them."""
        for first in range(0, self._end, self._piece):
            ids, slot = self.ids[:, first : first + self._piece].copy(), np.array(first, np.int32)
            logits = feed(self._model, caches, ids, slot, self._starts, self.ids.shape[1])
        return logits

    def append(self, tokens: np.ndarray) -> None:
        self.ids[:, self._end] = tokens
        self._end += 1

    def extend(self, caches: Tree, count: int, running: np.ndarray, plan: Plan) -> np.ndarray:
        """Up to `count` more tokens for each row, `(steps, N)`; fewer if no row is left running."""
        last = self._end - 1
        state = _State(self.ids, np.array(last, np.int32), running)
        stop = np.array(last + count, np.int32)
        state = advance(self._model, caches, state, stop, self._starts, plan)
        self.ids, self._end = np.array(state.ids), int(state.slot) + 1
        return self.ids[:, last + 1 : self._end].T


def steps(
    model: Any, start: Start, wanted: int, count: int, rules: Rules, *, one_by_one: bool
) -> Generator[list[tuple[int, int]], None, None]:
    """Up to `count` times, `(row, token)` for the first `wanted` rows, until each ends.

    Unless they are wanted `one_by_one`, several steps are computed at a time.
    """
    rows, running = Rows(model, start, count), np.arange(len(start.prompts)) < wanted
    with in_spare_caches(start.new_caches(*rows.ids.shape)) as caches:
        logits = rows.read_prompts(caches)
        rows.append(first := rules.choose(logits, rows.ids, 0))
        plans, run, done, size = Plans(rules, logits.shape[-1]), first[None], 0, _FIRST_RUN
        while True:
            for tokens in run:
                check_chosen(tokens[running])
                yield [(int(row), int(tokens[row])) for row in np.flatnonzero(running)]
                running &= ~np.isin(tokens, rules.end_tokens)
            if (done := done + len(run)) == count or not running.any():
                return
            plan, size = plans.at(done, 1 if one_by_one else min(size, count - done))
            began = time.perf_counter()
            run = rows.extend(caches, size, running, plan)
            size = int(len(run) * _SECONDS_OF_A_RUN / max(time.perf_counter() - began, 1e-6)) + 1


class _State(NamedTuple):
    """`slot` is that of the last token chosen, which the model has yet to read."""

    ids: Any
    slot: Any
    running: Any


def _advance(
    model: Any, caches: Tree, state: _State, stop: jax.Array, starts: jax.Array, plan: Plan
) -> _State:
    """Chooses the tokens up to the slot `stop`, or until each row has ended or failed."""

    def step(state: _State) -> _State:
        history, slot = jnp.maximum(state.ids, 0), state.slot
        last = jax.lax.dynamic_slice_in_dim(history, slot, 1, 1)
        logits = _feed(model, caches, last, slot, starts, history.shape[1])
        tokens = plan.choose(logits, history, slot).astype(history.dtype)
        ids = jax.lax.dynamic_update_slice_in_dim(state.ids, tokens[:, None], slot + 1, 1)
        return _State(ids, slot + 1, state.running & (tokens != NO_TOKEN) & ~plan.ends[tokens])

    return while_loop(lambda state: (state.slot < stop) & state.running.any(), step, state)


def _feed(
    model: Any, caches: Tree, ids: jax.Array, slot: jax.Array, starts: jax.Array, capacity: int
) -> jax.Array:
    """The logits that follow `ids`, which go at `slot`. Each row's padding ends at its start."""
    slots, starts = jnp.arange(capacity)[None], starts[:, None]
    mask = (starts <= slots) & (slots < slot + ids.shape[1])
    positions = jnp.maximum(slot + jnp.arange(ids.shape[1])[None] - starts, 0)
    with with_ordinary_keys(True):  # The padding's keys are made from tokens too.
        logits = model.next_logits(ids, caches, mask, positions)
    if logits.shape[:-1] != (len(ids),):
        raise ValueError(
            f"Expected next_logits to return ({len(ids)}, vocab), the logits after each row's last "
            f"token; got {logits.shape}."
        )
    return logits.astype(jnp.float32)


feed = Jit(_feed, name="fl.generate", warn_after=None)
advance = Jit(_advance, name="fl.generate", warn_after=None)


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

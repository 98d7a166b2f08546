"""Choosing the next token from a language model's logits, on the device that has them."""

import dataclasses
import math
import numbers
from typing import NamedTuple, SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet.core import next_key
from fluxlet.core.arrays import from_host

NO_TOKEN = -1
"""What is chosen from logits that are not finite."""

_SIGN = np.uint32(1 << 31)


class _Draw(NamedTuple):
    """The numbers are traced, so that a new value compiles nothing."""

    key: jax.Array
    temperature: np.float32
    top_k: np.float32 | None
    top_p: np.float32 | None
    min_p: np.float32 | None


@dataclasses.dataclass(frozen=True)
class Rules:
    """How tokens are chosen, and which end a row. The defaults take the likeliest, for ever."""

    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1
    end_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("temperature", "top_p", "repetition_penalty"):
            if not isinstance(number := getattr(self, name), SupportsFloat | None):
                raise TypeError(f"Expected a number as {name}; got {number!r}.")
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"Expected a finite temperature of 0 or more; got {self.temperature}.")
        if not isinstance(self.top_k, numbers.Integral | None):
            raise TypeError(f"Expected an integer top_k; got {self.top_k!r}.")
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"Expected a top_k of 1 or more; got {self.top_k}.")
        for name, share in (("top_p", self.top_p), ("min_p", self.min_p)):
            if share is not None and not 0 < share <= 1:
                raise ValueError(f"Expected a {name} in (0, 1]; got {share}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(
                f"Expected a positive repetition_penalty; got {self.repetition_penalty}."
            )

    def choose(self, logits: jax.Array, history: np.ndarray, step: int) -> np.ndarray:
        """A token for each row of `logits`, after those in `history`, of which `step` are new."""
        penalty = None
        if self.repetition_penalty != 1:
            penalty = history, np.float32(self.repetition_penalty)
        banned = self._banned(logits.shape[-1], step)
        return np.asarray(_choose(logits, penalty, banned, self._draw()))

    def _banned(self, vocab: int, step: int) -> np.ndarray | None:
        tokens = self.suppressed + self.suppressed_first * (step == 0)
        tokens += self.end_tokens * (step < self.min_new_tokens)
        return np.isin(np.arange(vocab), tokens) if tokens else None

    def _draw(self) -> _Draw | None:
        if self.temperature == 0:
            return None
        limits = self.top_k, None if self.top_p == 1 else self.top_p, self.min_p
        top_k, top_p, min_p = (None if x is None else np.float32(x) for x in limits)
        return _Draw(next_key(), np.float32(self.temperature), top_k, top_p, min_p)


class Plan(NamedTuple):
    """`Rules` as arrays, for a loop on the device. `banned` and `ends` are masks of the tokens."""

    penalty: np.ndarray | None
    banned: jax.Array | None
    ends: jax.Array
    draw: _Draw | None

    def choose(self, logits: jax.Array, history: jax.Array, slot: jax.Array) -> jax.Array:
        draw = self.draw and self.draw._replace(key=jax.random.fold_in(self.draw.key, slot))
        penalty = None if self.penalty is None else (history, self.penalty)
        return _choose(logits, penalty, self.banned, draw)


class Plans:
    """The plans for one batch's tokens after the first. They share a random key."""

    def __init__(self, rules: Rules, vocab: int) -> None:
        def mask(tokens: tuple[int, ...]) -> jax.Array:
            return from_host(np.isin(np.arange(vocab), tokens))

        self._least = rules.min_new_tokens
        penalty = np.array(rules.repetition_penalty, np.float32)
        banned = mask(rules.suppressed) if rules.suppressed or self._least else None
        self._plan = Plan(
            None if penalty == 1 else penalty, banned, mask(rules.end_tokens), rules._draw()
        )
        self._early = mask(rules.suppressed + rules.end_tokens) if self._least else None

    def at(self, step: int, count: int) -> tuple[Plan, int]:
        """The plan after `step` new tokens, and for how many of the next `count` it holds."""
        if step >= self._least:
            return self._plan, count
        return self._plan._replace(banned=self._early), min(count, self._least - step)


@jax.jit
def _choose(
    logits: jax.Array,
    penalty: tuple[jax.Array, jax.Array] | None,
    banned: jax.Array | None,
    draw: _Draw | None,
) -> jax.Array:
    # Minus infinity is how a model rules a token out, so it is wrong only in a whole row.
    is_sound = _peak(logits) < jnp.inf
    if penalty is not None:
        logits = _penalised(logits, *penalty)
    if banned is not None:
        logits = jnp.where(banned[None], -jnp.inf, logits)
    tokens = logits.argmax(-1) if draw is None else _drawn(logits, draw)
    return jnp.where(is_sound & (_peak(logits) > -jnp.inf), tokens, NO_TOKEN)


def _peak(logits: jax.Array) -> jax.Array:
    """Each row's largest, or its NaN. XLA shares the one pass with a greedy choice."""
    return jnp.take_along_axis(logits, logits.argmax(-1, keepdims=True), -1)[:, 0]


def _penalised(logits: jax.Array, history: jax.Array, penalty: jax.Array) -> jax.Array:
    seen = jnp.zeros(logits.shape, bool).at[jnp.arange(len(logits))[:, None], history].set(True)
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def _drawn(logits: jax.Array, draw: _Draw) -> jax.Array:
    """As in transformers, each limit acts on what the one before it leaves."""
    gaps = logits - logits.max(-1, keepdims=True)
    logits = jnp.where(gaps == 0, 0, gaps / draw.temperature)
    if draw.top_k is not None:
        logits = _keep_largest(logits, jnp.ones_like(logits), draw.top_k)
    if draw.top_p is not None:
        logits = _keep_largest(logits, jax.nn.softmax(logits), draw.top_p)
    if draw.min_p is not None:
        logits = jnp.where(logits < jnp.log(draw.min_p), -jnp.inf, logits)
    return jax.random.categorical(draw.key, logits)


def _keep_largest(logits: jax.Array, weights: jax.Array, total: np.float32) -> jax.Array:
    """Masks all but the fewest largest logits whose `weights` reach `total`. Equals stay together.

    Finding the threshold bit by bit is quicker than a sort, and `total` need not be a constant.
    """
    bits = jax.lax.bitcast_convert_type(logits, jnp.uint32)
    ranks = jnp.where(bits & _SIGN, ~bits, bits | _SIGN)  # Integers in the order of the floats.

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (_SIGN >> index.astype(jnp.uint32))
        reached = jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True) >= total
        return jnp.where(reached, higher, threshold)

    threshold = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[..., :1]))
    return jnp.where(ranks >= threshold, logits, -jnp.inf)

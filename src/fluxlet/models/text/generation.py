"""Continuing a prompt token by token, with key-value caches.

Two programs run the model: one for the prompt and one for each new token. Lengths are rounded up
to powers of two, so that other prompts reuse them.
"""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet import nn
from fluxlet._jax_internals import Tracer
from fluxlet.core import Jit, next_key
from fluxlet.core.handles.frames import current_frame
from fluxlet.models.text.sampling import check_sampling, sample

Choose: TypeAlias = Callable[[jax.Array], np.ndarray]

_SHORTEST_PROMPT = 16
_SMALLEST_CACHE = 256


def chooser(temperature: float, top_k: int | None, top_p: float | None) -> Choose:
    """A function from logits, `(N, vocab)`, to a token for each row."""
    check_sampling(temperature, top_k, top_p)

    def choose(logits: jax.Array) -> np.ndarray:
        host = np.asarray(logits)
        if not np.isfinite(host.max(-1)).all():
            raise ValueError("The model's logits are not finite, so there is no next token.")
        if temperature == 0:
            return host.argmax(-1)
        k = None if top_k is None else np.float32(top_k)
        p = None if top_p in (None, 1) else np.float32(top_p)
        return np.asarray(sample(logits, next_key(), np.float32(temperature), k, p))

    return choose


def generate(
    model: Any, ids: Any, max_new_tokens: int, choose: Choose, end_token: int | None
) -> jax.Array:
    """`ids` and up to `max_new_tokens` more, from a `GPT2`."""
    if current_frame() or isinstance(ids, Tracer):
        raise ValueError("generate compiles its own steps; call it outside fl.jit and gradients.")
    prompts = _checked_prompts(model, ids, operator.index(max_new_tokens))
    columns, ended = [prompts], np.zeros(len(prompts), bool)
    tokens = _tokens(model, prompts, prompts.shape[1] + max_new_tokens, choose)
    for token in itertools.islice(tokens, max_new_tokens):
        if end_token is not None:
            token = np.where(ended, end_token, token)
            ended = token == end_token
        columns.append(token[:, None])
        if ended.all():
            break
    result = np.concatenate(columns, 1, dtype=np.int32)
    return jax.device_put(result if np.ndim(ids) == 2 else result[0])


def _tokens(model: Any, prompts: np.ndarray, total: int, choose: Choose) -> Iterator[np.ndarray]:
    batch, length = prompts.shape
    capacity = _rounded(total, _SMALLEST_CACHE, model.context)
    caches = [block.attn.new_cache(batch, capacity) for block in model.h]
    ids = np.pad(prompts, ((0, 0), (0, _rounded(length, _SHORTEST_PROMPT, capacity) - length)))
    while True:
        token = choose(_next_logits(model, caches, ids, np.array(length, np.int32)))
        yield token
        ids, length = token[:, None].astype(np.int32), 1


def _feed(model: Any, caches: list[nn.KVCache], ids: jax.Array, count: jax.Array) -> jax.Array:
    """The logits that follow the first `count` of `ids`. The rest is padding, and is forgotten."""
    end = caches[0].length.value + count
    features = model.features(ids, caches)
    for cache in caches:
        cache.length.set_value(end)
    last = jax.lax.dynamic_index_in_dim(features, count - 1, 1, keepdims=False)
    return model.lm_head(last).astype(jnp.float32)


_next_logits = Jit(_feed, name="GPT2.generate", warn_after=None)


def _rounded(length: int, least: int, most: int) -> int:
    return min(max(1 << (length - 1).bit_length(), least), most)


def _checked_prompts(model: Any, ids: Any, new_tokens: int) -> np.ndarray:
    if isinstance(ids, str):
        raise TypeError("Expected token ids; got text. Encode it with the model's tokenizer.")
    try:
        prompts = np.atleast_2d(ids)
    except ValueError:
        raise ValueError("Expected prompts of one length; continue others one by one.") from None
    if prompts.ndim != 2 or prompts.size == 0:
        raise ValueError(f"Expected ids of shape (N, T) or (T,), not empty; got {np.shape(ids)}.")
    if not np.issubdtype(prompts.dtype, np.integer):
        raise TypeError(f"Expected integer token ids; got {prompts.dtype}.")
    vocab = model.wte.weight.shape[0]
    if (outside := prompts[(prompts < 0) | (prompts >= vocab)]).size:
        raise ValueError(f"Expected token ids from 0 to {vocab - 1}; got {outside[0]}.")
    if new_tokens < 0:
        raise ValueError(f"Expected a max_new_tokens of 0 or more; got {new_tokens}.")
    if prompts.shape[1] + new_tokens > model.context:
        raise ValueError(
            f"A prompt of {prompts.shape[1]} tokens and {new_tokens} new ones exceed the model's "
            f"context of {model.context}. Shorten the prompt, or lower max_new_tokens."
        )
    return prompts.astype(np.int32)

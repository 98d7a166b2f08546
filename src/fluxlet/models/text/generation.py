"""`fl.generate`: continuing prompts of any lengths, token by token."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fluxlet._checks import checked_count
from fluxlet._jax_internals import Tracer
from fluxlet.core.handles.frames import current_frame
from fluxlet.models.config import Config
from fluxlet.models.text import decoding
from fluxlet.models.text.generation_settings import SOURCE, Generative, rules_from
from fluxlet.models.text.sampling import Rules

OnToken: TypeAlias = Callable[[int, int], object]

_LARGEST_BATCH = 64


def generate(
    model: Any,
    prompts: Iterable[Any] | Mapping[str, Any],
    max_new_tokens: int,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    end_tokens: int | Iterable[int] | None = None,
    on_token: OnToken | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, up to and including its end token.

    An option that is left out comes from `model.generation_config`.

    Args:
        model: A pretrained language model, or your own with `new_caches` and `next_logits`.
        prompts: Lists of ids of any lengths, without padding, or what `model.preprocess` returns.
            For T5 and Whisper they are the encoder's inputs.
        max_new_tokens: The most tokens for each prompt.
        temperature: 0 takes the likeliest token; otherwise tokens are drawn from
            `softmax(logits / temperature)`, repeatably after `fl.seed`.
        top_k: Draws only from this many of the likeliest tokens; 0 keeps all.
        top_p: Of those, draws only from the fewest with this much probability.
        repetition_penalty: Divides the positive logits of the tokens so far, the prompt's among
            them, and multiplies their negative ones.
        end_tokens: A row stops at any of these; `[]` never stops it.
        on_token: Called with a prompt's index and its new token, as soon as that is chosen.

    Examples:
        >>> model = fl.models.GPT2(vocab=50, context=32, size=16, heads=2, depth=1)
        >>> [len(reply) for reply in fl.generate(model, [[4, 8, 15], [16]], 5)]
        [5, 5]
    """
    _check_is_decoder(model)
    if not (on_token is None or callable(on_token)):
        raise TypeError(f"Expected on_token to be a function of (index, token); got {on_token!r}.")
    config = _config_of(model)
    rules = rules_from(config, temperature, top_k, top_p, repetition_penalty, end_tokens)
    return replies(model, prompts, max_new_tokens, rules, on_token)


def replies(
    model: Any, prompts: Any, max_new_tokens: int, rules: Rules, on_token: OnToken | None = None
) -> list[list[int]]:
    check_is_eager(prompts)
    count = checked_count(max_new_tokens, "max_new_tokens", least=0)
    check = model._checked_prompt if isinstance(model, Generative) else decoding.checked_ids
    inputs = [check(prompt) for prompt in _unpadded(prompts)]
    if inputs and not (isinstance(model, Generative) and model._encodes_prompts):
        decoding.check_fits(model, max(map(len, inputs)), count)
    results: list[list[int]] = [[] for _ in inputs]
    for first in range(0, len(inputs) if count else 0, _LARGEST_BATCH):
        batch = inputs[first : first + _LARGEST_BATCH]
        start, streams = _begun(model, batch), on_token is not None
        steps = decoding.steps(model, start, len(batch), count, rules, one_by_one=streams)
        # If `on_token` raises, the collector would release the caches later, even during a trace.
        with contextlib.closing(steps):
            for row, token in itertools.chain.from_iterable(steps):
                results[first + row].append(token)
                if on_token:
                    on_token(first + row, token)
    return results


def check_is_eager(prompts: object) -> None:
    if current_frame() or isinstance(prompts, Tracer):
        raise ValueError("generate compiles its own steps; call it outside fl.jit and gradients.")


def _begun(model: Any, inputs: Sequence[np.ndarray]) -> decoding.Start:
    """Copies of the last input fill the batch to a power of two, so that few sizes compile."""
    filled = [*inputs, *[inputs[-1]] * (decoding.rounded(len(inputs), 1) - len(inputs))]
    if isinstance(model, Generative):
        return model._start(filled)
    return decoding.Start(filled, model.new_caches)


def _config_of(model: Any) -> Config:
    if isinstance(model, Generative):
        return model._generation_config()
    return Config(dict(getattr(model, "generation_config", {})), SOURCE)


def _check_is_decoder(model: Any) -> None:
    name = type(model).__name__
    if isinstance(model, Generative):
        if model._head_kind != "language":
            raise TypeError(f"fl.generate needs a language-model head, and this {name} has none.")
    elif not all(callable(getattr(model, m, None)) for m in ("new_caches", "next_logits")):
        raise TypeError(
            "fl.generate needs a model with the methods new_caches(batch, capacity) and "
            f"next_logits(ids, caches, mask, positions); got a {name}."
        )


def _unpadded(prompts: Any) -> list[Any]:
    if isinstance(prompts, str):
        raise TypeError("Expected token ids; got text. Pass model.preprocess([text]).")
    if not isinstance(prompts, Mapping):
        return list(np.asarray(prompts) if hasattr(prompts, "shape") else prompts)
    if set(prompts) - {"mask"} not in ({"ids"}, {"inputs"}):
        raise ValueError(f"Expected ids or inputs, and perhaps a mask; got {list(prompts)}.")
    rows = _unpadded(prompts["ids" if "ids" in prompts else "inputs"])
    if prompts.get("mask") is None:
        return rows
    return [np.asarray(rows[i])[real] for i, real in enumerate(_real(prompts["mask"], rows))]


def _real(mask: Any, rows: Sequence[Any]) -> np.ndarray:
    if np.shape(mask) != np.shape(rows):
        raise ValueError(f"Expected a mask of shape {np.shape(rows)}; got {np.shape(mask)}.")
    return np.asarray(mask) != 0

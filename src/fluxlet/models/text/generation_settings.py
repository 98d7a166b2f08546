"""What a model's `generation_config.json` asks for, read as transformers reads it."""

import dataclasses
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from fluxlet import nn
from fluxlet.models.config import Config
from fluxlet.models.hub import CONFIG, GENERATION, Files, Settings
from fluxlet.models.text.decoding import Start, checked_ids
from fluxlet.models.text.sampling import Rules
from fluxlet.models.text.tokens import TextModel

SOURCE = "model.generation_config"

_IMPLEMENTED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("eos_token_id", "min_new_tokens", "suppress_tokens", "begin_suppress_tokens"),
    *("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_decoder_ids"),
}
# Settings that would change the tokens, each with the value besides null at which it does nothing.
_NOT_IMPLEMENTED: Settings = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings"), []),  # noqa: RUF024
    **dict.fromkeys(("token_healing", "remove_invalid_values", "return_timestamps"), False),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "constraints", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
    **dict.fromkeys(("no_speech_threshold", "logprob_threshold", "compression_ratio_threshold")),
    "penalty_alpha": 0,
}
_NOT_IN_SAMPLING: Settings = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_DEFAULT_TOP_K = 50  # transformers', for a model whose files give none.


class Generative(TextModel):
    """A pretrained model that `fl.generate` runs, by the protocol of any other decoder."""

    _encodes_prompts: ClassVar[bool] = False
    """Whether prompts go to an encoder, and so take none of the decoder's context."""

    @property
    def generation_config(self) -> Settings:
        """The defaults of `fl.generate`, by transformers' names: a dict to read or edit.

        Copies of the model share it, and `fl.models.save` writes it.
        """
        if self._files is None:
            raise AttributeError("Only a model from fl.models.load has a generation_config.")
        return self._files.edited.setdefault(GENERATION, _stored_settings(self._files))

    def _generation_settings(self) -> Settings:
        if self._files is None:
            return {}
        settings = self._files.edited.get(GENERATION, self._files.derived(_stored_settings))
        return settings | ({"top_k": _DEFAULT_TOP_K} if settings.get("top_k") is None else {})

    def _generation_config(self) -> Config:
        return Config(self._generation_settings(), SOURCE)

    def _embedding(self) -> nn.Embedding:
        raise NotImplementedError

    def _checked_prompt(self, prompt: Any) -> np.ndarray:
        return checked_ids(prompt, self._embedding().weight.shape[0])

    def _start(self, prompts: Sequence[np.ndarray]) -> Start:
        raise NotImplementedError

    def _changed_settings(self) -> Settings:
        weight = getattr(getattr(self, self._head_path), "weight", None)
        if self._head_kind != "language" or weight is None:
            return {}
        return {"tie_word_embeddings": weight.base is self._embedding().weight}


def _stored_settings(files: Files) -> Settings:
    if GENERATION in files.contents:
        return files.settings(GENERATION)
    known = {*_IMPLEMENTED, *_NOT_IMPLEMENTED, *_NOT_IN_SAMPLING}
    return {key: value for key, value in files.settings(CONFIG).items() if key in known}


def rules_from(
    config: Config,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
    end_tokens: int | Iterable[int] | None,
) -> Rules:
    """The arguments of `fl.generate`, with those that are None taken from `config`."""
    if temperature is None:
        samples = config.has("do_sample") and config.flag("do_sample", False)
        temperature = _number(config, "temperature", 1) if samples else 0
        if not temperature and (top_k or top_p not in (None, 1)):
            warnings.warn(
                "top_k and top_p do nothing, since this model takes the likeliest token unless "
                "it is given a temperature. Pass one, or temperature=0 to silence this.",
                stacklevel=3,
            )
    check_is_implemented(config, sampling=temperature != 0)
    if temperature != 0:
        top_k = _count(config, "top_k") if top_k is None else top_k
        top_p = _number(config, "top_p", 1) if top_p is None else top_p
    fixed = fixed_rules(config, repetition_penalty, end_tokens)
    return dataclasses.replace(fixed, temperature=temperature, top_k=top_k or None, top_p=top_p)


def fixed_rules(
    config: Config,
    repetition_penalty: float | None = None,
    end_tokens: int | Iterable[int] | None = None,
) -> Rules:
    """All the rules but for the temperature, `top_k` and `top_p`."""
    if repetition_penalty is None:
        repetition_penalty = _number(config, "repetition_penalty", 1)
    ends = _tokens_in(config, "eos_token_id") if end_tokens is None else _ids(end_tokens)
    if ends is None:
        raise TypeError(f"Expected a list of token ids as end_tokens; got {end_tokens!r}.")
    return Rules(
        min_p=_number(config, "min_p", 0) or None,
        repetition_penalty=repetition_penalty,
        end_tokens=ends,
        min_new_tokens=_count(config, "min_new_tokens"),
        suppressed=_tokens_in(config, "suppress_tokens"),
        suppressed_first=_tokens_in(config, "begin_suppress_tokens"),
    )


def check_is_implemented(config: Config, *, sampling: bool) -> None:
    for key, idle in (_NOT_IMPLEMENTED | (_NOT_IN_SAMPLING if sampling else {})).items():
        if config.settings.get(key) not in (None, idle):
            raise ValueError(
                f"{config.path} has {key}={config.settings[key]!r}, which Fluxlet does not "
                f"implement. To generate without it: del {config.path}[{key!r}]."
            )


def _tokens_in(config: Config, key: str) -> tuple[int, ...]:
    tokens = _ids(config.settings[key]) if config.has(key) else ()
    if tokens is None:
        config.refuse(key, f"a token id or a list of them as {key}")
    return tokens


def _ids(value: Any) -> tuple[int, ...] | None:
    """One id or several as a tuple, or None if it is anything else."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = list(value) if isinstance(value, Iterable) else [value]
    are_ids = all(isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in items)
    return tuple(map(int, items)) if are_ids else None


def _number(config: Config, key: str, default: float) -> float:
    return config.number(key, None) if config.has(key) else default


def _count(config: Config, key: str) -> int:
    return config.integer(key, None) if config.settings.get(key) else 0

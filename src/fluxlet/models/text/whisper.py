"""Whisper: an encoder of 30 seconds of sound, and a decoder that writes down what is said."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from fluxlet import nn, ops
from fluxlet.core import Module, as_array, freeze
from fluxlet.core.types import ArrayLike
from fluxlet.models.config import Config, processor_config
from fluxlet.models.hub import CONFIG, PREPROCESSOR, Files, Settings
from fluxlet.models.pretrained import Head, blank, blank_embedding
from fluxlet.models.text import whisper_prompt
from fluxlet.models.text.decoder import decoder_head
from fluxlet.models.text.decoding import Rows, Start, check_chosen, checked_ids
from fluxlet.models.text.encoder_decoder import Block, Caches, EncoderDecoder
from fluxlet.models.text.log_mel import LogMel
from fluxlet.models.text.sampling import Rules

_AUGMENTATIONS = ("apply_spec_augment", "encoder_layerdrop", "decoder_layerdrop")


def _blocks(config: Config, side: str, size: int) -> list[Block]:
    heads = config.divisor(f"{side}_attention_heads", 6, size)
    hidden = config.size(f"{side}_ffn_dim", 1536)
    activation = config.activation("activation_function", "gelu")

    def attention() -> nn.MultiHeadAttention:
        rate = config.rate("attention_dropout", 0)
        layer = nn.MultiHeadAttention(size, heads, dropout=rate, init=blank)
        layer.key.bias = None
        return layer

    def block() -> Block:
        mlp = nn.Chain(
            fc1=nn.Dense(size, hidden, activation, init=blank),
            drop=nn.Dropout(config.rate("activation_dropout", 0)),
            fc2=nn.Dense(hidden, size, init=blank),
        )
        cross = attention() if side == "decoder" else None
        norm = functools.partial(nn.LayerNorm, size, eps=1e-5)
        return Block(attention(), cross, mlp, norm, config.rate("dropout", 0))

    return [block() for _ in range(config.depth(f"{side}_layers", 4, f"{side}.layers"))]


class AudioEncoder(Module):
    """`(N, frames, mels)` to `(N, frames / 2, size)`."""

    def __init__(self, config: Config, size: int) -> None:
        mels, length = config.size("num_mel_bins", 80), config.size("max_source_positions", 1500)
        self.conv1 = nn.Conv((3,), mels, size, ops.gelu_erf, padding=1, init=blank)
        self.conv2 = nn.Conv((3,), size, size, ops.gelu_erf, stride=2, padding=1, init=blank)
        self.positions = freeze(blank_embedding(length, size))  # Sinusoids, never trained.
        self.drop, self.input_shape = nn.Dropout(config.rate("dropout", 0)), (2 * length, mels)
        self.layers, self.norm = _blocks(config, "encoder", size), nn.LayerNorm(size, eps=1e-5)

    def __call__(self, inputs: ArrayLike) -> jax.Array:
        x = as_array(inputs)
        self._check(x.shape[1:])
        x = self.conv2(self.conv1(x.astype(self.positions.weight.dtype)))
        x = self.drop(x + self.positions.weight.value[None])
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)

    def _check(self, shape: tuple[int, ...]) -> None:
        if shape != self.input_shape:
            raise ValueError(
                f"Expected a batch of inputs, each (frames, mels) = {self.input_shape}; got "
                f"one of {shape}. model.preprocess(waveforms) makes them."
            )


class TextDecoder(Module):
    """Token ids to the last hidden states."""

    def __init__(self, config: Config, size: int) -> None:
        vocab = config.size("vocab_size", 51_865)
        self.embed = blank_embedding(vocab, size, config.token("pad_token_id", 50_256, vocab))
        self.positions = blank_embedding(config.size("max_target_positions", 448), size)
        self.drop = nn.Dropout(config.rate("dropout", 0))
        self.layers, self.norm = _blocks(config, "decoder", size), nn.LayerNorm(size, eps=1e-5)

    def __call__(
        self, ids: jax.Array, caches: Caches, mask: jax.Array | None, positions: jax.Array
    ) -> jax.Array:
        x = self.drop(self.embed(ids) + self.positions(positions))
        for layer, cache, memory in zip(self.layers, *caches, strict=True):
            x = layer(x, memory, mask=mask, cache=cache)
        return self.norm(x)


class Whisper(EncoderDecoder):
    """Log-mel features, `(N, frames, mels)`, and the decoder's ids to logits."""

    _model_types: ClassVar = ("whisper",)
    _heads: ClassVar = {"language": "WhisperForConditionalGeneration", None: "WhisperModel"}
    _prefix: ClassVar = "model"
    _spellings: ClassVar = {
        "head": "proj_out",
        "embed": "embed_tokens",
        "positions": "embed_positions",
        "norm": "layer_norm",
        "attention_norm": "self_attn_layer_norm",
        "attention": "self_attn",
        "cross_norm": "encoder_attn_layer_norm",
        "cross": "encoder_attn",
        **{name: f"{name[0]}_proj" for name in ("query", "key", "value")},
        "output": "out_proj",
        "mlp_norm": "final_layer_norm",
        "mlp.layers": "",
    }

    def __init__(self, config: Config, head: Head) -> None:
        size = config.size("d_model", 384)
        self.encoder, self.decoder = AudioEncoder(config, size), TextDecoder(config, size)
        self.head = decoder_head(config, head, self.decoder.embed, tied=True)
        self.context = self.decoder.positions.vocab
        self._augmentations = tuple(key for key in _AUGMENTATIONS if config.settings.get(key))

    @property
    def sampling_rate(self) -> int:
        """The samples a second that `preprocess` expects."""
        return self._features().rate

    def preprocess(self, examples: Iterable[Any]) -> dict[str, np.ndarray]:  # type: ignore[override]
        """The `inputs` for mono waveforms: floats from -1 to 1 at `sampling_rate`, up to 30 s."""
        if not (inputs := list(map(self._features(), examples))):
            raise TypeError("preprocess expects a list of one or more waveforms.")
        return {"inputs": np.stack(inputs)}

    def _features(self) -> LogMel:
        assert self._files
        return self._files.derived(_log_mel)

    def _encoded(self, inputs: ArrayLike, mask: ArrayLike | None) -> jax.Array:
        if mask is not None:
            raise ValueError("Whisper takes no mask: it was trained to hear padding as silence.")
        if self.training and self._augmentations:
            raise ValueError(
                f"Fluxlet does not implement {self._augmentations[0]}, which acts in training. To "
                f"train without it, remove it from the model's {CONFIG}."
            )
        return self.encoder(inputs)

    def _decoded(
        self, ids: jax.Array, caches: Caches, mask: jax.Array | None, positions: jax.Array
    ) -> jax.Array:
        return self.decoder(ids, caches, mask, positions)

    def _embedding(self) -> nn.Embedding:
        return self.decoder.embed

    def _generation_settings(self) -> Settings:
        settings, key = super()._generation_settings(), "forced_decoder_ids"
        if settings.get(key) is None and self._files:  # transformers then looks in config.json.
            return settings | {key: self._files.settings(CONFIG).get(key)}
        return settings

    def _checked_prompt(self, prompt: Any) -> np.ndarray:
        self.encoder._check(np.shape(prompt))
        return np.asarray(prompt, np.float32)

    def _start(self, prompts: Sequence[np.ndarray]) -> Start:
        opening = whisper_prompt.opening(self._generation_config())
        start, vocab = self._start_from(np.stack(prompts)), self._embedding().weight.shape[0]
        heard = self._languages(start, vocab) if None in opening else [None] * len(prompts)
        rows = [
            [first, *(language if token is None else token for token in opening)]
            for (first,), language in zip(start.prompts, heard, strict=True)
        ]
        return start._replace(prompts=[checked_ids(row, vocab) for row in rows])

    def _languages(self, start: Start, vocab: int) -> list[int]:
        """For each row, the likeliest language's token after the start token."""
        known = whisper_prompt.languages(self._generation_config()).values()
        rows, rules = Rows(self, start, 1), Rules(suppressed=tuple(set(range(vocab)) - set(known)))
        tokens = rules.choose(rows.read_prompts(start.new_caches(*rows.ids.shape)), rows.ids, 0)
        check_chosen(tokens)
        return tokens.tolist()


def _log_mel(files: Files) -> LogMel:
    if (config := processor_config(files, "feature_extractor")) is None:
        raise FileNotFoundError(
            f"{files.folder} has no {PREPROCESSOR}, which describes its inputs."
        )
    return LogMel(config)

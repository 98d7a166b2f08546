"""GPT-2, with the attribute names and arithmetic of Hugging Face's."""

import dataclasses
import operator
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from fluxlet import nn, ops
from fluxlet.core import Module
from fluxlet.core.types import ArrayLike
from fluxlet.io.atomic_write import FilePath
from fluxlet.models.config import Config
from fluxlet.models.hub import CONFIG, Files, Settings
from fluxlet.models.loading import load_as
from fluxlet.models.pretrained import Head, Place, blank
from fluxlet.models.text import generation
from fluxlet.models.text.decoder import Caches, Decoder, decoder_head
from fluxlet.models.text.generation_settings import check_is_implemented, fixed_rules
from fluxlet.models.text.padding import checked_batch, positions_of
from fluxlet.models.wrappers import inner
from fluxlet.ops.activations import Activation

_INIT = nn.init.normal(std=0.02)
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_PROJECTIONS = ("query", "key", "value")


class Block(Module):
    """Causal self-attention, then a two-layer network; each normalises its input and adds to it."""

    def __init__(
        self,
        size: int,
        heads: int,
        hidden: int,
        activation: Activation,
        *,
        dropout: Sequence[float],
        eps: float,
        init: Any,
    ) -> None:
        self.ln_1 = nn.LayerNorm(size, eps=eps)
        self.attn = nn.MultiHeadAttention(size, heads, dropout=dropout[0], init=init)
        self.ln_2 = nn.LayerNorm(size, eps=eps)
        self.mlp = nn.Chain(
            c_fc=nn.Dense(size, hidden, activation, init=init),
            c_proj=nn.Dense(hidden, size, init=init),
        )
        self.drop = nn.Dropout(dropout[1])

    def __call__(
        self, x: jax.Array, cache: nn.KVCache | None = None, *, mask: ArrayLike | None = None
    ) -> jax.Array:
        x += self.drop(self.attn(self.ln_1(x), mask=mask, causal=True, cache=cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(Decoder):
    """Token ids, `(N, T)`, to the logits of each one's successor, `(N, T, vocab)`.

    `fl.models.gpt2` gives a trained one.

    Args:
        vocab: The number of tokens.
        context: The longest sequence.
        size: The features of each token.
        heads: The attention heads in each block.
        depth: The number of blocks.
        hidden: The width of each block's network; by default `4 * size`.
        activation: That network's.
        dropout: For the embeddings, the attention weights and each branch's result: one for all,
            or three.
        eps: The LayerNorms'.
        end_token: The token at which `generate` stops, if any.
        init: The weights' initialiser.

    Examples:
        >>> model = fl.models.GPT2(vocab=50, context=32, size=16, heads=2, depth=1)
        >>> model.generate([[4, 8, 15]], 5).shape
        (1, 8)
    """

    _model_types: ClassVar = ("gpt2",)
    _heads: ClassVar = {
        "language": "GPT2LMHeadModel",
        "sequence": "GPT2ForSequenceClassification",
        "token": "GPT2ForTokenClassification",
        None: "GPT2Model",
    }
    _prefix: ClassVar = "transformer"
    _unused: ClassVar = ("*.attn.bias", "*.attn.masked_bias")  # Causal masks, not weights.
    _head_path, _head_kind = "lm_head", "language"

    def __init__(
        self,
        vocab: int,
        context: int,
        size: int,
        heads: int,
        depth: int,
        *,
        hidden: int | None = None,
        activation: Activation = ops.gelu_tanh,
        dropout: float | Sequence[float] = 0.1,
        eps: float = 1e-5,
        end_token: int | None = None,
        init: Any = _INIT,
    ) -> None:
        if depth < 1:
            raise ValueError(f"GPT2 expects a depth of 1 or more; got {depth}.")
        if not isinstance(end_token, int | None):
            raise TypeError(f"GPT2 expects one integer end token, or None; got {end_token!r}.")
        self.context, self.end_token = context, end_token
        self.wte = nn.Embedding(vocab, size, init=init)
        self.wpe = nn.Embedding(context, size, init=init)
        first, *in_blocks = dropout if isinstance(dropout, Sequence) else [dropout] * 3
        self.drop = nn.Dropout(first)
        self.h = [
            Block(
                size, heads, hidden or 4 * size, activation, dropout=in_blocks, eps=eps, init=init
            )
            for _ in range(depth)
        ]
        self.ln_f = nn.LayerNorm(size, eps=eps)
        self.lm_head = nn.Dense(size, vocab, bias=False, init=self.wte.weight.T)

    @classmethod
    def _review(cls, config: Config) -> None:
        super()._review(config)
        config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        config.rename(**_ALIASES)

    @classmethod
    def _from_config(cls, config: Config, head: Head) -> Self:
        depth, size = config.depth("n_layer", 12, "h"), config.size("n_embd", 768)
        model = cls(
            config.size("vocab_size", 50257),
            config.size("n_positions", 1024),
            size,
            config.divisor("n_head", 12, size),
            depth,
            hidden=config.size("n_inner", None) if config.has("n_inner") else None,
            activation=config.activation("activation_function", "gelu_new"),
            dropout=[config.rate(f"{part}_pdrop", 0.1) for part in ("embd", "attn", "resid")],
            eps=config.number("layer_norm_epsilon", 1e-5),
            end_token=_first_end_token(config.settings),
            init=blank,
        )
        model.lm_head = decoder_head(config, head, model.wte, tied=True)
        if head.kind == "sequence":
            model._padding = config.token("pad_token_id", None, model.wte.vocab)
        return model

    def _place_of(self, path: str, layer: object) -> Place:
        """GPT-2's files hold a block's weights as we do, with three projections side by side."""
        if self._is_in_head(path):
            names = {"language": "lm_head", "sequence": "score", "token": "classifier"}
            name = f"{names[self._head_kind or 'language']}.{path.rpartition('.')[2]}"
            return super()._place_of(path, layer)._replace(name=name)
        for part, projection in enumerate(_PROJECTIONS):
            if f".attn.{projection}." in path:
                return Place(path.replace(projection, "c_attn"), part=part, parts=3)
        return Place(
            path.replace(".attn.output.", ".attn.c_proj.").replace(".mlp.layers.", ".mlp.")
        )

    @property
    def _longest(self) -> int:  # type: ignore[override]
        return self.context

    def _hidden(
        self, ids: jax.Array, mask: jax.Array | None, positions: jax.Array, caches: Caches | None
    ) -> jax.Array:
        x = self.drop(self.wte(ids) + self.wpe(positions))
        options = {} if mask is None else {"mask": mask}
        for index, block in enumerate(self.h):
            x = block(x, caches[index] if caches else None, **options)
        return self.ln_f(x)

    def _attentions(self) -> list[nn.MultiHeadAttention]:
        return [inner(inner(block).attn) for block in self.h]

    def _embedding(self) -> nn.Embedding:
        return self.wte

    def features(  # type: ignore[override]
        self, ids: ArrayLike, caches: Any = None, *, mask: ArrayLike | None = None
    ) -> jax.Array:
        """What the head sees, `(N, T, size)`. With `caches`, `ids` follow the tokens they hold.

        As in the other models, the second argument may also be the mask.
        """
        if not (isinstance(caches, Sequence) and all(isinstance(c, nn.KVCache) for c in caches)):
            return super().features(ids, mask if caches is None else caches)
        if mask is not None:
            raise ValueError(
                "features takes caches or a mask. For padded prompts, use fl.generate."
            )
        ids, _ = checked_batch(ids, None, self.context)
        start = caches[0].length.value if caches else 0
        return self._hidden(ids, None, start + positions_of(ids, None), caches)

    def generate(
        self,
        ids: ArrayLike,
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_at_end: bool = True,
    ) -> jax.Array:
        """The prompts, `(N, T)` or one of `(T,)`, each followed by its continuation.

        These arguments are never taken from `generation_config`, as those of `fl.generate` are.
        Its end tokens, repetition penalty and suppressed tokens apply.

        Args:
            ids: Prompts of one length, without padding.
            max_new_tokens: With the prompt's length, at most the context.
            temperature: 0 takes the likeliest token; otherwise tokens are drawn from
                `softmax(logits / temperature)`, repeatably after `fl.seed`.
            top_k: Draws only from this many of the likeliest tokens.
            top_p: Draws only from the fewest likeliest tokens with this much probability.
            stop_at_end: A row that has produced an end token repeats it, and generation stops
                when all rows have.
        """
        config = self._generation_config()
        rules = dataclasses.replace(
            fixed_rules(config, end_tokens=None if stop_at_end else ()),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
        )
        try:
            check_is_implemented(config, sampling=temperature > 0)
        except ValueError as error:  # Not raised, since released programs run on such models.
            warnings.warn(f"GPT2.generate ignores a setting. {error}", stacklevel=2)
        prompts = _of_one_length(ids)
        replies = generation.replies(self, prompts, operator.index(max_new_tokens), rules)
        longest = max(map(len, replies))
        filled = np.array([reply + reply[-1:] * (longest - len(reply)) for reply in replies], int)
        result = np.concatenate([prompts, filled], 1, dtype=np.int32, casting="unsafe")
        return jax.device_put(result if np.ndim(ids) == 2 else result[0])

    def _generation_settings(self) -> Settings:
        settings = super()._generation_settings()
        as_loaded = self._files and self.end_token == self._files.derived(_loaded_end_token)
        own = {"eos_token_id": self.end_token}
        return own | settings if as_loaded else settings | own


def _first_end_token(settings: Settings) -> int | None:
    ends = settings.get("eos_token_id", 50256)
    return next(iter(ends), None) if isinstance(ends, list) else ends


def _loaded_end_token(files: Files) -> int | None:
    return _first_end_token(files.settings(CONFIG))


def _of_one_length(ids: ArrayLike) -> np.ndarray:
    generation.check_is_eager(ids)
    if isinstance(ids, str):
        raise TypeError("Expected token ids; got text. Encode it with the model's tokenizer.")
    try:
        prompts = np.atleast_2d(ids)
    except ValueError:
        raise ValueError("Expected prompts of one length; fl.generate takes any.") from None
    if prompts.ndim != 2 or prompts.size == 0:
        raise ValueError(f"Expected ids of shape (N, T) or (T,), not empty; got {np.shape(ids)}.")
    return prompts


def gpt2(name: FilePath) -> GPT2:
    """A pretrained GPT-2.

    `name` is a Hugging Face id, such as `"openai-community/gpt2"` or `"distilbert/distilgpt2"`, or
    a folder that holds its `config.json` and `model.safetensors`.
    """
    return load_as(GPT2, name, architectures=[GPT2._heads["language"]])

"""Llama and its cousins: RMSNorm, rotary positions, grouped heads and a gated network."""

from typing import Any, ClassVar

import jax

from fluxlet import nn
from fluxlet.core import Module
from fluxlet.models.config import Config
from fluxlet.models.pretrained import Head, HeadKind, blank, blank_embedding
from fluxlet.models.text.decoder import Caches, Decoder, decoder_head
from fluxlet.models.text.rotary import rotary_of
from fluxlet.models.wrappers import inner
from fluxlet.ops.activations import Activation


def _classes(family: str) -> dict[HeadKind, str]:
    return {
        "language": f"{family}ForCausalLM",
        "sequence": f"{family}ForSequenceClassification",
        "token": f"{family}ForTokenClassification",
        None: f"{family}Model",
    }


class GatedNetwork(Module):
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, size: int, hidden: int, activation: Activation, *, bias: bool) -> None:
        self.gate = nn.Dense(size, hidden, activation, bias=bias, init=blank)
        self.up = nn.Dense(size, hidden, bias=bias, init=blank)
        self.down = nn.Dense(hidden, size, bias=bias, init=blank)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.gate(x) * self.up(x))


class Block(Module):
    """Causal self-attention, then the network; each normalises its input and adds to it."""

    def __init__(self, attention: nn.MultiHeadAttention, mlp: GatedNetwork, eps: float) -> None:
        self.attention_norm, self.attention = nn.RMSNorm(attention.size, eps=eps), attention
        self.mlp_norm, self.mlp = nn.RMSNorm(attention.size, eps=eps), mlp

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        x += self.attention(self.attention_norm(x), causal=True, **options)
        return x + self.mlp(self.mlp_norm(x))


class Llama(Decoder):
    """Llama 1 to 3, and the models that have its type, such as SmolLM2."""

    _model_types: ClassVar = ("llama",)
    _heads: ClassVar = _classes("Llama")
    _prefix: ClassVar = "model"
    _unused: ClassVar = ("*.rotary_emb.inv_freq",)
    _spellings: ClassVar = {
        "embed": "embed_tokens",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "attention": "self_attn",
        **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "output")},
        **{name: f"{name}_proj" for name in ("gate", "up", "down")},
        "query_norm": "q_norm",
        "key_norm": "k_norm",
        "head.layers": "",
    }
    _default_key_heads: ClassVar[int | None] = None
    _default_head_size: ClassVar[int | None] = None
    _default_context: ClassVar[int] = 2048

    def __init__(self, config: Config, head: Head) -> None:
        vocab, size = config.size("vocab_size", 32_000), config.size("hidden_size", 4096)
        eps, hidden = config.number("rms_norm_eps", 1e-6), config.size("intermediate_size", 11_008)
        activation = config.activation("hidden_act", "silu")
        bias = type(self) is Llama and config.flag("mlp_bias", False)
        depth = config.depth("num_hidden_layers", 32, "layers")
        self.context = config.integer("max_position_embeddings", self._default_context)
        self._padding = config.token("pad_token_id", None, vocab)
        self.embed = blank_embedding(vocab, size, self._padding)
        self.layers = [
            Block(
                self._attention(config, size, window),
                GatedNetwork(size, hidden, activation, bias=bias),
                eps,
            )
            for window in self._windows(config, depth)
        ]
        self.norm = nn.RMSNorm(size, eps=eps)
        self.head = decoder_head(config, head, self.embed, tied=False)

    def _attention(self, config: Config, size: int, window: int | None) -> nn.MultiHeadAttention:
        heads = config.integer("num_attention_heads", 32)
        shared, width = heads, size // heads
        if config.settings.get("num_key_value_heads", self._default_key_heads) is not None:
            shared = config.divisor("num_key_value_heads", self._default_key_heads, heads)
        if config.settings.get("head_dim", self._default_head_size) is not None:
            width = config.integer("head_dim", self._default_head_size)
        config.checked_size(heads * width, "num_attention_heads")
        return nn.MultiHeadAttention(
            size,
            heads,
            key_heads=shared,
            head_size=width,
            window=window,
            rotary=rotary_of(config, width),
            dropout=config.rate("attention_dropout", 0),
            init=blank,
            **self._attention_options(config, width),
        )

    def _attention_options(self, config: Config, width: int) -> dict[str, Any]:
        return {"bias": config.flag("attention_bias", False)}

    def _windows(self, config: Config, depth: int) -> list[int | None]:
        return [None] * depth

    def _hidden(
        self, ids: jax.Array, mask: jax.Array | None, positions: jax.Array, caches: Caches | None
    ) -> jax.Array:
        x = self.embed(ids)
        for index, layer in enumerate(self.layers):
            x = layer(x, mask=mask, positions=positions, cache=caches[index] if caches else None)
        return self.norm(x)

    def _attentions(self) -> list[nn.MultiHeadAttention]:
        return [inner(inner(layer).attention) for layer in self.layers]

    def _embedding(self) -> nn.Embedding:
        return self.embed

    def _stored_name(self, path: str) -> str:
        head = "lm_head" if self._head_kind == "language" else "score"
        return f"{head}.weight" if path == "head.weight" else super()._stored_name(path)


def _window(config: Config) -> int | None:
    is_null = config.settings.get("sliding_window", 4096) is None
    return None if is_null else config.integer("sliding_window", 4096)


class Mistral(Llama):
    """Llama with a sliding window."""

    _model_types: ClassVar = ("mistral",)
    _heads: ClassVar = _classes("Mistral")
    _default_key_heads, _default_context = 8, 131_072

    def _attention_options(self, config: Config, width: int) -> dict[str, Any]:
        return {"bias": False}

    def _windows(self, config: Config, depth: int) -> list[int | None]:
        config.require(layer_types=None)
        return [_window(config)] * depth


class _Qwen(Llama):
    _default_key_heads, _default_context = 32, 32_768

    def _windows(self, config: Config, depth: int) -> list[int | None]:
        window = _window(config) if config.flag("use_sliding_window", False) else None
        if not config.has("layer_types"):
            full = config.number("max_window_layers", 28)
            return [None if index < full else window for index in range(depth)]
        kinds, windows = config.settings["layer_types"], {"full_attention": None}
        windows |= {"sliding_attention": window} if window else {}  # type: ignore[dict-item]
        if (
            not isinstance(kinds, list)
            or len(kinds) != depth
            or set(map(str, kinds)) - set(windows)
        ):
            config.refuse("layer_types", f"{depth} layer_types among {list(windows)}")
        return [windows[kind] for kind in kinds]


class Qwen2(_Qwen):
    """Llama with biases on the queries, keys and values, and windows in the later layers."""

    _model_types: ClassVar = ("qwen2",)
    _heads: ClassVar = _classes("Qwen2")

    def _attention(self, config: Config, size: int, window: int | None) -> nn.MultiHeadAttention:
        attention = super()._attention(config, size, window)
        attention.output.bias = None
        return attention

    def _attention_options(self, config: Config, width: int) -> dict[str, Any]:
        return {"bias": True}


class Qwen3(_Qwen):
    """Llama with each head's queries and keys normalised, and windows in the later layers."""

    _model_types: ClassVar = ("qwen3",)
    _heads: ClassVar = _classes("Qwen3")
    _default_head_size = 128

    def _attention_options(self, config: Config, width: int) -> dict[str, Any]:
        eps = config.number("rms_norm_eps", 1e-6)
        norms = {name: nn.RMSNorm(width, eps=eps) for name in ("query_norm", "key_norm")}
        return super()._attention_options(config, width) | norms

"""T5 and Flan-T5: an encoder and a decoder that know positions only by a bias for each distance."""

import functools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet import nn
from fluxlet.core import Module
from fluxlet.core.types import ArrayLike
from fluxlet.models.config import ACTIVATIONS, Config
from fluxlet.models.hub import Settings
from fluxlet.models.pretrained import Head, blank, blank_embedding
from fluxlet.models.text.decoding import SHORTEST_PROMPT, Start, rounded
from fluxlet.models.text.encoder_decoder import Block, Caches, EncoderDecoder
from fluxlet.models.text.padding import checked_batch, over_keys
from fluxlet.models.text.tokens import TextModel

_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_NETWORKS = {f"{kind}{name}": name for kind in ("", "gated-") for name in ACTIVATIONS}
_NETWORKS["gated-gelu"] = "gelu_new"
_SPELLINGS = {
    "embed": "shared",
    "head": "lm_head",
    "distances.table": "block.0.layer.0.SelfAttention.relative_attention_bias",
    "layers": "block",
    "norm": "final_layer_norm",
    "attention_norm": "layer.0.layer_norm",
    "attention": "layer.0.SelfAttention",
    "cross_norm": "layer.1.layer_norm",
    "cross": "layer.1.EncDecAttention",
    **{name: name[0] for name in ("query", "key", "value", "output")},
    "hidden": "wi",
    "gate": "wi_0",
    "up": "wi_1",
    "down": "wo",
}


class DistanceBias(Module):
    """A score for each head and distance. Near distances have a row each, and far ones share."""

    def __init__(self, config: Config, heads: int, *, causal: bool) -> None:
        rows = config.size("relative_attention_num_buckets", 32)
        self.causal, self.farthest = causal, config.integer("relative_attention_max_distance", 128)
        if rows < 4 or self.farthest <= rows // 2:
            config.refuse(
                "relative_attention_num_buckets", "4 or more, fewer than twice the distance"
            )
        self.table = blank_embedding(rows, heads)

    def __call__(self, queries: jax.Array, keys: int) -> jax.Array:
        """`(1, heads, T, keys)`, for queries at these positions."""
        # An export's length may be free. All distances from the farthest on share a row.
        reach = self.farthest if jax.export.is_symbolic_dim(keys) else keys - 1
        scores = self.table(self._rows(np.arange(-reach, reach + 1)))
        ahead = jnp.clip(jnp.arange(keys)[None] - queries[:, None], -reach, reach)
        return scores.T[None, :, ahead + reach]

    def _rows(self, ahead: np.ndarray) -> np.ndarray:
        """The table's row for a key that is this far ahead of its query."""
        each_way = self.table.vocab // (1 if self.causal else 2)
        near, distance = each_way // 2, np.maximum(-ahead, 0) if self.causal else abs(ahead)
        # In float32, as the model was trained: some distances lie on the edge of two rows.
        ratio = np.maximum(distance, near).astype(np.float32) / near
        share = np.log(ratio, dtype=np.float64).astype(np.float32) / math.log(self.farthest / near)
        far = np.minimum(near + (share * (each_way - near)).astype(int), each_way - 1)
        return np.where(distance < near, distance, far) + (ahead > 0) * each_way * (not self.causal)


class Network(Module):
    """`down(hidden(x))`, or in later models `down(gate(x) * up(x))`."""

    def __init__(self, config: Config, size: int, dropout: float) -> None:
        width = config.size("d_ff", 2048)
        name = config.choice("feed_forward_proj", "relu", _NETWORKS)
        is_gated = config.settings.get("feed_forward_proj", "").startswith("gated-")
        dense = functools.partial(nn.Dense, bias=False, init=blank)
        first = dense(size, width, config.activation("dense_act_fn", name))
        self.is_gated = config.flag("is_gated_act", is_gated)
        if self.is_gated:
            self.gate, self.up = first, dense(size, width)
        else:
            self.hidden = first
        self.drop, self.down = nn.Dropout(dropout), dense(width, size)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.drop(self.gate(x) * self.up(x) if self.is_gated else self.hidden(x)))


class Stack(Module):
    """The encoder or the decoder, from vectors to vectors."""

    def __init__(self, config: Config, size: int, depth: int, *, decodes: bool) -> None:
        heads, width = config.size("num_heads", 8), config.integer("d_kv", 64)
        config.checked_size(heads * width, "d_kv")
        rate = config.rate("dropout_rate", 0.1)
        norm = functools.partial(nn.RMSNorm, size, eps=config.number("layer_norm_epsilon", 1e-6))

        def attention() -> nn.MultiHeadAttention:
            return nn.MultiHeadAttention(
                size, heads, bias=False, dropout=rate, head_size=width, scale=1.0, init=blank
            )

        self.distances, self.drop = DistanceBias(config, heads, causal=decodes), nn.Dropout(rate)
        self.layers = [
            Block(
                attention(),
                attention() if decodes else None,
                Network(config, size, rate),
                norm,
                rate,
            )
            for _ in range(depth)
        ]
        self.norm = norm()

    def __call__(
        self, x: jax.Array, mask: jax.Array | None, caches: Caches | None = None
    ) -> jax.Array:
        x, steps, cache = self.drop(x), jnp.arange(x.shape[1]), caches.own[0] if caches else None
        if cache is None:
            bias = self.distances(steps, x.shape[1])
        else:
            bias = self.distances(cache.length.value + steps, cache.keys.shape[1])
        for index, layer in enumerate(self.layers):
            cache, memory = (caches.own[index], caches.memories[index]) if caches else (None, None)
            x = layer(x, memory, mask=mask, bias=bias, cache=cache)
        return self.drop(self.norm(x))


class _WithEncoder(TextModel):
    _spellings: ClassVar = _SPELLINGS
    _unused: ClassVar = (
        "*.embed_tokens.weight",
        "*.EncDecAttention.relative_attention_bias.weight",
    )

    def __init__(self, config: Config, head: Head) -> None:
        size, depth = config.size("d_model", 512), config.depth("num_layers", 6, "encoder.block")
        self.embed = blank_embedding(config.size("vocab_size", 32_128), size)
        self.encoder = Stack(config, size, depth, decodes=False)

    def _encoded(self, inputs: ArrayLike, mask: ArrayLike | None) -> jax.Array:
        ids, mask = checked_batch(inputs, mask)
        return self.encoder(self.embed(ids), over_keys(mask))

    def _aliases(self, names: Collection[str]) -> dict[str, str]:
        sides = (side for side in ("encoder", "decoder") if hasattr(self, side))
        return {f"{side}.embed_tokens.weight": "shared.weight" for side in sides}

    def _stored_name(self, path: str) -> str:
        place = f"layer.{1 + path.startswith('decoder.')}"
        name = super()._stored_name(path).replace(".mlp_norm.", f".{place}.layer_norm.")
        return name.replace(".mlp.", f".{place}.DenseReluDense.")


class T5Encoder(_WithEncoder):
    """A T5 whose files have no decoder: ids and a mask to the last hidden states."""

    _heads: ClassVar = {None: "T5EncoderModel"}

    def features(self, ids: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        return self._encoded(ids, mask)

    def __call__(self, ids: ArrayLike, mask: ArrayLike | None = None) -> jax.Array:
        return self.features(ids, mask)


class T5(_WithEncoder, EncoderDecoder):
    """T5, T5 v1.1 and Flan-T5."""

    _model_types: ClassVar = ("t5",)
    _heads: ClassVar = {"language": "T5ForConditionalGeneration", None: "T5Model"}

    def __init__(self, config: Config, head: Head) -> None:
        super().__init__(config, head)
        key = "num_decoder_layers" if config.has("num_decoder_layers") else "num_layers"
        vocab, size = self.embed.weight.shape
        self.decoder = Stack(config, size, config.depth(key, 6, "decoder.block"), decodes=True)
        # Only the first T5 ties its head, and makes up for the embedding's larger scale.
        scales = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
        self.scale = size**-0.5 if scales and head.kind else 1.0
        init = blank if "lm_head.weight" in config.shapes and not scales else self.embed.weight.T
        self.head = head.kind and nn.Dense(size, vocab, bias=False, init=init)

    @classmethod
    def _review(cls, config: Config) -> None:
        super()._review(config)
        config.rename(**_ALIASES)
        if config.settings.get("architectures") == ["T5EncoderModel"]:
            config.settings.update(architectures=["T5Model"], is_encoder_decoder=False)

    @classmethod
    def _from_config(cls, config: Config, head: Head) -> Any:
        has_decoder = head.kind or config.flag("is_encoder_decoder", True)
        return (cls if has_decoder else T5Encoder)(config, head)

    def preprocess(self, examples: Iterable[Any], **options: Any) -> dict[str, np.ndarray]:
        """The encoder's `inputs` and `mask` for a list of strings. `max_length=` cuts each."""
        batch = super().preprocess(examples, **options)
        return {"inputs": batch["ids"], "mask": batch["mask"]}

    def _decoded(
        self, ids: jax.Array, caches: Caches, mask: jax.Array | None, positions: jax.Array
    ) -> jax.Array:
        return self.decoder(self.embed(ids), mask, caches) * self.scale

    def _embedding(self) -> nn.Embedding:
        return self.embed

    def _changed_settings(self) -> Settings:
        return {}  # Here tie_word_embeddings also decides the scale.

    def _start(self, prompts: Sequence[np.ndarray]) -> Start:
        lengths = np.array([len(prompt) for prompt in prompts])
        width = rounded(int(lengths.max()), SHORTEST_PROMPT)
        ids = np.stack([np.pad(prompt, (0, width - len(prompt))) for prompt in prompts])
        return self._start_from(ids, np.arange(width) < lengths[:, None])

"""BERT and its cousins: encoders with a table of positions, which normalise after each sum."""

from collections.abc import Collection
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from fluxlet import nn, ops
from fluxlet.core import Module, as_array
from fluxlet.core.types import ArrayLike
from fluxlet.models.config import Config
from fluxlet.models.pretrained import Head, HeadKind, blank, blank_embedding
from fluxlet.models.text.padding import at_first_token, checked_batch, over_keys, positions_of
from fluxlet.models.text.tokens import TextModel
from fluxlet.ops.activations import Activation


def _classes(family: str) -> dict[HeadKind, str]:
    return {
        None: f"{family}Model",
        "language": f"{family}ForMaskedLM",
        "sequence": f"{family}ForSequenceClassification",
        "token": f"{family}ForTokenClassification",
    }


class Plan(NamedTuple):
    """The settings that the family shares, under whatever keys a configuration has them."""

    size: int
    hidden: int
    heads: int
    depth: int
    activation: Activation
    eps: float
    dropout: float
    attention_dropout: float
    attended_dropout: float
    """For the result of attention."""
    types: int


class Block(Module):
    """Self-attention, then a two-layer network; each adds to its input and normalises the sum."""

    def __init__(self, plan: Plan) -> None:
        size, rate = plan.size, plan.attention_dropout
        self.attention = nn.MultiHeadAttention(size, plan.heads, dropout=rate, init=blank)
        self.attention_drop = nn.Dropout(plan.attended_dropout)
        self.attention_norm = nn.LayerNorm(size, eps=plan.eps)
        self.up = nn.Dense(size, plan.hidden, plan.activation, init=blank)
        self.down = nn.Dense(plan.hidden, size, init=blank)
        self.mlp_drop = nn.Dropout(plan.dropout)
        self.mlp_norm = nn.LayerNorm(size, eps=plan.eps)

    def __call__(
        self, x: jax.Array, context: jax.Array | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        """`x` may be some of the tokens of `context`, which is the whole text."""
        x = self.attention_norm(x + self.attention_drop(self.attention(x, context, mask=mask)))
        return self.mlp_norm(x + self.mlp_drop(self.down(self.up(x))))


class Bert(TextModel):
    """Token ids, `(N, T)`, a mask of the real ones and their segments, to the head's logits.

    Those are of each token's identity, `(N, T, vocab)`, of its class, or of the whole text's class,
    read at its first token. With no head the result is the last hidden states.
    """

    _model_types: ClassVar = ("bert",)
    _heads: ClassVar = _classes("Bert")
    _prefix: ClassVar = "bert"
    _takes_types: ClassVar = True
    _may_be_new: ClassVar = ("pooler",)
    _unused: ClassVar = (
        "embeddings.position_ids",
        "embeddings.token_type_ids",
        "pooler.*",
        "cls.seq_relationship.*",
        "cls.predictions.bias",
        "lm_head.bias",
    )
    _spellings: ClassVar = {
        "head.layers.transform": "cls.predictions.transform.dense",
        "head.layers.norm": "cls.predictions.transform.LayerNorm",
        "head.layers.decoder": "cls.predictions.decoder",
        "head.layers.score": "classifier",
        "embed": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "norm": "embeddings.LayerNorm",
        "layers": "encoder.layer",
        **{name: f"self.{name}" for name in ("query", "key", "value")},
        "output": "output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
        "pooler": "pooler.dense",
    }
    _default_vocab: ClassVar[int] = 30_522
    _default_padding: ClassVar[int] = 0
    _pools: ClassVar[bool] = True
    """Whether a sequence's head reads the pooler, instead of having a hidden layer of its own."""

    def __init__(self, config: Config, head: Head) -> None:
        plan, vocab = self._plan(config), config.size("vocab_size", self._default_vocab)
        padding = config.token("pad_token_id", self._default_padding, vocab)
        self.embed = blank_embedding(vocab, plan.size, padding)
        self.positions, self._longest = self._position_table(config, plan.size)
        self.types = blank_embedding(plan.types, plan.size) if plan.types else None
        self.norm, self.drop = nn.LayerNorm(plan.size, eps=plan.eps), nn.Dropout(plan.dropout)
        self.layers = [Block(plan) for _ in range(plan.depth)]
        # A model with no head does not call its pooler, but saves it again.
        is_kept = head.kind is None and "pooler.dense.weight" in config.shapes
        has_pooler = is_kept or (head.kind == "sequence" and self._pools)
        self.pooler = nn.Dense(plan.size, plan.size, ops.tanh, init=blank) if has_pooler else None
        self.head = self._head(config, plan, head)
        # The decoder's bias is stored in the decoder, beside it, or in both; the decoder's counts.
        self._bias_name = super()._stored_name("head.layers.decoder.bias")
        if self._bias_name not in config.shapes:
            self._bias_name = self._bias_name.replace(".decoder.", ".")

    @classmethod
    def _review(cls, config: Config) -> None:
        super()._review(config)
        config.require(position_embedding_type="absolute", is_decoder=False)

    def _plan(self, config: Config) -> Plan:
        size, dropout = config.size("hidden_size", 768), config.rate("hidden_dropout_prob", 0.1)
        return Plan(
            size=size,
            hidden=config.size("intermediate_size", 3072),
            heads=config.divisor("num_attention_heads", 12, size),
            depth=config.depth("num_hidden_layers", 12, "encoder.layer"),
            activation=config.activation("hidden_act", "gelu"),
            eps=config.number("layer_norm_eps", 1e-12),
            dropout=dropout,
            attention_dropout=config.rate("attention_probs_dropout_prob", 0.1),
            attended_dropout=dropout,
            types=config.size("type_vocab_size", 2),
        )

    def _position_table(self, config: Config, size: int) -> tuple[nn.Embedding, int]:
        """The table, and the most tokens that it serves."""
        rows = config.size("max_position_embeddings", 512)
        return blank_embedding(rows, size), rows

    def _head(self, config: Config, plan: Plan, head: Head) -> nn.Chain | None:
        if head.kind == "language":
            return self._language_head(config, plan)
        if head.kind == "sequence":
            return self._sequence_head(config, plan, head.classes)
        return head.kind and _classifier(config, plan, head.classes)

    def _language_head(self, config: Config, plan: Plan) -> nn.Chain:
        init = self.embed.weight.T if config.flag("tie_word_embeddings", True) else blank
        return nn.Chain(
            transform=nn.Dense(plan.size, plan.size, plan.activation, init=blank),
            norm=nn.LayerNorm(plan.size, eps=plan.eps),
            decoder=nn.Dense(plan.size, self.embed.vocab, init=init),
        )

    def _sequence_head(self, config: Config, plan: Plan, classes: int) -> nn.Chain:
        return _classifier(config, plan, classes)

    def _stored_name(self, path: str) -> str:
        return self._bias_name if path == "head.layers.decoder.bias" else super()._stored_name(path)

    def _aliases(self, names: Collection[str]) -> dict[str, str]:
        inside = super()._stored_name("head.layers.decoder.bias")
        both = inside, inside.replace(".decoder.", ".")
        return dict.fromkeys(both, self._bias_name) if self._bias_name in names else {}

    def _positions_of(self, ids: jax.Array, mask: jax.Array | None) -> jax.Array:
        return positions_of(ids, mask)

    def features(
        self, ids: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> jax.Array:
        """What the head sees, `(N, T, size)`."""
        ids, mask = checked_batch(ids, mask, self._longest)
        return self._through(self.layers, ids, mask, types)

    def _through(
        self, layers: list[Block], ids: jax.Array, mask: jax.Array | None, types: ArrayLike | None
    ) -> jax.Array:
        x = self._with_types(self.embed(ids), types) + self.positions(self._positions_of(ids, mask))
        x = self.drop(self.norm(x))
        for layer in layers:
            x = layer(x, mask=over_keys(mask))
        return x

    def _first_state(
        self, ids: jax.Array, mask: jax.Array | None, types: ArrayLike | None
    ) -> jax.Array:
        """The first token's last state. The last block need not compute the other tokens'."""
        if type(last := self.layers[-1]) is not Block:  # A block of the user's may need them all.
            return at_first_token(self.features(ids, mask, types), mask)
        x = self._through(self.layers[:-1], ids, mask, types)
        return last(at_first_token(x, mask)[:, None], x, mask=over_keys(mask))[:, 0]

    def _with_types(self, x: jax.Array, types: ArrayLike | None) -> jax.Array:
        if types is None:
            return x if self.types is None else x + self.types(jnp.zeros((1, 1), jnp.int32))
        if self.types is None:
            raise ValueError(f"{type(self).__name__} has no token types; leave types out.")
        if (types := as_array(types)).shape != x.shape[:2]:
            raise ValueError(f"Expected types of shape {x.shape[:2]}; got {types.shape}.")
        return x + self.types(types)

    def __call__(
        self, ids: ArrayLike, mask: ArrayLike | None = None, types: ArrayLike | None = None
    ) -> jax.Array:
        ids, mask = checked_batch(ids, mask, self._longest)
        if self._head_kind == "sequence":
            x = self._first_state(ids, mask, types)
            x = x if self.pooler is None else self.pooler(x)
        else:
            x = self.features(ids, mask, types)
        return x if self.head is None else self.head(x)


def _head_dropout(config: Config, plan: Plan) -> nn.Dropout:
    has_own = config.has("classifier_dropout")
    return nn.Dropout(config.rate("classifier_dropout", 0) if has_own else plan.dropout)


def _classifier(config: Config, plan: Plan, classes: int) -> nn.Chain:
    score = nn.Dense(plan.size, classes, init=blank)
    return nn.Chain(drop=_head_dropout(config, plan), score=score)


class Roberta(Bert):
    """BERT with positions that start after the padding token's id, and other heads."""

    _model_types: ClassVar = ("roberta",)
    _heads: ClassVar = _classes("Roberta")
    _prefix: ClassVar = "roberta"
    _spellings: ClassVar = {
        "head.layers.hidden": "classifier.dense",
        "head.layers.logits": "classifier.out_proj",
        **Bert._spellings,
        "head.layers.transform": "lm_head.dense",
        "head.layers.norm": "lm_head.layer_norm",
        "head.layers.decoder": "lm_head.decoder",
    }
    _default_vocab, _default_padding, _pools, _takes_types = 50_265, 1, False, False

    def _position_table(self, config: Config, size: int) -> tuple[nn.Embedding, int]:
        rows, padding = config.size("max_position_embeddings", 512), self.embed.padding_idx
        if padding is None or padding + 1 >= rows:
            config.refuse(
                "pad_token_id", f"a pad_token_id below {rows - 1}, to count positions from"
            )
        return blank_embedding(rows, size, padding), rows - padding - 1

    def _positions_of(self, ids: jax.Array, mask: jax.Array | None) -> jax.Array:
        counted = jnp.not_equal(ids, padding := self.positions.padding_idx or 0)
        if mask is not None:
            counted &= mask.cumsum(1) > 0  # The padding on the left may be of any token.
        return counted.cumsum(1) * counted + padding

    def _language_head(self, config: Config, plan: Plan) -> nn.Chain:
        return super()._language_head(config, plan._replace(activation=ops.gelu_erf))

    def _sequence_head(self, config: Config, plan: Plan, classes: int) -> nn.Chain:
        return nn.Chain(
            drop=_head_dropout(config, plan),
            hidden=nn.Dense(plan.size, plan.size, ops.tanh, init=blank),
            hidden_drop=_head_dropout(config, plan),
            logits=nn.Dense(plan.size, classes, init=blank),
        )


class XLMRoberta(Roberta):
    """RoBERTa for many languages."""

    _model_types: ClassVar = ("xlm-roberta",)
    _heads: ClassVar = _classes("XLMRoberta")
    _default_vocab = 30_522


class DistilBert(Bert):
    """BERT with no token types, no pooler and no dropout after attention."""

    _model_types: ClassVar = ("distilbert",)
    _heads: ClassVar = _classes("DistilBert")
    _prefix: ClassVar = "distilbert"
    _spellings: ClassVar = {
        "head.layers.hidden": "pre_classifier",
        **Bert._spellings,
        "head.layers.transform": "vocab_transform",
        "head.layers.norm": "vocab_layer_norm",
        "head.layers.decoder": "vocab_projector",
        "layers": "transformer.layer",
        **{name: f"{name[0]}_lin" for name in ("query", "key", "value")},
        "output": "out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }
    _pools, _takes_types = False, False

    @classmethod
    def _review(cls, config: Config) -> None:
        super()._review(config)
        config.rename(
            hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers"
        )
        config.settings.pop("classifier_dropout", None)  # transformers does not read it here.

    def _plan(self, config: Config) -> Plan:
        size = config.size("dim", 768)
        return Plan(
            size=size,
            hidden=config.size("hidden_dim", 3072),
            heads=config.divisor("n_heads", 12, size),
            depth=config.depth("n_layers", 6, "transformer.layer"),
            activation=config.activation("activation", "gelu"),
            eps=1e-12,
            dropout=config.rate("dropout", 0.1),
            attention_dropout=config.rate("attention_dropout", 0.1),
            attended_dropout=0,
            types=0,
        )

    def _sequence_head(self, config: Config, plan: Plan, classes: int) -> nn.Chain:
        return nn.Chain(
            hidden=nn.Dense(plan.size, plan.size, ops.relu, init=blank),
            drop=nn.Dropout(config.rate("seq_classif_dropout", 0.2)),
            score=nn.Dense(plan.size, classes, init=blank),
        )

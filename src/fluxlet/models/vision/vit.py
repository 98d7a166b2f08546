"""The vision Transformer and DINOv2: an encoder over a class token and an image's patches."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from fluxlet import nn, ops
from fluxlet.core import Module, as_array
from fluxlet.models.config import Config
from fluxlet.models.pretrained import Head, blank
from fluxlet.models.vision.images import ImageModel


class Block(Module):
    """Self-attention, then a network; each normalises its input, and adds its finished result."""

    def __init__(
        self, attention: nn.MultiHeadAttention, mlp: nn.Chain, finishes: list[Any], eps: float
    ) -> None:
        self.attention_norm, self.attention = nn.LayerNorm(attention.size, eps=eps), attention
        self.mlp_norm, self.mlp = nn.LayerNorm(attention.size, eps=eps), mlp
        self.after_attention, self.after_mlp = finishes

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.after_attention(self.attention(self.attention_norm(x)))
        return x + self.after_mlp(self.mlp(self.mlp_norm(x)))


def _network(config: Config, size: int, hidden: int) -> nn.Chain:
    up = nn.Dense(size, hidden, config.activation("hidden_act", "gelu"), init=blank)
    return nn.Chain(up=up, down=nn.Dense(hidden, size, init=blank))


_ATTENTION_IN_MODULES = {
    **{f"attention.{name}": (f"{name[0]}_proj",) for name in ("query", "key", "value")},
    "attention.output.dense": ("attention.o_proj",),
}


class ViT(ImageModel):
    """Normalised images, `(N, H, W, channels)`, to logits, or with no head to the last states."""

    _model_types: ClassVar = ("vit",)
    _heads: ClassVar = {None: "ViTModel", "image": "ViTForImageClassification"}
    _prefix: ClassVar = "vit"
    _unused: ClassVar = ("pooler.*", "embeddings.mask_token")
    _spellings: ClassVar = {
        "class_token": "embeddings.cls_token",
        "mask_token": "embeddings.mask_token",
        "positions": "embeddings.position_embeddings",
        "patches": "embeddings.patch_embeddings.projection",
        **{name: f"attention.{name}" for name in ("query", "key", "value")},
        "output": "output.dense",
        "mlp.layers.up": "intermediate.dense",
        "mlp.layers.down": "output.dense",
        "attention_norm": "layernorm_before",
        "mlp_norm": "layernorm_after",
        "norm": "layernorm",
        "pooler": "pooler.dense",
        "head": "classifier",
    }
    _module_spellings: ClassVar = _ATTENTION_IN_MODULES | {
        "encoder.layer": ("layers",),
        "intermediate.dense": ("mlp.fc1",),
        "output.dense": ("mlp.fc2",),
    }
    _default_patch: ClassVar[int] = 16
    _default_eps: ClassVar[float] = 1e-12
    _head_width: ClassVar[int] = 1
    """The head's inputs, in states."""

    def __init__(self, config: Config, head: Head) -> None:
        size = config.size("hidden_size", 768)
        eps = config.number("layer_norm_eps", self._default_eps)
        patch = config.pair("patch_size", self._default_patch)
        self.image_size = config.pair("image_size", 224)
        self._grid = tuple(side // part for side, part in zip(self.image_size, patch, strict=True))
        self._channels = config.size("num_channels", 3)
        self.patches = nn.Conv(patch, self._channels, size, stride=patch, init=blank)
        self.class_token = blank((1, 1, size))
        self.positions = blank(
            (1, config.checked_size(1 + math.prod(self._grid), "image_size"), size)
        )
        self.drop = nn.Dropout(config.rate("hidden_dropout_prob", 0))
        self.layers = [
            Block(
                _attention(config, size),
                self._mlp(config, size),
                [self._finish(config, size) for _ in range(2)],
                eps,
            )
            for _ in range(config.depth("num_hidden_layers", 12, "encoder.layer"))
        ]
        self.norm = nn.LayerNorm(size, eps=eps)
        self._keep_spares(config, size, head)
        self.head = head.kind and nn.Dense(self._head_width * size, head.classes, init=blank)

    def _mlp(self, config: Config, size: int) -> nn.Chain:
        return _network(config, size, config.size("intermediate_size", 3072))

    def _finish(self, config: Config, size: int) -> Any:
        return nn.Dropout(config.rate("hidden_dropout_prob", 0))

    def _keep_spares(self, config: Config, size: int, head: Head) -> None:
        """Weights that the model does not use, but that transformers expects in a saved file."""
        if head.kind is None and "pooler.dense.weight" in config.shapes:
            width = (
                config.size("pooler_output_size", 1) if config.has("pooler_output_size") else size
            )
            self.pooler = nn.Dense(size, width, config.activation("pooler_act", "tanh"), init=blank)

    def _stored_name(self, path: str) -> str:
        is_in_block = path.startswith("layers.")
        return super()._stored_name(
            f"encoder.layer{path[len('layers') :]}" if is_in_block else path
        )

    def _positions_for(self, image_size: tuple[int, ...], grid: tuple[int, ...]) -> jax.Array:
        if image_size != self.image_size:
            raise ValueError(
                f"Expected images of the size {self.image_size}; got {image_size}. "
                "model.preprocess resizes them."
            )
        return as_array(self.positions)

    def _summary(self, x: jax.Array) -> jax.Array:
        return x[:, 0]

    def features(self, images: Any) -> jax.Array:
        """What the head sees: the class token's state, then each patch's, `(N, 1 + P, size)`."""
        patches = self.patches(images)
        batch, rows, columns, size = patches.shape
        positions = self._positions_for(jnp.shape(images)[1:3], (rows, columns))
        first = jnp.broadcast_to(as_array(self.class_token), (batch, 1, size))
        x = jnp.concatenate([first, patches.reshape(batch, rows * columns, size)], 1)
        x = self.drop(x + positions)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


def _attention(config: Config, size: int) -> nn.MultiHeadAttention:
    heads = config.divisor("num_attention_heads", 12, size)
    rate = config.rate("attention_probs_dropout_prob", 0)
    attention = nn.MultiHeadAttention(size, heads, dropout=rate, init=blank)
    if not config.flag("qkv_bias", True):
        attention.query.bias = attention.key.bias = attention.value.bias = None
    return attention


def _gated(x: jax.Array) -> jax.Array:
    gate, values = jnp.split(x, 2, -1)
    return ops.silu(gate) * values


class Dinov2(ViT):
    """A ViT for images of any size, with a learnt scale on each branch.

    Its head reads the class token beside the mean of the patches.
    """

    _model_types: ClassVar = ("dinov2",)
    _heads: ClassVar = {None: "Dinov2Model", "image": "Dinov2ForImageClassification"}
    _prefix: ClassVar = "dinov2"
    _spellings: ClassVar = ViT._spellings | {
        "mlp.layers.up": "mlp.fc1",
        "mlp.layers.down": "mlp.fc2",
        "mlp.layers.gates_and_values": "mlp.weights_in",
        "mlp.layers.gated_down": "mlp.weights_out",
        "attention_norm": "norm1",
        "mlp_norm": "norm2",
        "after_attention.layers.scale.weight": "layer_scale1.lambda1",
        "after_mlp.layers.scale.weight": "layer_scale2.lambda1",
    }
    _module_spellings: ClassVar = _ATTENTION_IN_MODULES | {
        "weights_in": ("gate_proj", "up_proj"),
        "weights_out": ("down_proj",),
    }
    _default_patch, _default_eps, _head_width = 14, 1e-6, 2

    def _mlp(self, config: Config, size: int) -> nn.Chain:
        hidden = int(size * config.number("mlp_ratio", 4))
        if not config.flag("use_swiglu_ffn", False):
            return _network(config, size, config.checked_size(hidden, "mlp_ratio"))
        # Two thirds as wide, in multiples of 8, so that it has about as many weights.
        hidden = config.checked_size(8 * math.ceil(2 * hidden // 3 / 8), "mlp_ratio")
        return nn.Chain(
            gates_and_values=nn.Dense(size, 2 * hidden, init=blank),
            gate=_gated,
            gated_down=nn.Dense(hidden, size, init=blank),
        )

    def _finish(self, config: Config, size: int) -> Any:
        drop = nn.Dropout(config.rate("drop_path_rate", 0), shared_axes=(1, 2))
        return nn.Chain(scale=nn.Scale(size, bias=False, init=blank), drop=drop)

    def _keep_spares(self, config: Config, size: int, head: Head) -> None:
        if "embeddings.mask_token" in config.shapes:
            self.mask_token = blank((1, size))

    def _positions_for(self, image_size: tuple[int, ...], grid: tuple[int, ...]) -> jax.Array:
        table = as_array(self.positions)
        if grid == self._grid:
            return table
        resized = ops.upsample(table[:, 1:].reshape(1, *self._grid, -1), size=grid, mode="cubic")
        return jnp.concatenate([table[:, :1], resized.reshape(1, math.prod(grid), -1)], 1)

    def _summary(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1)

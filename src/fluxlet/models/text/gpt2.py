"""GPT-2, with the attribute names and arithmetic of Hugging Face's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlet import nn, ops
from fluxlet.core import Module
from fluxlet.io import load_torch
from fluxlet.io.atomic_write import FilePath
from fluxlet.models import hub
from fluxlet.models.text import generation

_INIT = nn.init.normal(std=0.02)
_ACTIVATIONS = {
    "gelu_new": ops.gelu_tanh,
    "gelu_pytorch_tanh": ops.gelu_tanh,
    "gelu_fast": ops.gelu_tanh,
    "gelu": ops.gelu_erf,
    "relu": ops.relu,
    "silu": ops.silu,
}


class Block(Module):
    """Causal self-attention, then a two-layer network; each normalises its input and adds to it."""

    def __init__(
        self,
        size: int,
        heads: int,
        hidden: int,
        activation: Any,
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

    def __call__(self, x: jax.Array, cache: nn.KVCache | None = None) -> jax.Array:
        x += self.drop(self.attn(self.ln_1(x), causal=True, cache=cache))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(Module):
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

    def __init__(
        self,
        vocab: int,
        context: int,
        size: int,
        heads: int,
        depth: int,
        *,
        hidden: int | None = None,
        activation: Any = ops.gelu_tanh,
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

    def features(self, ids: Any, caches: Sequence[nn.KVCache] | None = None) -> jax.Array:
        """What the head sees, `(N, T, size)`. With `caches`, `ids` follow the tokens they hold."""
        x = self.wte(ids)
        if x.ndim != 3 or x.shape[1] > self.context:
            raise ValueError(
                f"Expected ids of shape (N, T), with T at most the context of {self.context}; "
                f"got {x.shape[:-1]}."
            )
        start = caches[0].length.value if caches else 0
        x = self.drop(x + self.wpe(start + jnp.arange(x.shape[1])[None]))
        for index, block in enumerate(self.h):
            x = block(x, caches[index] if caches else None)
        return self.ln_f(x)

    def __call__(self, ids: Any) -> jax.Array:
        return self.lm_head(self.features(ids))

    def generate(
        self,
        ids: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        stop_at_end: bool = True,
    ) -> jax.Array:
        """The prompts, `(N, T)` or one of `(T,)`, each followed by its continuation.

        Args:
            ids: Prompts of one length, without padding.
            max_new_tokens: With the prompt's length, at most the context.
            temperature: 0 takes the likeliest token; otherwise tokens are drawn from
                `softmax(logits / temperature)`, repeatably after `fl.seed`.
            top_k: Draws only from this many of the likeliest tokens.
            top_p: Draws only from the fewest likeliest tokens with this much probability.
            stop_at_end: A row that has produced `end_token` repeats it, and generation stops
                when all rows have.
        """
        choose = generation.chooser(temperature, top_k, top_p)
        end_token = self.end_token if stop_at_end else None
        return generation.generate(self, ids, max_new_tokens, choose, end_token)


def gpt2(name: FilePath) -> GPT2:
    """A pretrained GPT-2.

    `name` is a Hugging Face id, such as `"openai-community/gpt2"` or `"distilbert/distilgpt2"`, or
    a folder that holds its `config.json` and `model.safetensors`.
    """
    model = _configured(name, hub.read_config(name))
    return load_torch(model, _as_torch_layers(hub.read_weights(name)))


def _configured(name: FilePath, config: dict[str, Any]) -> GPT2:
    if config.get("model_type") != "gpt2":
        kind = config.get("model_type", config.get("architecture"))
        raise ValueError(f"Expected a model of the type 'gpt2'; {name} has {kind!r}.")
    hub.require(name, config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    activation = config.get("activation_function", "gelu_new")
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"Expected an activation in {list(_ACTIVATIONS)}; {name} has {activation!r}."
        )
    # transformers leaves out of a file the settings that equal these defaults.
    sizes = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}
    vocab, context, size, heads, depth = (hub.size(name, config, *pair) for pair in sizes.items())
    end = config.get("eos_token_id", 50256)
    model = GPT2(
        vocab,
        context,
        size,
        heads,
        depth,
        hidden=config.get("n_inner"),
        activation=_ACTIVATIONS[activation],
        dropout=[config.get(f"{part}_pdrop", 0.1) for part in ("embd", "attn", "resid")],
        eps=config.get("layer_norm_epsilon", 1e-5),
        end_token=end[0] if isinstance(end, list) and len(end) == 1 else end,
        init=nn.init.zeros,
    )
    if not config.get("tie_word_embeddings", True):
        model.lm_head = nn.Dense(size, vocab, bias=False, init=nn.init.zeros)
    return model


def _as_torch_layers(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The file's arrays as `torch.nn.Linear` and `torch.nn.MultiheadAttention` would hold them."""
    arrays = {}
    for name, array in weights.items():
        if name.endswith((".attn.bias", ".attn.masked_bias")):  # Causal masks, not weights.
            continue
        is_in_out = name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))
        name = name.removeprefix("transformer.").replace(".attn.c_attn.", ".attn.in_proj_")
        arrays[name.replace(".attn.c_proj.", ".attn.out_proj.")] = array.T if is_in_out else array
    return arrays

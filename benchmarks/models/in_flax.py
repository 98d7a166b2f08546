"""The rows in Flax with Optax, under one donating `jax.jit`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array

from benchmarks import models as spec
from benchmarks.models.jax_case import jax_case
from benchmarks.worker import Case

Blocks = Sequence[tuple[int, int]]


class Model(nn.Module):
    """Makes a module of a function that creates its layers as it goes."""

    forward: Callable[..., Array]

    @nn.compact
    def __call__(self, *inputs: Array) -> Array:
        return self.forward(*inputs)


def mlp(sizes: Sequence[int], x: Array) -> Array:
    for size in sizes[1:-1]:
        x = nn.relu(nn.Dense(size)(x))
    return nn.Dense(sizes[-1])(x)


def lenet(x: Array) -> Array:
    for channels, padding in ((6, 2), (16, 0)):
        x = nn.max_pool(nn.relu(nn.Conv(channels, (5, 5), padding=padding)(x)), (2, 2), (2, 2))
    return mlp((400, 120, 84, spec.CLASSES), x.reshape(len(x), -1))


def conv_norm(x: Array, size: int, channels: int, stride: int = 1, groups: int = 1) -> Array:
    conv = nn.Conv(
        channels, (size, size), stride, size // 2, feature_group_count=groups, use_bias=False
    )
    return nn.BatchNorm(use_running_average=False, momentum=0.9)(conv(x))


def resnet(blocks: Blocks, x: Array) -> Array:
    x = nn.relu(conv_norm(x, 3, blocks[0][0]))
    for channels, stride in blocks:
        body = conv_norm(nn.relu(conv_norm(x, 3, channels, stride)), 3, channels)
        x = nn.relu(body + (conv_norm(x, 1, channels, stride) if stride > 1 else x))
    return nn.Dense(spec.CLASSES)(x.mean((1, 2)))


def mobilenet(x: Array) -> Array:
    x = nn.relu(conv_norm(x, 3, spec.MOBILENET_STEM))
    for channels, stride in spec.MOBILENET_BLOCKS:
        x = nn.relu(conv_norm(x, 3, x.shape[-1], stride, groups=x.shape[-1]))
        x = nn.relu(conv_norm(x, 1, channels))
    return nn.Dense(spec.CLASSES)(x.mean((1, 2)))


def gpt(ids: Array) -> Array:
    width = spec.GPT_WIDTH
    tokens = nn.Embed(spec.GPT_VOCABULARY, width)
    x = tokens(ids) + nn.Embed(spec.GPT_LENGTH, width)(jnp.arange(ids.shape[1]))
    mask = nn.make_causal_mask(ids[:1], dtype=bool)
    for _ in range(spec.GPT_BLOCKS):
        x += nn.MultiHeadAttention(spec.GPT_HEADS)(nn.LayerNorm()(x), mask=mask)
        x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))
    return tokens.attend(nn.LayerNorm()(x))


def lstm(x: Array) -> Array:
    return nn.Dense(spec.CLASSES)(nn.RNN(nn.OptimizedLSTMCell(spec.LSTM_HIDDEN))(x)[:, -1])


def norm_conv(x: Array, channels: int) -> Array:
    return nn.Conv(channels, (3, 3))(nn.silu(nn.GroupNorm(spec.UNET_GROUPS)(x)))


def timed_residual(x: Array, time: Array, channels: int) -> Array:
    y = norm_conv(norm_conv(x, channels) + nn.Dense(channels)(time)[:, None, None], channels)
    return y + (x if x.shape == y.shape else nn.Conv(channels, (1, 1))(x))


def unet(x: Array, times: Array) -> Array:
    angles = jnp.outer(times.astype(jnp.float32), spec.UNET_RATES)
    time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
    time = nn.silu(nn.Dense(spec.UNET_TIME)(nn.silu(nn.Dense(spec.UNET_TIME)(time))))
    x, skips = nn.Conv(spec.UNET_WIDTHS[0], (3, 3))(x), []
    for channels in spec.UNET_WIDTHS:
        x = nn.Conv(x.shape[-1], (3, 3), 2, 1)(x) if skips else x
        skips.append(x := timed_residual(x, time, channels))
    pixels = nn.GroupNorm(spec.UNET_GROUPS)(x).reshape(len(x), -1, x.shape[-1])
    x += nn.MultiHeadAttention(spec.UNET_HEADS)(pixels).reshape(x.shape)
    x = timed_residual(x, time, x.shape[-1])
    for channels in reversed(spec.UNET_WIDTHS):
        x = timed_residual(jnp.concatenate([x, skips.pop()], -1), time, channels)
        x = nn.Conv(channels, (3, 3))(x.repeat(2, 1).repeat(2, 2)) if skips else x
    return norm_conv(x, 3)


def turned(x: Array) -> Array:
    (a, b), size = jnp.split(x, 2, -1), x.shape[-1]
    angles = np.arange(x.shape[1])[None, :, None, None] / 1e4 ** (np.arange(0, size, 2) / size)
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def llama(ids: Array) -> Array:
    width, dense = spec.LLAMA_WIDTH, partial(nn.Dense, use_bias=False)
    size, counts = width // spec.LLAMA_HEADS, (spec.LLAMA_HEADS, *[spec.LLAMA_KEY_HEADS] * 2)
    x = nn.Embed(spec.LLAMA_VOCABULARY, width)(ids)
    for _ in range(spec.LLAMA_BLOCKS):
        normed = nn.RMSNorm()(x)
        q, k, v = (dense(n * size)(normed).reshape(*ids.shape, n, size) for n in counts)
        mixed = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x += dense(width)(mixed.reshape(x.shape))
        normed = nn.RMSNorm()(x)
        gate, up = (dense(spec.LLAMA_HIDDEN)(normed) for _ in range(2))
        x += dense(width)(nn.silu(gate) * up)
    return dense(spec.LLAMA_VOCABULARY)(nn.RMSNorm()(x))


def efficientnet(x: Array) -> Array:
    x = nn.silu(conv_norm(x, 3, spec.EFFICIENTNET_STEM, 2))
    for channels, stride, size, expansion in spec.EFFICIENTNET_BLOCKS:
        wide = x.shape[-1] * expansion
        y = nn.silu(conv_norm(x, 1, wide)) if expansion > 1 else x
        y = nn.silu(conv_norm(y, size, wide, stride, groups=wide))
        squeezed = nn.silu(nn.Dense(x.shape[-1] // 4)(y.mean((1, 2), keepdims=True)))
        y = conv_norm(y * nn.sigmoid(nn.Dense(wide)(squeezed)), 1, channels)
        x = x + y if x.shape == y.shape else y
    return nn.Dense(spec.CLASSES)(nn.silu(conv_norm(x, 1, spec.EFFICIENTNET_HEAD)).mean((1, 2)))


def recommender(*ids: Array) -> Array:
    pairs = zip(spec.RECOMMENDER_ROWS, ids, strict=True)
    vectors = [nn.Embed(rows, spec.RECOMMENDER_WIDTH)(some) for rows, some in pairs]
    return mlp(spec.RECOMMENDER_SIZES, jnp.concatenate(vectors, -1))


MODELS = {
    "tiny": partial(mlp, spec.TINY_SIZES),
    "mlp": partial(mlp, spec.MLP_SIZES),
    "lenet": lenet,
    "resnet20": partial(resnet, spec.RESNET20_BLOCKS),
    "resnet18": partial(resnet, spec.RESNET18_BLOCKS),
    "mobilenet": mobilenet,
    "gpt": gpt,
    "lstm": lstm,
    "unet": unet,
    "llama": llama,
    "efficientnet": efficientnet,
    "recommender": recommender,
}


def initial_variables(model: Model, x: Sequence[Array]) -> dict[str, Any]:
    """Drawn on the host, as the others' are: compiling Flax's initialisers takes up to minutes."""
    rng = np.random.default_rng(0)

    def initial(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("kernel", "embedding"):
            fan_in = math.prod(like.shape[:-1])
            return rng.standard_normal(like.shape, np.float32) / math.sqrt(fan_in)
        return np.full(like.shape, path[-1].key in ("scale", "var"), np.float32)

    return jax.tree.map_with_path(initial, jax.eval_shape(model.init, jax.random.key(0), *x))


def training(row: str, device: str) -> Case:
    target = jax.devices(device)[0]
    model, adam = Model(MODELS[row]), optax.adam(spec.LEARNING_RATE)
    *x, y = jax.device_put(spec.ROWS[row].batch(), target)

    @partial(jax.jit, donate_argnums=0)
    def update(state: tuple[Any, Any, Any], x: Sequence[Array], y: Array) -> tuple[Any, Array]:
        params, statistics, moments = state

        def loss(params: Any) -> tuple[Array, Any]:
            output, new = model.apply({"params": params, **statistics}, *x, mutable=["batch_stats"])
            if y.dtype == jnp.float32:
                return optax.squared_error(output, y).mean(), new
            return optax.softmax_cross_entropy_with_integer_labels(output, y).mean(), new

        (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), statistics, moments), value

    statistics = jax.device_put(initial_variables(model, x), target)
    params = statistics.pop("params")
    state = params, statistics, jax.device_put(jax.jit(adam.init)(params), target)

    def step() -> Array:
        nonlocal state
        state, value = update(state, x, y)
        return value

    return jax_case(step, sum(p.size for p in jax.tree.leaves(state[0])), target)

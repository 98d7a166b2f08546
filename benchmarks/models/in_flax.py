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

    forward: Callable[[Array], Array]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.forward(x)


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


MODELS = {
    "tiny": partial(mlp, spec.TINY_SIZES),
    "mlp": partial(mlp, spec.MLP_SIZES),
    "lenet": lenet,
    "resnet20": partial(resnet, spec.RESNET20_BLOCKS),
    "resnet18": partial(resnet, spec.RESNET18_BLOCKS),
    "mobilenet": mobilenet,
    "gpt": gpt,
    "lstm": lstm,
}


def initial_variables(model: Model, x: Array) -> dict[str, Any]:
    """Drawn on the host, as the others' are: compiling Flax's initialisers takes up to minutes."""
    rng = np.random.default_rng(0)

    def initial(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if path[-1].key in ("kernel", "embedding"):
            fan_in = math.prod(like.shape[:-1])
            return rng.standard_normal(like.shape, np.float32) / math.sqrt(fan_in)
        return np.full(like.shape, path[-1].key in ("scale", "var"), np.float32)

    return jax.tree.map_with_path(initial, jax.eval_shape(model.init, jax.random.key(0), x))


def training(row: str, device: str) -> Case:
    target = jax.devices(device)[0]
    model, adam = Model(MODELS[row]), optax.adam(spec.LEARNING_RATE)
    x, y = jax.device_put(spec.ROWS[row].batch(), target)

    @partial(jax.jit, donate_argnums=0)
    def update(state: tuple[Any, Any, Any], x: Array, y: Array) -> tuple[Any, Array]:
        params, statistics, moments = state

        def loss(params: Any) -> tuple[Array, Any]:
            logits, new = model.apply({"params": params, **statistics}, x, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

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

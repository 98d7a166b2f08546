"""What users write in `jax.numpy`. Each group is one program, which saves compilations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fluxlet as fl
from fluxlet import ops
from fluxlet.ops.dense import dense
from fluxlet.ops.recurrent import gru
from tests.io.export.onnx.runtime import assert_agrees, exported
from tests.oracle import normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

NAMES = {
    "jax": jax,
    "jnp": jnp,
    "np": np,
    "lax": lax,
    "fl": fl,
    "ops": ops,
    "dense": dense,
    "gru": gru,
}
NAMES["W"], NAMES["FILTER"] = (
    jnp.asarray(normal(4, 6, seed=1)),
    jnp.asarray(normal(3, 2, 6, seed=2)),
)
NAMES["LAYOUT"] = ("NWC", "WIO", "NWC")

# `x` is (batch, T, 4), and `i` is (batch, T), of integers from -7 to 7.
GROUPS = {
    "arithmetic": """
        x**2 + x**-3 * (x > 1) + x**0 + jnp.abs(x) ** 1.5 + 2.0**x
        jnp.sin(x) * jnp.cos(x) + jnp.arctan(x) + jnp.sinh(x) + jnp.arcsinh(x) + jnp.cbrt(x)
        jnp.log1p(x * x) + jnp.expm1(x) + jnp.exp2(x) + lax.erfc(x) + lax.rsqrt(jnp.square(x) + 1)
        jnp.log1p(x * 1e-9) * 1e9 + jnp.expm1(x * 1e-9) * 1e9
        jnp.log2(x * x) + jnp.sinc(x) + jnp.polyval(W[0], x) + jnp.hypot(x, 2.0)
        jax.grad(lambda x: jnp.tanh(x).sum())(x) + jnp.hanning(4) + jnp.log10(x * x)
        jnp.arctan2(x, x[..., ::-1]) + jnp.arctan2(0 * x, x)
        jnp.floor(x) + jnp.ceil(x) + jnp.sign(x) + x % 0.7 + jnp.clip(x, -0.5, 0.2)
        jnp.round(i / 2) + lax.round(i / 2)
        jnp.nan_to_num(jnp.log(x)) + jnp.isfinite(jnp.sqrt(x)).astype(np.float32)
        jax.nn.gelu(x) + jax.nn.softplus(x) + jax.nn.elu(x) + jax.nn.log_sigmoid(x)
        jnp.log(jax.nn.sigmoid(9 * x)), jnp.log(lax.erfc(3 * x)), jnp.arctan2(x / 0, x[::-1] / 0)
        ops.mish(x) + ops.selu(x) + ops.hard_swish(x) + ops.gelu_tanh(x) + ops.swish(x)
    """,
    "integers": """
        i // 3 + i % 3 + lax.rem(i, 3) + i**2 + jnp.abs(i) + jnp.sign(i) + ops.relu(i)
        (i & 5) + (i | 2) + (i ^ 3) + ~i + (i << 2) + (i >> 1)
        jnp.where(i > 0, i != 3, i < -2) ^ jnp.maximum(i > 1, i == -1)
        lax.select_n(i % 3, i, -i, 2 * i)
        (3 * x).astype(np.int32)
        (i.astype(np.uint8) + np.uint8(3)).max(1)
        jax.nn.one_hot(i, 5)
        i @ i.T
        jnp.where(i != 0, 7 // i, 0), 7 % i, lax.div(i, i[::-1]), lax.rem(i, i[::-1])
        lax.div(i * 0 + -(2**31), jnp.sign(i)), lax.rem(i * 0 + -(2**31), jnp.sign(i))
        [(jnp.log(x) * 1e10).astype(kind) for kind in ("i4", "u4")], (300 * x).astype("u1")
        (i * 2**28).sum(1), (999 * i + 1).prod(1)
        -i.astype("u1") // 3, jnp.pad(jnp.where(i > 0, i.astype("i2"), 3).clip(2) << 14, 1)
    """,
    "reductions": """
        x.mean((0, 1)) + x.var((0, 1)) + x.max((0, 1)) + x.min((0, 1)) + x.prod((0, 1))
        jnp.stack([(i > 5).any(1), (i > -7).all(1)])
        i.argmax(1) + i.argmin(1) + (i > 0).argmax(1) + (i > 0).sum(1)
        jax.nn.softmax(x, 1) + ops.log_softmax(x) + jax.nn.logsumexp(x, 0, keepdims=True)
        x / jnp.linalg.norm(x, axis=-1, keepdims=True)
        x.cumsum(1) + lax.cumsum(x, 0, reverse=True) + x.cumprod(2) + lax.cummax(x, 1, True)
        jnp.log(x).max(-1), jnp.log(x).argmin(-1)
        jnp.argsort(i, 1)
        jnp.sort(jnp.log(x), descending=True)
        lax.top_k(jnp.floor(x), 2)
        jnp.median(x, -1)
    """,
    "shapes": """
        x.reshape(-1, 2).T
        x.reshape(x.shape[1], -1, x.shape[0])
        jnp.concatenate([x, x[:, :1], x[:, ::-1], x[:, 1::2]], 1)
        jnp.stack(jnp.split(x, 2, -1), 1)
        jnp.unstack(x, axis=2)
        jnp.pad(x, ((0, 1), (2, 0), (1, 1)), constant_values=3)
        lax.pad(x, 1.0, ((0, 0, 0), (1, -1, 2), (-1, 0, 1)))
        jnp.pad(x, ((0, 0), (0, 0), (2, 1)), "reflect")
        jnp.pad(x, ((0, 0), (2, 1), (0, 0)), "edge")
        jnp.tile(x, (2, 1, 2)) + jnp.repeat(jnp.repeat(x, 2, 0), 2, 2)
        jnp.roll(x, 1, 2) + jnp.tril(x) + jnp.zeros_like(x)
        jnp.arange(x.shape[1]) * x.shape[0] + (x.shape[1] - 9) // 2
        jnp.ones_like(x) * 2
        x.transpose(2, 0, 1) * x.transpose(2, 0, 1)[:1] + W[:, :1, None]
        x[..., :0]
    """,
    "products": """
        x @ W
        x @ W[:, 0]
        jnp.einsum("btd,bsd->bts", x, x)
        jnp.einsum("btd,bte->ed", x, x)
        jnp.outer(x[0, 0], x[:, 0, 0])
        lax.conv_general_dilated(x, FILTER, (2,), "SAME", None, (2,), LAYOUT, 2)
        lax.conv_general_dilated(x, FILTER, (2,), [(4, 1)], (3,), None, LAYOUT, 2)
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 2), (1, 1, 2), "SAME")
        lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3), (1, 1, 1), "VALID")
        jax.nn.dot_product_attention(x[:, :, None], x[:, :, None], x[:, :, None], is_causal=True)
        jax.image.resize(x, (*x.shape[:2], 7), "linear")
        jax.image.resize(x, (*x.shape[:2], 7), "lanczos3")
    """,
    "indexing": """
        W[i]
        W.T.at[i].get(mode="fill", fill_value=9)
        W[i % 4, i % 6]
        x[jnp.arange(x.shape[0]), i.argmax(1)]
        x[:, -1, np.array([3, 0])]
        jnp.take_along_axis(x, i[..., None], 2)
        jnp.take(x, i[0], 1, mode="clip")
        jax.vmap(lambda row, start: lax.dynamic_slice(row, (0, start), (1, 2)))(x, i[:, 0])
        lax.dynamic_slice_in_dim(x, i[0, 0], 2, 2)
        lax.dynamic_update_slice(x, x[:1, :1, :2] * 3, (0, i[0, 1], i[0, 0]))
        x.at[:, 0].set(1.0).at[..., 1:3].multiply(2.0)
        W.at[i].add(x[..., :1]) + W.at[i].max(x[..., :1]) + W.at[i].min(x[..., :1], mode="clip")
        W.at[i].max(jnp.log(x[..., :1])), (W > 0).at[i].min(x[..., :1] > 0)
        jax.vmap(lambda rows, ids: jax.ops.segment_sum(rows, ids, 3))(x, i)
    """,
    "control": """
        lax.scan(lambda c, row: (c / 2 + row, c), x[:, 0], x.swapaxes(0, 1), reverse=True)
        fl.scan(lambda c, _: (dense(c, W[:, :4] / 3, None, ops.relu), c.sum()), x, length=3)
        lax.while_loop(lambda c: jnp.abs(c).max() > 0.1, lambda c: c / 2, x)
        lax.fori_loop(0, i[0, 0], lambda n, c: c + x, x)
        fl.cond(i.sum() > 0, lambda: x, lambda: -x)
        [lax.switch(i[0, 0] % 3 + k, [jnp.sin, jnp.cos, jnp.abs], x) for k in (-1, 0, 1)]
        jax.checkpoint(jax.jit(jnp.tanh))(lax.stop_gradient(x))
        jax.grad(lambda x: ops.layer_norm(dense(x, W, None, ops.gelu))[..., 0].sum())(x)
    """,
    "ops": """
        ops.max_pool(x[..., None], (1, 2), return_indices=True)
        [ops.max_pool(y, (2,), stride=1) for y in (x, jnp.log(x), jnp.log(ops.relu(x)))]
        jax.vmap(lambda w: ops.conv(x, w, groups=2, padding="same"))(jnp.stack([FILTER, -FILTER]))
        ops.attention(*[x.reshape(*i.shape, 2, 2)] * 3, mask=i[:, None, :, None] > 0)
        ops.attention(x[..., None], *[x[..., :2, None]] * 2, key_lengths=i[:, 0] % 3, causal=True)
        ops.attention(*[x[:, :, None]] * 3, bias=x[:, None, None, :, 0], window=2, scale=0.3)
        gru(x, x[:, 0, :2], W, W[:2], None, W[0], i[:, 0] % 3)
        fl.losses.cross_entropy(x, i % 4)
    """,
}


def inputs(batch, length, seed):
    integers = np.random.default_rng(seed).integers(-7, 8, (batch, length), np.int32)
    return normal(batch, length, 4, seed=seed), integers


@pytest.mark.parametrize("group", GROUPS)
def test_array_code_agrees_at_any_batch_size_and_length(group, tmp_path):
    lines = [line.strip() for line in GROUPS[group].strip().splitlines()]

    def program(x, i):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return {line: eval(line, NAMES | {"x": x, "i": i}) for line in lines}

    sizes = jax.export.symbolic_shape("batch, T", constraints=["T >= 3"])
    kinds = jax.ShapeDtypeStruct((*sizes, 4), np.float32), jax.ShapeDtypeStruct(sizes, np.int32)
    session = exported(tmp_path, program, *kinds)
    for seed in range(2):
        assert_agrees(session, program, *inputs(3, 6, seed))

"""A half-precision gradient is within 2% of float32's, however its sums came to be written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fluxlet as fl
from fluxlet import nn, ops, optim
from fluxlet.core import params_as
from tests.nn.cases import CASES, each, output
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROWS, STEPS = 32_768, 2_000
X = normal(ROWS, 4) / 2 + 1
IDS = np.arange(ROWS) % 3
X.flags.writeable = IDS.flags.writeable = False  # Or fl.jit would warn that it cannot watch them.


def scanned(body, scan=fl.scan):
    return lambda w, x: scan(lambda h, row: (body(w, h, row),) * 2, x[0] * 0, x[:STEPS])[1]


def step(w, h, row):
    return h / 2 + row * w[0]


def nested_scans(w, x):
    return fl.scan(lambda _, rows: (None, scanned(step)(w, rows)), None, x.reshape(512, 64, 4))[1]


def unrolled(w, x):
    row, y = w[0], x[0]
    return jnp.stack([y * row for _ in range(400)])


def counted_loop(w, x):
    def body(i, ys):
        return ys.at[i].set(x[i] * w[0])

    return lax.fori_loop(0, STEPS, body, jnp.zeros_like(x[:STEPS]))


def carried_along(w, x):
    return fl.scan(lambda h, row: (h, h * row), w[0], x[:STEPS])[1]


SPELLINGS = {
    "a bias": lambda w, x: x + w[0],
    "a scale": lambda w, x: x * w[0],
    "a divisor": lambda w, x: x / w[0],
    "one number": lambda w, x: x * w[0, 0],
    "an axis of one": lambda w, x: x.reshape(-1, 8, 4) + w[None, :1],
    "broadcast_to": lambda w, x: jnp.broadcast_to(w[0], x.shape),
    "tile": lambda w, x: jnp.tile(w, (ROWS // 4, 1)),
    "repeat": lambda w, x: jnp.repeat(w, ROWS // 4, axis=0),
    "where": lambda w, x: jnp.where(x > 1, w[0], x),
    "pad with a value": lambda w, x: lax.pad(w, w[0, 0], [(ROWS, 0, 0), (0, 0, 0)]),
    "einsum": lambda w, x: jnp.einsum("nc,c->nc", x, w[0]),
    "a product": lambda w, x: x @ w,
    "a product with a vector": lambda w, x: x @ w[0],
    "JAX's convolution": lambda w, x: lax.conv(x.T[None], w[:, :, None], (1,), "SAME"),
    "vmap": lambda w, x: jax.vmap(lambda row: row * w[0])(x),
    "a jitted helper": lambda w, x: jax.jit(lambda x, b: x + b)(x, w[0]),
    "remat": lambda w, x: fl.remat(lambda x, b: x * b)(x, w[0]),
    "cond": lambda w, x: lax.cond(x[0, 0] < 9, lambda: x + w[0], lambda: x),
    "indexing": lambda w, x: w[IDS],
    "take": lambda w, x: jnp.take(w, IDS, axis=1),
    "take_along_axis": lambda w, x: jnp.take_along_axis(w, np.tile(IDS[:, None], 4), axis=0),
    "one_hot": lambda w, x: jax.nn.one_hot(IDS, 4, dtype=w.dtype) @ w,
    "segment_sum": lambda w, x: jax.ops.segment_sum(x * w[0], IDS, 3) / 2**12,
    "cumsum": lambda w, x: jnp.cumsum(jnp.zeros_like(x).at[0].set(w[0]), axis=0),
    "windows": lambda w, x: lax.reduce_window(
        jnp.pad(w[:1], ((999, 999), (0, 0))), 0.0, lax.add, (1000, 1), (1, 1), "VALID"
    ),
    "fl.scan": scanned(step),
    "lax.scan": scanned(step, lax.scan),
    "a scan of remat": scanned(jax.checkpoint(step)),
    "two uses in a scan": scanned(lambda w, h, row: step(w, h, row) + w[1] * w[0] / 4),
    "a scan's first carry": carried_along,
    "nested scans": nested_scans,
    "lax.map": lambda w, x: lax.map(lambda row: row * w[0], x[:STEPS]),
    "fori_loop": counted_loop,
    "a Python loop": unrolled,
}


def gradients(model, f, dtype):
    """As a Trainer takes them: of the Params read as `dtype`, with the loss scaled for float16."""

    def loss(model):
        with params_as(dtype):
            return 1024 * jnp.square(f(model).astype(jnp.float32) + 1).mean()

    return list(fl.gradient(loss, model).values())


def assert_within_two_percent(model, f):
    for param in fl.params(model):  # So that all three gradients are taken at one point.
        param.set_value(param.value.astype(jnp.bfloat16))
    types = jnp.float32, jnp.bfloat16, jnp.float16
    full, *halves = fl.jit(lambda: [gradients(model, f, dtype) for dtype in types])()
    largest = max(1, *map(np.linalg.norm, full))
    for half in halves:
        for actual, expected in zip(half, full, strict=True):
            # Some gradients, such as that of a bias before a norm, are zero but for rounding.
            size = max(np.linalg.norm(expected), largest / 20)
            assert np.linalg.norm(np.asarray(actual) - np.asarray(expected)) <= 0.02 * size


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_to_write_a_sum(spelling):
    weight, x = fl.Param(normal(4, 4) / 8 + 0.5), fl.Buffer(X)
    f = SPELLINGS[spelling]
    assert_within_two_percent([weight], lambda _: f(weight.value, x.value.astype(weight.dtype)))


@each([case for case in CASES if not case.random])
def test_every_layer_on_a_large_batch(case):
    model = {"layer": case.build(), "shift": fl.Param(np.float32(0.25))}
    rows = 8192 // np.prod(case.x.shape[1:-1], dtype=int)
    is_ids = isinstance(case.input, np.ndarray)
    x = fl.Buffer(np.tile(case.x, (rows, 1)) if is_ids else normal(rows, *case.input[1:]))

    def run(model):
        shift = model["shift"].value
        return output(model["layer"], x.value if is_ids else x.value.astype(shift.dtype) + shift)

    assert_within_two_percent(model, run)


def test_a_gate_over_large_images():
    gate, x = nn.Dense(4, 4, ops.sigmoid), fl.Buffer(X.reshape(8, 64, 64, 4))

    def squeeze_and_excite(gate):
        images = x.value.astype(gate.weight.dtype)
        return images * gate(images.mean((1, 2)))[:, None, None]

    assert_within_two_percent(gate, squeeze_and_excite)


def test_a_recurrent_cell_over_many_steps():
    def run(cell):
        start = jnp.zeros((2, 4), cell.hidden_weight.dtype)
        return fl.scan(lambda h, x: (cell(x, h),) * 2, start, X[: 2 * STEPS].reshape(-1, 2, 4))[1]

    assert_within_two_percent(nn.GRUCell(4, 4), run)


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_trainer_moves_a_users_bias_by_its_whole_gradient(precision):
    bias = fl.Param(np.zeros(4))

    def loss(bias, x):
        return (x.astype(bias.dtype) + bias).astype(jnp.float32).mean()

    fl.Trainer(bias, loss, optim.Descent(1), precision=precision).step(X)
    assert_close(bias.value, [-0.25] * 4, 0.01)


@pytest.mark.parametrize(
    "transform", [lambda f: f, jax.jit, fl.jit], ids=["eager", "jax.jit", "fl.jit"]
)
@pytest.mark.parametrize("inner", [lambda f: f, fl.jit], ids=["plain", "compiled inside"])
def test_a_gradient_is_right_however_it_is_run(transform, inner):
    add = inner(lambda b: (jnp.zeros((ROWS, 2), b.dtype) + b).astype(jnp.float32).sum())
    gradient = transform(lambda b: fl.gradient(add, b))(jnp.zeros(2, jnp.bfloat16))
    assert gradient.tolist() == [ROWS, ROWS]


@pytest.mark.parametrize(
    "halve", [lambda dy: dy / 2 if dy.max() > 1 else dy, lambda dy: dy / dy[dy > 1].size]
)
def test_an_eager_backward_pass_may_look_at_its_numbers(halve):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, dy: (halve(dy),))
    x = jnp.ones(2, jnp.bfloat16)
    assert fl.gradient(lambda x: (4 * clipped(x)).sum(), x).tolist() == [2, 2]


def test_a_widened_scan_keeps_its_effects_and_its_second_derivative():
    seen = []

    @jax.custom_vjp
    def noted(h):
        return h

    noted.defvjp(lambda h: (h, None), lambda _, dh: (jax.debug.callback(seen.append, 0) or dh,))

    def cubes(w, note=lambda h: h):
        return fl.scan(lambda _, x: (None, note(x * w**3)), None, jnp.ones(512, w.dtype))[1].sum()

    w = jnp.ones((), jnp.bfloat16)
    assert fl.jit(lambda w: fl.gradient(cubes, w, noted))(w) == 3 * 512
    assert len(seen) == 512
    assert fl.jit(lambda w: fl.gradient(lambda w: fl.gradient(cubes, w), w))(w) == 6 * 512

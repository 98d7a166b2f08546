import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fluxlet import ops
from fluxlet.ops.kernels.conv import cpu_algorithms
from tests.oracle import (
    assert_close,
    assert_matches_float64,
    kernels_in,
    normal,
    reference_cases,
    value_and_gradients,
)

OPTIONS = ("stride", "padding", "dilation", "groups", "flip")
TOLERANCES = [(np.float64, 1e-12), (np.float32, 2e-5)]
pytestmark = pytest.mark.usefixtures("quick_compilation")


def by_definition(x, w, dy, stride, padding, dilation, groups, flip):
    """y, dx and dw in float64 NumPy, one tap at a time."""
    x, w, dy = (np.asarray(a, np.float64) for a in (x, w, dy))
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    y, dx, dw = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(w)
    inputs, outputs = w.shape[-2], w.shape[-1] // groups
    for tap, group in itertools.product(np.ndindex(w.shape[:-2]), range(groups)):
        steps = zip(tap, dilation, stride, dy.shape[1:-1], strict=True)
        reach = [slice(t * d, t * d + n * s, s) for t, d, s, n in steps]
        at_x = (slice(None), *reach, slice(group * inputs, (group + 1) * inputs))
        at_y = (..., slice(group * outputs, (group + 1) * outputs))
        at_w = (*(-1 - t if flip else t for t in tap), *at_y)
        y[at_y] += padded[at_x] @ w[at_w]
        dx[at_x] += dy[at_y] @ w[at_w].T
        dw[at_w] += padded[at_x].reshape(-1, inputs).T @ dy[at_y].reshape(-1, outputs)
    inside = [
        slice(before, before + n) for (before, _), n in zip(padding, x.shape[1:-1], strict=True)
    ]
    return y, dx[(slice(None), *inside)], dw


def random_problem(rng, algorithm):
    winograd = algorithm == "winograd"
    rank = rng.integers(2 if winograd else 1, 4)
    draw = lambda low, high: rng.integers(low, high + 1, rank).tolist()  # noqa: E731
    kernel, stride, dilation = draw(1, 7 - rank), draw(1, 3), draw(1, 2)
    if winograd:
        kernel[-2:], stride, dilation[-2:] = [3, 3], [1] * rank, [1, 1]
    elif rng.random() < 0.4:
        stride = [1] * rank
    sizes = [(k - 1) * d + n for k, d, n in zip(kernel, dilation, draw(1, 24 // rank), strict=True)]
    groups, inputs, outputs = [
        (1, rng.integers(1, 80), rng.integers(1, 80)),
        (1, rng.integers(1, 9), rng.integers(1, 40)),
        (1, rng.integers(9, 40), rng.integers(1, 9)),
        (rng.integers(2, 5), rng.integers(2, 20), rng.integers(1, 20)),
        (rng.integers(2, 40), 1, 1),
        (rng.integers(2, 20), 1, rng.integers(2, 12)),
    ][rng.integers(6)]
    padding = list(zip(draw(0, 3), draw(0, 3), strict=True))
    options = dict(
        zip(OPTIONS, (stride, padding, dilation, int(groups), rng.random() < 0.5), strict=True)
    )
    x = normal(rng.integers(1, 4), *sizes, groups * inputs)
    return x, normal(*kernel, inputs, groups * outputs), options


def three_passes(x, w, dy, **options):
    dx = ops.conv_grad_data(dy, w, x.shape, **options)
    return ops.conv(x, w, **options), dx, ops.conv_grad_filter(x, dy, w.shape, **options)


def check_random_problems(algorithm, seed, count):
    rng = np.random.default_rng(seed)
    problems = [random_problem(rng, algorithm) for _ in range(count)]
    shapes = [jax.eval_shape(functools.partial(ops.conv, **o), x, w).shape for x, w, o in problems]
    arrays = [(x, w, normal(*s, seed=1)) for (x, w, _), s in zip(problems, shapes, strict=True)]
    options = [o for *_, o in problems]

    def run(arrays):
        pairs = zip(arrays, options, strict=True)
        return [three_passes(*a, **o, algorithm=algorithm) for a, o in pairs]

    lowered = jax.jit(run).lower(arrays)
    for a, o, results in zip(arrays, options, lowered.compile()(arrays), strict=True):
        for ours, expected in zip(results, by_definition(*a, **o), strict=True):
            assert_close(ours, expected)
    return kernels_in(lowered)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_random_shapes_on_each_instruction_set(algorithm, instruction_set):
    kernels = check_random_problems(algorithm, list(instruction_set.encode()), 30)
    assert kernels == {f"{algorithm}_conv_{name}" for name in ("y", "dx", "dw")}


def test_random_shapes_through_xla():
    assert check_random_problems("xla", 0, 8) == set()


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_reference_values(dtype, tolerance):
    cases = reference_cases("kernels.json", "conv", "conv_bias_act")

    def run(case, x, w, other):
        options = {name: case[name] for name in OPTIONS}
        if case["op"] == "conv":
            return three_passes(x, w, other, **options)
        return [ops.conv_bias_act(x, w, other, getattr(ops, case["activation"]), **options)]

    arrays = [[jnp.asarray(c[n], dtype) for n in ("x", "w", "dy", "b") if n in c] for c in cases]
    results = jax.jit(lambda arrays: [run(c, *a) for c, a in zip(cases, arrays, strict=True)])(
        arrays
    )
    for case, outputs in zip(cases, results, strict=True):
        for name, output in zip(("y", "dx", "dw"), outputs, strict=False):
            assert output.dtype == dtype
            assert_close(output, case[name], tolerance)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize(("x_shape", "outputs"), [((16, 32, 32, 16), 16), ((4, 6, 6, 512), 200)])
def test_long_sums_stay_accurate(algorithm, x_shape, outputs):
    x, w = np.abs(normal(*x_shape)), normal(3, 3, x_shape[-1], outputs)
    dy = normal(*x_shape[:-1], outputs)
    results = jax.jit(functools.partial(three_passes, padding=1, algorithm=algorithm))(x, w, dy)
    expected = by_definition(x, w, dy, (1, 1), [(1, 1)] * 2, (1, 1), 1, False)
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dilation", "groups"),
    [
        ((2, 9, 10, 24), (3, 3, 4, 18), (1, 1), 6),
        ((2, 9, 10, 32), (3, 3, 8, 32), (1, 1), 4),
        ((2, 22, 23, 64), (3, 3, 64, 70), (2, 3), 1),
        ((1, 5, 16, 15, 64), (2, 3, 3, 64, 64), (2, 2, 2), 1),
    ],
)
def test_small_groups_and_dilations_reach_winograd(x_shape, w_shape, dilation, groups):
    padding = [(d, d - 1) for d in dilation]
    options = dict(
        zip(OPTIONS, ([1] * len(dilation), padding, dilation, groups, True), strict=True)
    )
    x, w = normal(*x_shape), normal(*w_shape)
    dy = normal(*jax.eval_shape(functools.partial(ops.conv, **options), x, w).shape)
    lowered = jax.jit(functools.partial(three_passes, **options)).lower(x, w, dy)
    assert kernels_in(lowered) == {"winograd_conv_y", "winograd_conv_dx", "winograd_conv_dw"}
    for ours, theirs in zip(
        lowered.compile()(x, w, dy), by_definition(x, w, dy, **options), strict=True
    ):
        assert_close(ours, theirs)


def test_a_nan_stays_within_one_mapped_convolution():
    xs, ws = normal(2, 2, 14, 14, 8), normal(2, 3, 3, 8, 8)
    xs[0] = np.nan
    assert_close(jax.vmap(ops.conv)(xs, ws)[1], ops.conv(xs[1], ws[1]))


@pytest.mark.parametrize("activation", [None, ops.relu, ops.tanh])
@pytest.mark.parametrize("outputs", [3, 17])
def test_fused_bias_and_activation(activation, outputs):
    def apart(x, w, b):
        return (activation or ops.identity)(ops.conv(x, w, padding=1, algorithm="xla") + b)

    fused = functools.partial(ops.conv_bias_act, activation=activation, padding=1)
    arrays = normal(3, 9, 8, 16), normal(3, 3, 16, outputs) / 12, normal(outputs)
    assert_matches_float64(fused, apart, *arrays)


def test_scales_and_the_side_input():
    x, w, b, z = normal(2, 5, 3), normal(2, 3, 4), normal(4), normal(2, 4, 4)
    plain = np.asarray(ops.conv(x, w))
    fused = ops.conv_bias_act(x, w, b, ops.relu, z=z, alpha=0.5, beta=-2)
    assert_close(fused, np.maximum(0.5 * plain - 2 * z + b, 0))
    for scaled, unscaled in zip(three_passes(x, w, z, alpha=3), three_passes(x, w, z), strict=True):
        assert_close(scaled, 3 * unscaled)
    assert_close(ops.conv_grad_bias(z, alpha=2, beta=3, into=b), 2 * z.sum((0, 1)) + 3 * b)
    assert_close(ops.conv_grad_bias(z, into=np.full(4, np.nan)), z.sum((0, 1)))


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_the_fused_relu_keeps_nan(algorithm, instruction_set):
    x = normal(1, 12, 12, 16)
    x[0, 1, 1, 3] = np.nan
    fused = functools.partial(ops.conv_bias_act, activation=ops.relu, algorithm=algorithm)
    y = np.asarray(jax.jit(fused)(x, normal(3, 3, 16, 19), normal(19)))
    assert np.isnan(y[0, :2, :2]).all()
    reach = 2 if algorithm == "direct" else 4
    assert np.isnan(y).sum() <= reach * reach * 19


def test_direct_is_exact_on_integers():
    x, w, dy = (np.round(4 * normal(*s)) for s in [(2, 9, 9, 20), (3, 3, 20, 20), (2, 7, 7, 20)])
    expected = by_definition(x, w, dy, (1, 1), [(0, 0)] * 2, (1, 1), 1, False)
    for ours, theirs in zip(three_passes(x, w, dy, algorithm="direct"), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("padding", "stride", "pair"),
    [("valid", 1, (0, 0)), ("same", 1, (1, 2)), ("same", 2, (1, 1)), ("causal", 1, (3, 0))],
)
def test_named_padding(padding, stride, pair):
    x, w = normal(1, 8, 2), normal(4, 2, 3)
    named, spelled = (ops.conv(x, w, stride=stride, padding=p) for p in (padding, [pair]))
    np.testing.assert_array_equal(named, spelled)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1, "output_padding": 1},
        {"stride": (3, 1), "dilation": 2, "groups": 2, "output_padding": (2, 1)},
        {"padding": (2, 0), "groups": 6},
    ],
)
def test_the_transpose_matches_pytorch(options):
    torch = pytest.importorskip("torch")
    groups = options.get("groups", 1)
    x, w = normal(2, 5, 4, 6), normal(3, 2, 6 // groups, 12)
    their_w = (
        w.reshape(3, 2, -1, groups, 12 // groups).transpose(3, 2, 4, 0, 1).reshape(6, -1, 3, 2)
    )
    their_x = torch.tensor(x).permute(0, 3, 1, 2)
    expected = torch.nn.functional.conv_transpose2d(their_x, torch.tensor(their_w), **options)
    assert_close(ops.conv_transpose(x, w, **options), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("kernel", [1, 2, 5])
def test_named_padding_of_the_transpose(kernel):
    x, w = normal(1, 6, 2), normal(kernel, 2, 3)
    whole = np.pad(ops.conv_transpose(x, w, stride=2), [(0, 0), (0, 1), (0, 0)])
    assert_close(ops.conv_transpose(x, w, stride=2, padding="causal"), whole[:, :12])
    cut = max(kernel - 2, 0) // 2
    assert_close(ops.conv_transpose(x, w, stride=2, padding="same"), whole[:, cut : cut + 12])


def test_an_empty_batch():
    fused = functools.partial(ops.conv_bias_act, activation=ops.relu)
    y, dx, dw, db = value_and_gradients(fused, normal(0, 5, 5, 2), normal(3, 3, 2, 4), normal(4))
    assert (y.shape, dx.shape) == ((0, 3, 3, 4), (0, 5, 5, 2))
    assert_close(dw, np.zeros((3, 3, 2, 4)))
    assert_close(db, np.zeros(4))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (2, 1)])
def test_vmap_of_every_pass(axes):
    f = functools.partial(value_and_gradients, functools.partial(ops.conv, padding=1, groups=2))
    xs, ws = normal(3, 2, 5, 5, 4), normal(3, 3, 3, 2, 6)
    given = [
        a[0] if axis is None else np.moveaxis(a, 0, axis)
        for a, axis in zip((xs, ws), axes, strict=True)
    ]
    results = jax.jit(jax.vmap(f, axes))(*given)
    expected = f(*(a[0 if axis is None else 2] for a, axis in zip((xs, ws), axes, strict=True)))
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours[2], theirs)


def test_a_scan_runs_the_same_kernels():
    def layer(x, w):
        return ops.conv(x, w, padding=1)

    def scanned(x, w):
        return jax.lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]

    x, w = normal(4, 12, 12, 16), normal(3, 3, 16, 16)
    program = jax.jit(functools.partial(value_and_gradients, scanned)).lower(x, w).compile()
    assert kernels_in(program) == {"winograd_conv_y", "winograd_conv_dx", "winograd_conv_dw"}
    np.testing.assert_array_equal(program(x, w)[0], layer(layer(x, w), w))


def test_a_search_is_timed_once():
    x, w = normal(2, 7, 7, 5), normal(3, 3, 5, 9)
    before = cpu_algorithms._fastest.cache_info().misses
    for factor in (1, 2):
        y = jax.jit(functools.partial(ops.conv, algorithm="search", alpha=factor))(x, w)
        assert_close(y, factor * ops.conv(x, w, algorithm="xla"))
    assert cpu_algorithms._fastest.cache_info().misses == before + 1


@pytest.mark.parametrize(
    ("x_shape", "options", "error", "message"),
    [
        ((1, 4, 8, 8), {}, ValueError, "looks channels-first"),
        ((8, 8, 4), {}, ValueError, "missing batch or channel axis"),
        ((1, 2, 8, 4), {}, ValueError, "does not fit"),
        ((1, 8, 8, 16), {"groups": 4}, ValueError, "4 groups do not divide"),
        ((1, 8, 8, 4), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((1, 8, 8, 4), {"stride": 1.5}, TypeError, "stride must be an int"),
        ((1, 8, 8, 4), {"padding": -1}, ValueError, "padding must be at least 0"),
        ((1, 8, 8, 4), {"padding": (1, 1, 2, 2)}, ValueError, "nested"),
        ((1, 8, 8, 4), {"padding": "full"}, ValueError, "'valid', 'same', 'causal'"),
        ((1, 8, 8, 4), {"algorithm": "fft"}, ValueError, "algorithm must be one of"),
        ((1, 8, 8, 4), {"algorithm": "winograd", "stride": 2}, ValueError, "serves only"),
    ],
)
def test_mistakes_are_named(x_shape, options, error, message):
    with pytest.raises(error, match=message):
        ops.conv(np.ones(x_shape), np.ones((3, 3, 4, 6)), **options)


def test_a_gradient_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"expected dy to have shape \(1, 6, 3\)"):
        ops.conv_grad_data(np.ones((1, 7, 3)), np.ones((3, 2, 3)), (1, 8, 2))

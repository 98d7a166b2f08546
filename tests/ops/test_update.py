import jax
import numpy as np
import pytest

from fluxlet.core.model.grads import Lookups
from fluxlet.ops.kernels.adam import AdamCoefficients, adam_update
from fluxlet.ops.kernels.cpu import library
from fluxlet.ops.kernels.distinct_rows import distinct_rows
from fluxlet.ops.kernels.elementwise import OPERATIONS, elementwise_update
from fluxlet.ops.kernels.in_place import MOST_WEIGHTS, Packed
from fluxlet.ops.kernels.norms import norms
from tests.ops.ways import WAYS, run
from tests.oracle import assert_close, normal

SHAPES = [(), (17,), (3, 5, 7), (400, 401)]


@pytest.mark.parametrize("way", WAYS)
def test_norms_match_float64_even_where_squares_overflow(way):
    arrays = [normal(*shape) * np.float32(scale) for shape in SHAPES for scale in (1, 1e30)]
    spoiled = [np.float32([1, bad, 1]) for bad in (np.inf, np.nan)]
    found = run(way, lambda a: norms(a, replicated=True), arrays + spoiled)
    expected = [np.sqrt(np.square(a, dtype=np.float64).sum()) for a in arrays + spoiled]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_adam_matches_float64_and_leaves_an_array_that_is_not_live(way):
    c = AdamCoefficients(1, 0.5, 0.75, 0.875, 0.25, 3, 0.125, 0.0625)
    table = np.float32([c, c._replace(live=0), c, c])
    gradients = [normal(*shape) for shape in SHAPES]
    gradients[1][3] = np.nan
    old = [[np.abs(normal(*shape, seed=k)) for k in (1, 2, 3)] for shape in SHAPES]

    def update(table, gradients, old):
        """The third weight's second moment lies in a pack, between two other numbers."""
        pack = jax.numpy.pad(old[2][2].ravel(), 1)
        given = Packed([*old[:2], [*old[2][:2], 1], old[3]], pack)
        new, pack = adam_update(table, gradients, given, replicated=True)
        new[2][2] = pack[1:-1].reshape(SHAPES[2])
        return new

    new = run(way, update, table, gradients, old)
    np.testing.assert_array_equal(new[1], old[1])
    for i in (0, 2, 3):
        g, (x, m, v) = 0.5 * np.float64(gradients[i]), np.float64(old[i])
        m, v = 0.75 * m + 0.25 * g, 0.875 * v + 0.125 * g**2
        assert_close(new[i], [x - 0.25 * m / (np.sqrt(3 * v) + 0.125) - x / 16, m, v], 1e-6)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rows", [5, 3000])
def test_distinct_rows_add_up_repeats_and_drop_strays(way, rows):
    indices, values = np.int32([4, -1, 0, 4, rows, 2, rows - 1, 4, 2**30]), normal(9, 3, 3)
    found = run(
        way, lambda *a: tuple(distinct_rows(Lookups(*a), rows, replicated=True)), indices, values
    )
    distinct = sorted({0, 2, 4, rows - 1})
    padding = min(rows, 9) - len(distinct)
    assert found[0].tolist() == distinct + [rows] * padding
    assert_close(found[1], [values[indices == i].sum(0) for i in distinct + [-2] * padding], 1e-6)


def test_each_operation_treats_every_kind_of_number_as_xla_does():
    numbers = np.float32([0, -0.0, 1, -2.5, 3, np.inf, -np.inf, np.nan])
    a, b, c = (grid.ravel() for grid in np.meshgrid(numbers, numbers, numbers))
    instructions = tuple((name, 4 + k, 1, 2, 3) for k, name in enumerate(OPERATIONS))

    def update(table, a, old):
        return elementwise_update(table, [a, a], Packed([old, old]), instructions, replicated=True)[
            0
        ]

    old = [b, c, *[a] * len(OPERATIONS)]
    native, portable = (run(way, update, np.float32([[1], [0]]), a, old) for way in WAYS)
    np.testing.assert_allclose(native[0], portable[0], rtol=2e-7)
    np.testing.assert_array_equal([native[1], portable[1]], [old, old])


def test_many_weights_are_updated_in_groups_that_share_a_pack():
    count = 2 * MOST_WEIGHTS + 1
    table, gradients = np.abs(normal(count, 2)), normal(count, 3)
    weights, state = normal(2, count, 3)
    formula = ("add_product", 4, 4, 1, 2), ("sub", 3, 3, 4, 0)

    @jax.jit
    def update(table, gradients, weights, pack):
        # The last group keeps nothing in the pack.
        places = [*range(0, 3 * count - 3, 3), pack[-3:]]
        old = Packed(list(zip(weights, places, strict=True)), pack)
        new = elementwise_update(table, gradients, old, formula, replicated=True)
        return [weight for weight, _ in new.arrays], new.pack[:-3]

    arguments = table, list(gradients), list(weights), state.ravel()
    program = update.lower(*arguments).compile()
    new_weights, new_pack = program(*arguments)
    expected = state + table[:, 1:] * gradients
    assert_close(new_pack, expected[:-1].ravel())
    assert_close(new_weights, weights - expected)
    calls = program.as_text().count('kernel = "elementwise_update"')
    assert calls == (3 if library.status().isa else 0)

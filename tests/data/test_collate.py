from dataclasses import dataclass

import jax
import numpy as np
import pytest

from fluxlet.data import DataLoader


def batch_of(observations, **options):
    return next(iter(DataLoader(observations, len(observations), **options)))


@pytest.mark.parametrize(
    ("observations", "expected"),
    [
        ([1, 2], np.array([1, 2], np.int32)),
        ([1, 2.5], np.array([1, 2.5], np.float32)),
        ([True, False], np.array([True, False])),
        ([[[1], [2]], [[3], [4]]], np.array([[[1], [2]], [[3], [4]]], np.int32)),
        ([np.float64(0.1)], np.array([0.1])),
        ([np.ones(2, np.uint8)], np.ones((1, 2), np.uint8)),
        (np.array([1, 2], ">i2"), np.array([1, 2], np.int16)),
        (np.array([2**31 - 1, -(2**31)]), np.array([2**31 - 1, -(2**31)], np.int32)),
        (np.array([2**32 - 1], np.uint64), np.array([2**32 - 1], np.uint32)),
    ],
)
def test_numbers_are_stacked_in_a_dtype_that_jax_keeps(observations, expected):
    np.testing.assert_array_equal(batch_of(observations), expected, strict=True)


def test_records_are_stacked_field_by_field():
    @dataclass(frozen=True)
    class Sample:
        pair: list
        name: str

    batch = batch_of([Sample([np.ones(2), 0], "a"), Sample([np.ones(2), 1], "b")])
    image, label = batch.pair
    assert (image.shape, label.tolist(), batch.name) == ((2, 2), [0, 1], ["a", "b"])


def test_dict_fields_are_matched_by_name():
    batch = batch_of([{"x": 1, "y": 2}, {"y": 4, "x": 3}])
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([1, 3], [2, 4])


def test_pictures_become_arrays():
    image = pytest.importorskip("PIL.Image").new("RGB", (3, 2), (1, 2, 3))
    np.testing.assert_array_equal(batch_of([image] * 4), np.tile([1, 2, 3], (4, 2, 3, 1)))


@pytest.mark.parametrize("reader", [{"prefetch": 0}, {"workers": 2}])
@pytest.mark.parametrize(
    "observations",
    [
        np.array([0, 2**31]),
        np.array([-(2**31) - 1]),
        np.array([2**32], np.uint64),
        np.array([2**31], ">i8"),
        [2**31],
        [2**70],
        [-1, 2**63],
        [{"id": np.array([1, 2**40])}],
    ],
)
def test_an_integer_too_wide_for_jax_is_an_error_and_never_wraps(observations, reader):
    with pytest.raises(ValueError, match=r"does not fit in u?int32|no numeric dtype"):
        batch_of(observations, **reader)


def test_what_collate_returns_is_checked_too():
    with pytest.raises(ValueError, match="4294967296 does not fit"):
        batch_of([1], collate=lambda items: [np.array(items) << 32])


def test_wide_integers_are_kept_when_jax_computes_in_them():
    with jax.enable_x64():
        assert batch_of([2**40], workers=1).tolist() == [2**40]


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ([{"ids": [1]}, {"ids": [1, 2]}], r"observation\['ids'\] has shape \(1,\).*collate"),
        ([{"x": 1}, {"x": 1, "y": 2}], r"fields \['x'\], another \['x', 'y'\]"),
        ([(1, 2), (1,)], "fields"),
        ([(1, 2), (1, None)], r"observation\[1\] is None"),
        ([np.float32(1), "2"], "observation is '2'"),
        (np.array([[0.5, True]], object), "dtype=object.*Convert it"),
    ],
)
def test_observations_that_do_not_stack_are_named(observations, message):
    with pytest.raises(ValueError, match=message):
        batch_of(observations)


@pytest.mark.parametrize(
    "texts",
    [
        [["a", "b"], ["c", "d"]],
        [[], ["a"], ["b", "c"]],
        [[["a"], ["b", "c"]], [["d"], []]],
        [None, "a"],
        [np.nan, "a"],
    ],
)
def test_text_stays_a_list_with_one_item_for_each_observation(texts):
    assert batch_of(texts) == texts
    assert batch_of([{"tokens": text, "y": 0} for text in texts])["tokens"] == texts

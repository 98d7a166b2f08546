import pickle
from collections import namedtuple

import numpy as np
import pytest

from fluxlet import data
from fluxlet.data import DataLoader, pad
from fluxlet.data.loader import read_parts

Pair = namedtuple("Pair", "source target")


@pytest.mark.parametrize("seed", range(3))
def test_ragged_fields_keep_their_values_and_take_few_lengths(seed):
    random = np.random.default_rng(seed)
    examples = [
        {"ids": random.integers(1, 9, n).tolist(), "frames": np.ones((n, 3)), "hot": [0, 1, 0]}
        | {"index": index, "text": "a" * n}
        for index, n in enumerate(random.integers(0, 100, 60))
    ]
    lengths = set()
    for batch in DataLoader(examples, 1 + seed, collate=pad({"ids": -100})):
        lengths.add(length := batch["ids"].shape[1])
        assert (batch["ids"].dtype, batch["hot"].shape[1:]) == (np.int32, (3,))
        assert length < max(9, 2 * max(map(len, batch["text"])))
        for row, index in enumerate(batch["index"]):
            ids = examples[index]["ids"]
            assert batch["ids"][row].tolist() == ids + [-100] * (length - len(ids))
            expected = np.pad(examples[index]["frames"], [(0, length - len(ids)), (0, 0)])
            np.testing.assert_array_equal(batch["frames"][row], expected, strict=True)
    assert lengths <= {8, 16, 32, 64, 128}


@pytest.mark.parametrize(
    ("longest", "multiple", "length"),
    [(2, None, 8), (8, None, 8), (9, None, 16), (512, None, 512), (5, 1, 5), (6, 3, 6), (7, 3, 9)],
)
def test_the_length_is_rounded_up(longest, multiple, length):
    assert pad(multiple=multiple)([[1], [1] * longest]).shape == (2, length)


@pytest.mark.parametrize(
    ("record", "value", "expected"),
    [
        (lambda a: (a, a), 7, (7, 7)),
        (lambda a: (a, a), (7,), (7, 0)),
        (lambda a: [np.array(a), np.array(a)], (7, 8), (7, 8)),
        (lambda a: Pair(a, a), {"target": 8}, (0, 8)),
    ],
)
def test_each_field_gets_its_own_value(record, value, expected):
    batch = pickle.loads(pickle.dumps(pad(value)))([record([1]), record([1, 2])])
    assert tuple(part[0, -1] for part in batch) == expected


def test_a_value_covers_the_fields_below_it():
    examples = [{"in": (ids, ids), "out": {"a": ids, "b": ids}} for ids in ([1], [1, 2])]
    batch = pad({"in": 7, "out": {"b": 8}})(examples)
    assert [part[0, -1] for part in (*batch["in"], *batch["out"].values())] == [7, 7, 0, 8]


def test_every_ragged_axis_is_padded_and_dtypes_are_those_of_stacking():
    images, scores = pad(multiple=2)(
        [(np.ones((1, 3, 3), np.uint8), [1]), (np.ones((2, 1, 3), np.uint8), [0.5, 1])]
    )
    assert (images.shape, images.dtype, images.sum()) == ((2, 2, 4, 3), np.uint8, 15)
    np.testing.assert_array_equal(scores, np.float32([[1, 0], [0.5, 1]]), strict=True)


def test_parts_of_a_batch_are_padded_like_the_whole():
    def cropped(n):
        return {"ids": [n] * int(data.batch_rng().integers(1, n + 1)), "text": str(n)}

    def loader():
        return DataLoader(data.map_obs(cropped, [1, 2, 40, 90]), 4, collate=pad(), seed=0)

    (whole,) = loader()
    for rows in (slice(0, 2), slice(2, 4)):
        ((size, part),) = read_parts(loader(), lambda size, rows=rows: rows)
        assert (size, part["text"]) == (4, whole["text"][rows])
        np.testing.assert_array_equal(part["ids"], whole["ids"][rows])


@pytest.mark.parametrize(
    ("value", "observations", "message"),
    [
        ({"label": -1}, [{"labels": [1]}], r"observation\['label'\].*\['labels'\]"),
        ((0, 1), [[1, 2], [3]], r"value for observation\[0\]"),
        (-100, [np.ones(1, np.uint8), np.ones(2, np.uint8)], "-100, which its dtype uint8"),
        (2, [{"mask": [True]}, {"mask": [True] * 2}], r"\['mask'\] with 2"),
        (np.nan, [[1], [1, 2]], "with nan"),
        (0, [np.ones(2), np.ones((2, 2))], "same number of axes"),
    ],
)
def test_what_cannot_be_padded_is_named(value, observations, message):
    with pytest.raises(ValueError, match=message):
        pad(value)(observations)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="got a NoneType"):
        pad({"ids": None})
    with pytest.raises(ValueError, match="multiple"):
        pad(multiple=0)
    with pytest.raises(TypeError, match=r"data\.pad\(\)"):
        DataLoader([[1]], collate=pad)

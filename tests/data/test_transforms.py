import numpy as np
import pytest

from fluxlet import data


def values(part):
    return [int(value) for value in part]


def test_map_obs_is_lazy_and_indexes_like_a_sequence():
    calls = []
    mapped = data.map_obs(lambda x: calls.append(x) or 10 * x, range(5))
    tail = mapped[3:]
    assert (len(mapped), len(tail), calls) == (5, 2, [])
    assert (mapped[-1], list(tail), calls) == (40, [30, 40], [4, 3, 4])
    with pytest.raises(IndexError, match="no observation 5"):
        mapped[5]


def test_a_batched_map_sees_whole_batches():
    sizes = []

    def scale(batch):
        sizes.append(len(batch[0]))
        return {"x": batch[0] / 2, "y": batch[1]}

    mapped = data.map_obs(scale, (np.arange(5), np.arange(5)), batched=True)
    assert [batch["x"].tolist() for batch in data.DataLoader(mapped, 3)] == [[0, 0.5, 1], [1.5, 2]]
    assert sizes == [3, 2]
    assert mapped[3] == {"x": 1.5, "y": 3}


def test_map_obs_names_swapped_arguments():
    with pytest.raises(TypeError, match="function first"):
        data.map_obs(np.ones(3), abs)


@pytest.mark.parametrize("source", [np.arange(10), list(range(10)), range(10)])
@pytest.mark.parametrize(
    ("at", "sizes"),
    [(0.8, [8, 2]), (3, [3, 7]), ((0.7, 0.1), [7, 1, 2]), ((0.25, 0.25), [2, 3, 5])],
)
def test_split_obs_cuts_in_order(source, at, sizes):
    parts = data.split_obs(source, at)
    assert [len(part) for part in parts] == sizes
    assert [value for part in parts for value in values(part)] == list(range(10))


def test_a_shuffled_split_keeps_rows_together_and_repeats():
    source = {"x": np.arange(20), "y": range(20)}
    train, test = data.split_obs(source, shuffle=True, seed=1)
    assert isinstance(train["x"], np.ndarray)
    assert (values(train["x"]), values(test["x"])) == (values(train["y"]), values(test["y"]))
    assert sorted(values(train["x"]) + values(test["x"])) == list(range(20))
    assert values(test["x"]) != [16, 17, 18, 19]
    assert values(data.split_obs(source, shuffle=True, seed=1)[1]["x"]) == values(test["x"])


@pytest.mark.parametrize("at", [0, 10, 11, 0.01, 1.0, -0.5, float("nan"), (0.8, 0.2), (5, -1), ()])
def test_a_split_never_leaves_a_part_empty(at):
    with pytest.raises(ValueError, match="`at`"):
        data.split_obs(np.arange(10), at)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("k", [2, 3, 11])
def test_kfolds_holds_out_each_observation_once(k, shuffle):
    held_out = []
    for (x, y), (x_held, y_held) in data.kfolds((np.arange(11), range(11)), k, shuffle=shuffle):
        assert (values(x), values(x_held)) == (values(y), values(y_held))
        assert sorted(values(x) + values(x_held)) == list(range(11))
        assert len(x_held) in (11 // k, 11 // k + 1)
        held_out += values(x_held)
    assert sorted(held_out) == list(range(11))
    assert (held_out != sorted(held_out)) == shuffle


@pytest.mark.parametrize("k", [1, 4])
def test_kfolds_refuses_an_impossible_count_at_once(k):
    with pytest.raises(ValueError, match=str(k)):
        data.kfolds(np.arange(3), k)


def test_an_array_over_bytes_in_memory_splits_into_arrays():
    train, _ = data.split_obs(np.frombuffer(bytearray(range(10)), np.uint8), shuffle=True)
    assert isinstance(train, np.ndarray)

import json
import pickle
import threading
import tracemalloc
from collections import namedtuple
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data
from fluxlet.data import DataLoader
from fluxlet.data.loader import read_parts
from tests.data.reading import READERS, epoch

PATIENCE = 30


class Squares:
    """A PyTorch-style data set that notes what was read, and by which thread."""

    def __init__(self, length, on_read=lambda index: None):
        self.length, self.on_read = length, on_read
        self.read, self.threads = [], set()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int
        self.read.append(index)
        self.threads.add(threading.current_thread())
        self.on_read(index)
        return index, float(index**2)


def augmented(length):
    return data.map_obs(lambda i: i + data.batch_rng().random(), np.arange(length))


@pytest.mark.parametrize("seed", range(20))
def test_an_epoch_holds_each_observation_once_with_its_label(seed):
    rng = np.random.default_rng(seed)
    length, size = rng.integers(1, 40), rng.integers(1, 12)
    x = np.arange(length)
    loader = DataLoader((x, -x), size, shuffle=seed % 2, **READERS[seed % 3])
    xs, ys = zip(*loader, strict=True)
    assert len(xs) == len(loader) == -(-length // size)
    assert all(len(batch) == size for batch in xs[:-1])
    seen = np.concatenate(xs)
    np.testing.assert_array_equal(np.concatenate(ys), -seen)
    np.testing.assert_array_equal(np.sort(seen) if loader.shuffle else seen, x)


def test_the_partial_batch_can_be_dropped():
    loader = DataLoader(np.arange(5), 2, partial=False)
    assert (len(loader), epoch(loader)) == (2, [[0, 1], [2, 3]])
    assert repr(loader) == "DataLoader(<5 observations>, batch_size=2, partial=False)"


def test_batches_have_the_structure_of_the_data():
    Pair = namedtuple("Pair", "x y")
    nested = {"z": Pair(np.ones((4, 3), np.float16), jnp.arange(4)), "a": list("abcd")}
    batch = next(iter(DataLoader(nested, 2)))
    assert list(batch) == ["z", "a"]
    assert (batch["z"].x.shape, batch["z"].x.dtype) == ((2, 3), np.float16)
    assert isinstance(batch["z"].y, jax.Array)
    assert (batch["z"].y.tolist(), batch["a"]) == ([0, 1], ["a", "b"])


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: data.map_obs(lambda r: r.__imul__(2), x)])
def test_writing_to_a_batch_leaves_the_data_alone(wrap):
    x = np.ones((4, 2), np.float32)
    for batch in DataLoader(wrap(x), 2):
        batch /= 255
    assert (x == 1).all()


def test_shuffling_changes_each_epoch_and_repeats_by_seed():
    def epochs(**options):
        loader = DataLoader(np.arange(30), 30, shuffle=True, **options)
        return epoch(loader) + epoch(loader)

    first, second = epochs(seed=1)
    assert first != second
    assert epochs(seed=1) == [first, second]
    assert first not in epochs(seed=2)
    assert second not in epochs(seed=2)
    fl.seed(5)
    unseeded = epochs(), epochs()
    assert unseeded[0] != unseeded[1]
    fl.seed(5)
    assert (epochs(), epochs()) == unseeded


def test_leaving_an_epoch_early_starts_a_new_one():
    broken, whole = (DataLoader(np.arange(20), 4, shuffle=True, seed=0) for _ in range(2))
    next(iter(broken))
    epoch(whole)
    assert epoch(broken) == epoch(whole)


def test_augmentation_differs_by_observation_and_epoch_but_not_by_reader():
    loaders = [DataLoader(augmented(12), 3, seed=0, **reader) for reader in READERS]
    runs = [epoch(loader) + epoch(loader) for loader in loaders]
    assert runs[0] == runs[1] == runs[2]
    assert len(set((np.ravel(runs[0]) % 1).round(9))) == 24


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("consumed", range(1, 9))
def test_a_new_loader_resumes_after_the_batches_consumed(reader, consumed):
    def batches(loader):
        while True:
            yield from (batch.tolist() for batch in loader)

    def make(seed):
        return DataLoader(augmented(10), 3, shuffle=True, seed=seed, **reader)

    first, second = make(seed=1), make(seed=2)
    running = batches(first)
    before = list(islice(running, consumed))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    after = list(islice(batches(second), 12 - consumed))
    assert before + after == list(islice(batches(make(seed=1)), 12))


def test_a_state_knows_whether_its_epoch_was_finished():
    loader = DataLoader(np.arange(4), 2)
    at_last_batch = [loader.state_dict() for _ in loader][-1]
    after_the_loop = loader.state_dict()
    loader.load_state_dict(at_last_batch)
    assert (epoch(loader), loader.state_dict()) == ([], after_the_loop)
    loader.load_state_dict(after_the_loop)
    assert epoch(loader) == [[0, 1], [2, 3]]


def test_another_pass_inside_an_epoch_does_not_lose_the_position():
    loader, resumed = (DataLoader(np.arange(12), 2, shuffle=True) for _ in range(2))
    running = iter(loader)
    next(running)
    epoch(loader)
    next(running)
    resumed.load_state_dict(loader.state_dict())
    assert epoch(resumed) + epoch(resumed) == epoch(running) + epoch(loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 3}, "batch_size was 3 and is now 2"),
        ({"num_observations": 9}, "num_observations was 9"),
        ({"shuffle": True}, "shuffle was True"),
        ({"batch": 4}, "batch 4, of only 3"),
        ({"epoch": -1}, "epoch must be at least 0"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    loader = DataLoader(np.arange(6), 2)
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(before | {"seed": 7} | change)
    with pytest.raises(ValueError, match="lacks"):
        loader.load_state_dict({"seed": 7})
    assert loader.state_dict() == before


def test_a_pickled_loader_goes_on_alike():
    loader = DataLoader(np.arange(9), 2, shuffle=True)
    epoch(loader)
    assert epoch(pickle.loads(pickle.dumps(loader))) == epoch(loader)


def test_each_part_reads_only_its_rows_of_each_batch():
    whole = [x.tolist() for x, _ in DataLoader(Squares(10), 4, shuffle=True, seed=3)]
    for rank in range(2):
        dataset = Squares(10)
        loader = DataLoader(dataset, 4, shuffle=True, seed=3)
        parts = list(read_parts(loader, lambda size, rank=rank: slice(rank, size, 2)))
        expected = [batch[rank::2] for batch in whole]
        assert [size for size, _ in parts] == [4, 4, 2]
        assert [x.tolist() for _, (x, _) in parts] == expected
        assert dataset.read == np.concatenate(expected).tolist()


def test_parts_are_augmented_independently():
    def noise(rows):
        [(_, part)] = read_parts(DataLoader(augmented(2), 2, seed=0), lambda size: rows)
        return part[0] % 1

    assert noise(slice(0, 1)) != pytest.approx(noise(slice(1, 2)))


def test_prefetch_reads_ahead_in_the_background_but_no_further():
    reached = threading.Event()
    dataset = Squares(100, lambda index: index == 2 and reached.set())
    running = iter(DataLoader(dataset, prefetch=2))
    next(running)
    assert reached.wait(PATIENCE)
    running.close()
    assert dataset.read == [0, 1, 2]
    [thread] = dataset.threads
    assert not thread.is_alive()


def test_without_prefetch_the_caller_reads():
    dataset = Squares(4)
    next(iter(DataLoader(dataset, prefetch=0)))
    assert (dataset.read, dataset.threads) == ([0], {threading.current_thread()})


def test_workers_read_at_the_same_time_and_deliver_in_order():
    together = threading.Barrier(3, timeout=PATIENCE)
    loader = DataLoader(Squares(6, lambda index: together.wait()), workers=3)
    assert [int(x[0]) for x, _ in loader] == list(range(6))


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_exception_while_reading_reaches_the_caller_in_its_turn(reader, raised, seen):
    def fail(index):
        if index == 5:
            raise raised("broken file")

    dataset = Squares(20, fail)
    running = iter(DataLoader(dataset, 2, **reader))
    assert [x.tolist() for x, _ in islice(running, 2)] == [[0, 1], [2, 3]]
    with pytest.raises(seen) as caught:
        next(running)
    original = caught.value.__cause__ or caught.value
    assert original.__notes__ == ["DataLoader was reading batch 2: observations [4, 5]."]
    assert not any(t.is_alive() for t in dataset.threads - {threading.current_thread()})


def test_collate_gets_a_list_of_observations():
    def pad(pairs):
        width = max(len(tokens) for tokens, _ in pairs)
        return np.array([tokens + [0] * (width - len(tokens)) for tokens, _ in pairs])

    loader = DataLoader(([[1], [2, 3], [4]], np.zeros(3)), 2, collate=pad)
    assert epoch(loader) == [[[1, 0], [2, 3]], [[4]]]


def test_a_memory_mapped_array_is_read_only_where_a_batch_needs_it(tmp_path):
    shape = (1 << 12, 1 << 16)  # A sparse file of 1 GiB.
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, shape).flush()
    strided = np.load(tmp_path / "x.npy", mmap_mode="r")[:, ::2]
    tracemalloc.start()
    try:
        train, _ = data.split_obs((strided, np.arange(shape[0])), shuffle=True, seed=0)
        x, y = next(iter(DataLoader(train, 4, shuffle=True, seed=0)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (type(x), x.shape, y.shape) == (np.ndarray, (4, 1 << 15), (4,))
    assert peak < 8 * x.nbytes


def test_a_moved_loader_moves_each_batch_and_shares_the_epoch():
    device = jax.devices()[1]
    loader, twin = (DataLoader(Squares(6), 4, shuffle=True, seed=0) for _ in range(2))
    for _ in range(2):
        moved = fl.to_device(loader, device)
        assert isinstance(moved, DataLoader)
        for (x, y), (expected, _) in zip(moved, twin, strict=True):
            assert x.devices() == y.devices() == {device}
            np.testing.assert_array_equal(x, expected)
    assert isinstance(next(iter(loader))[0], np.ndarray)


def test_pytorch_data_sets_and_tensors():
    torch = pytest.importorskip("torch")
    x, y = torch.arange(10.0, requires_grad=True).reshape(5, 2), torch.arange(5)
    dataset = torch.utils.data.TensorDataset(x, y, x.bfloat16())
    for source in (dataset, dataset.tensors, torch.utils.data.Subset(dataset, range(5))):
        expected = torch.utils.data.DataLoader(dataset, batch_size=2)
        for ours, theirs in zip(DataLoader(source, 2), expected, strict=True):
            assert [a.dtype for a in ours] == [np.float32, np.int32, jnp.bfloat16]
            assert [a.tolist() for a in ours] == [a.tolist() for a in theirs]


def test_a_data_set_that_reads_many_at_once_is_asked_once_a_batch():
    class Table(Squares):
        def __getitems__(self, indices):
            self.read.append(indices)
            return [{"ids": [i, i + 1]} for i in indices]

    table = Table(3)
    assert [b["ids"].tolist() for b in DataLoader(table, 2)] == [[[0, 1], [1, 2]], [[2, 3]]]
    assert table.read == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ((np.ones(3), np.ones(4)), {}, ValueError, r"data\[0\] has 3, data\[1\] has 4"),
        ({"a": ([1], [1, 2])}, {}, ValueError, r"data\['a'\]\[1\] has 2"),
        (np.ones((0, 3)), {}, ValueError, "empty"),
        ((), {}, ValueError, "empty"),
        ([], {}, ValueError, "empty"),
        (np.array(1.0), {}, ValueError, "scalar"),
        (np.ones(3), {"batch_size": 4, "partial": False}, ValueError, "do not fill a batch of 4"),
        (np.ones(3), {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        (np.ones(3), {"batch_size": 2.0}, TypeError, "batch_size must be an integer"),
        (np.ones(3), {"batch_size": np.ones(3)}, TypeError, "batch_size must be an integer"),
        (np.ones(3), {"workers": -1}, ValueError, "workers"),
        (np.ones(3), {"seed": -1}, ValueError, "seed"),
        (np.ones(3), {"collate": True}, TypeError, "collate"),
        ("images.npy", {}, TypeError, "got str"),
        (DataLoader([1]), {}, TypeError, "Trainer.fit"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, error, message):
    with pytest.raises(error, match=message):
        DataLoader(source, **options)

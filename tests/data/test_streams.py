import json
import pickle
import threading
import weakref
from itertools import count, islice

import jax
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data
from fluxlet.data import DataLoader
from fluxlet.data.loader import read_parts
from tests.data.reading import READERS, epoch


class Numbers:
    """Endless without a length. It counts the observations that it has given."""

    def __init__(self, length=None):
        self.length, self.given = length, 0

    def __iter__(self):
        for number in islice(count(), self.length):
            self.given += 1
            yield number


def noisy(length=None):
    """Random both in the stream and in what is mapped over it."""

    def rows():
        for number in islice(count(), length):
            yield number + data.batch_rng().random() / 2

    return rows


def jittered(stream):
    return data.map_obs(lambda x: x + data.batch_rng().random() / 2, stream)


def take(loader, batches):
    return epoch(islice(loader, batches))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("seed", range(24))
def test_an_epoch_holds_each_observation_once(seed):
    rng = np.random.default_rng(seed)
    length, size, buffer = rng.integers(1, 60), rng.integers(1, 9), rng.integers(1, 30)
    options = {"shuffle": seed % 2, "bucket_by": (lambda x: x % 5) if seed % 4 > 1 else None}
    loader = DataLoader(Numbers(length), size, buffer_size=buffer, **options, **READERS[seed % 3])
    for _ in range(2):
        batches = epoch(loader)
        assert all(len(batch) == size for batch in batches[:-1])
        seen = np.concatenate(batches)
        np.testing.assert_array_equal(np.sort(seen) if seed % 4 else seen, np.arange(length))


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"bucket_by": float}])
def test_the_partial_batch_can_be_dropped(options):
    assert np.shape(epoch(DataLoader(Numbers(7), 3, partial=False, **options))) == (2, 3)


def test_a_shuffle_reaches_as_far_as_its_buffer_and_changes_by_seed_and_epoch():
    def orders(seed):
        loader = DataLoader(Numbers(400), 400, shuffle=True, buffer_size=50, seed=seed)
        return epoch(loader) + epoch(loader)

    first, second = orders(1)
    assert 40 < (first - np.arange(400)).max() < 50
    assert first != second
    assert orders(1) == [first, second] != orders(2)


def test_every_order_of_a_short_stream_is_as_likely():
    loader = DataLoader(Numbers(3), 3, shuffle=True, prefetch=0, seed=0)
    _, counts = np.unique([epoch(loader)[0] for _ in range(600)], axis=0, return_counts=True)
    assert len(counts) == 6
    assert counts.min() > 70


def test_an_endless_stream_holds_only_its_buffer_and_the_batches_ahead():
    alive = weakref.WeakValueDictionary()

    def rows():
        for number in count():
            alive[number] = row = np.zeros(2)
            yield row

    loader = DataLoader(rows, 4, shuffle=True, buffer_size=20)
    assert max(len(alive) for _ in islice(loader, 200)) <= 20 + 6 * 4
    assert (repr(loader), bool(loader)) == (
        "DataLoader(<stream>, batch_size=4, shuffle=True)",
        True,
    )
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("consumed", [1, 3, 4, 5, 8])
@pytest.mark.parametrize("bucket_by", [None, lambda x: x % 3])
def test_a_new_loader_resumes_exactly(reader, consumed, bucket_by):
    def batches(loader):
        while True:
            yield from loader

    def make(seed, **reader):
        options = {"shuffle": True, "buffer_size": 6, "bucket_by": bucket_by, "seed": seed}
        return DataLoader(jittered(noisy(11)), 3, **options, **reader)

    first, second = make(1, **reader), make(2, **reader)
    before = take(batches(first), consumed)
    second.load_state_dict(saved(first))
    assert before + take(batches(second), 12 - consumed) == take(batches(make(1)), 12)


def test_resuming_maps_nothing_that_it_passes_over():
    first, mapped = DataLoader(Numbers(), 2), []
    take(first, 5)
    second = DataLoader(data.map_obs(lambda x: mapped.append(x) or x, Numbers()), 2, prefetch=0)
    second.load_state_dict(saved(first))
    assert take(second, 1) == [mapped] == [[10, 11]]


def test_a_loader_goes_on_from_its_own_state_without_reading_again():
    stream = Numbers()
    loader = DataLoader(stream, 2, prefetch=0)
    take(loader, 5)
    state = saved(loader)
    loader.load_state_dict(state)
    assert (take(loader, 3)[0], stream.given) == ([10, 11], 16)
    for again in (pickle.loads(pickle.dumps(loader)), loader):
        again.load_state_dict(state)
        assert take(again, 1) == [[10, 11]]
    assert take(loader, 1) == [[0, 1]]


@pytest.mark.parametrize("reader", READERS)
def test_passes_over_an_iterator_lose_nothing_and_resume(reader):
    def double(row):
        row["x"] *= 2
        return row["x"]

    def make():
        rows = data.map_obs(double, ({"x": x} for x in noisy()()))
        return DataLoader(rows, 2, shuffle=True, buffer_size=5, seed=0, **reader)

    whole, first, second = take(make(), 9), make(), make()
    assert take(first, 1) + take(first, 3) == whole[:4]
    second.load_state_dict(state := saved(first))
    assert take(second, 2) + take(second, 3) == whole[4:]
    with pytest.raises(ValueError, match="cannot go back"):
        second.load_state_dict(state)


def test_a_pass_that_another_has_overtaken_does_not_end_in_silence():
    loader = DataLoader(count(), prefetch=0)
    next(first := iter(loader))
    take(loader, 3)
    with pytest.raises(RuntimeError, match="later pass"):
        next(first)


def test_a_stream_that_has_changed_is_not_resumed_in_silence():
    first = DataLoader(Numbers(9), 2)
    take(first, 3)
    other, short = DataLoader(iter(range(1, 10)), 2), DataLoader(Numbers(3), 2)
    other.load_state_dict(saved(first))
    with pytest.warns(UserWarning, match="begins otherwise"):
        epoch(other)
    short.load_state_dict(saved(first))
    with pytest.raises(ValueError, match="at batch 3: its stream now ends after 2"):
        epoch(short)
    with pytest.raises(ValueError, match="buffer_size was 1000 and is now 7"):
        DataLoader(Numbers(9), 2, buffer_size=7).load_state_dict(saved(first))
    with pytest.raises(ValueError, match="stream"):
        DataLoader(np.arange(9), 2).load_state_dict(saved(first))


def test_each_process_maps_only_its_rows_of_the_same_batches():
    options = {"shuffle": True, "buffer_size": 4, "seed": 3}
    whole = epoch(DataLoader(Numbers(10), 4, **options))
    for rank in range(2):
        mapped = []
        stream = data.map_obs(lambda x, mapped=mapped: mapped.append(x) or x, Numbers(10))
        parts = read_parts(DataLoader(stream, 4, **options), lambda n, r=rank: slice(r, n, 2))
        expected = [(len(batch), batch[rank::2]) for batch in whole]
        assert [(size, part.tolist()) for size, part in parts] == expected
        assert mapped == [x for _, part in expected for x in part]


def test_buckets_of_a_stream_are_padded_even_where_their_lengths_agree():
    rows = data.map_obs(lambda n: [1] * (3, 11)[n % 2], Numbers(12))
    loader = DataLoader(rows, 3, collate=data.pad(), bucket_by=len)
    assert [batch.shape for batch in loader] == [(3, 8), (3, 8), (3, 16), (3, 16)]


@pytest.mark.parametrize("reader", READERS)
def test_a_streams_exception_comes_in_its_turn_and_ends_the_threads(reader):
    def rows():
        yield from range(5)
        raise OSError("connection lost")

    threads, running = threading.active_count(), iter(DataLoader(rows, 2, **reader))
    assert take(running, 2) == [[0, 1], [2, 3]]
    with pytest.raises(OSError, match="connection lost") as caught:
        next(running)
    assert caught.value.__notes__ == ["DataLoader was reading batch 2 of its stream."]
    assert threading.active_count() <= threads


@pytest.mark.parametrize("row", [np.zeros(1), {}])
def test_a_stream_that_refills_one_observation_is_refused(row):
    def rows():
        for number in range(4):
            row[0] = number
            yield row

    with pytest.raises(ValueError, match="changed an observation"):
        epoch(DataLoader(rows, 2))
    assert epoch(DataLoader(iter([np.ones(1)] * 2), 2)) == [[[1], [1]]]


def test_an_epoch_is_never_empty_in_silence():
    once = DataLoader(iter(range(3)), 2)
    assert epoch(once) == [[0, 1], [2]]
    with pytest.raises(ValueError, match="used up"):
        epoch(once)
    with pytest.raises(ValueError, match="do not fill"):
        epoch(DataLoader(Numbers(3), 4, partial=False))
    with pytest.raises(ValueError, match="no batch"):
        epoch(DataLoader(Numbers(0), collate=data.pad()))


def test_a_mapped_stream_can_be_looped_over_batched_and_moved():
    assert list(data.map_obs(str, Numbers(2))) == ["0", "1"]
    loader = DataLoader(data.map_obs(lambda x: x - x.min(), Numbers(4), batched=True), 2)
    assert epoch(loader) == [[0, 1], [0, 1]]
    device = jax.devices()[1]
    assert [x.devices() for x in fl.to_device(loader, device)] == [{device}] * 2


def test_pytorchs_iterable_data_sets():
    torch = pytest.importorskip("torch")

    class Pairs(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.full((2,), float(n)), n) for n in range(5))

    class Counted(Pairs):
        def __len__(self):
            return 5

    class Indexed(Counted):
        def __getitem__(self, index):
            return -index

    for stream in (Pairs(), Counted(), Pairs() + Counted()):
        theirs = torch.utils.data.DataLoader(stream, 2)
        assert list(map(epoch, DataLoader(stream, 2))) == list(map(epoch, theirs))
    assert len(DataLoader(Counted(), 2)) == 3
    assert epoch(DataLoader(Indexed(), 5)) == [[0, -1, -2, -3, -4]]
    with pytest.raises(TypeError, match="ready batches"):
        DataLoader(theirs)


@pytest.mark.parametrize(
    "call",
    [
        lambda: DataLoader({"a", "b"}),
        lambda: DataLoader((Numbers(), Numbers())),
        lambda: data.split_obs(Numbers()),
    ],
)
def test_a_stream_is_refused_where_it_cannot_serve(call):
    with pytest.raises(TypeError, match="A stream can only"):
        call()

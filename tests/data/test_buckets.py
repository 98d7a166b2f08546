import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data, nn, optim
from fluxlet.data import DataLoader
from tests.data.reading import epoch

SIZES = np.random.default_rng(0).integers(1, 200, 403)


def bucketed(**options):
    options = {"shuffle": True, "seed": 0, "bucket_by": lambda index: SIZES[index]} | options
    return DataLoader(np.arange(len(SIZES)), 8, **options)


@pytest.mark.parametrize("seed", range(3))
def test_batches_are_of_like_sizes_and_new_in_each_epoch(seed):
    loader = bucketed(seed=seed)
    first, second = epoch(loader), epoch(loader)
    assert [len(batch) for batch in first] == [8] * 50 + [3]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(403))
    assert sum(SIZES[batch].max() * len(batch) for batch in first) < 1.1 * SIZES.sum()
    assert abs(np.corrcoef([SIZES[batch].max() for batch in first], range(51))[0, 1]) < 0.5
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 10


def test_dropping_the_partial_batch_spares_no_size():
    loader = bucketed(partial=False)
    assert len({index for _ in range(3) for batch in epoch(loader) for index in batch}) == 403


@pytest.mark.parametrize(("partial", "count"), [(True, 403), (False, 400)])
def test_without_shuffling_sizes_ascend(partial, count):
    order = np.concatenate(epoch(bucketed(shuffle=False, partial=partial)))
    assert order.tolist() == sorted(range(count), key=lambda index: SIZES[index])


def test_data_smaller_than_a_batch_make_one_batch():
    (batch,) = DataLoader([3, 1, 2], 8, shuffle=True, bucket_by=int)
    assert sorted(batch) == [1, 2, 3]


def test_each_observation_is_measured_once():
    measured = []
    loader = bucketed(bucket_by=lambda index: measured.append(index) or 1)
    for _ in range(2):
        epoch(fl.cpu(loader))
    assert measured == list(range(403))


@pytest.mark.parametrize(("was", "now"), [(None, int), (int, None), (int, lambda index: -index)])
def test_a_position_among_other_batches_is_refused(was, now):
    with pytest.raises(ValueError, match="cannot resume, because bucket_by"):
        bucketed(bucket_by=now).load_state_dict(bucketed(bucket_by=was).state_dict())


def test_bucket_by_must_be_a_function_that_gives_numbers():
    with pytest.raises(TypeError, match="bucket_by must be a function"):
        bucketed(bucket_by="ids")
    for size in ((1, 2), np.nan, "3"):
        with pytest.raises(ValueError, match="for observation 0"):
            epoch(bucketed(bucket_by=lambda _, size=size: size))


class Crash(fl.callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, metrics):
        if trainer.steps == self.step:
            raise InterruptedError


def test_a_run_on_padded_buckets_resumes_exactly(tmp_path):
    def example(n):
        return data.batch_rng().integers(1, 5, n + data.batch_rng().integers(2))

    def run(seed, crash=None, **options):
        source = data.map_obs(example, [*range(1, 15)] * 2)
        loader = DataLoader(source, 4, shuffle=True, collate=data.pad(), bucket_by=len, seed=seed)
        model = nn.Embedding(5, 2, init=nn.init.ones)
        trainer = fl.Trainer(model, lambda m, ids: (m(ids) ** 2).mean(), optim.Descent(0.3))
        trainer.fit(loader, 3, callbacks=[Crash(crash)], progress=False, **options)
        assert (trainer.steps, trainer.compilations) == (21, 2)
        return model.weight.value

    options = {"checkpoint": tmp_path / "run", "checkpoint_every": 1}
    with pytest.raises(InterruptedError):
        run(0, crash=11, **options)
    np.testing.assert_array_equal(run(1, **options), run(0))

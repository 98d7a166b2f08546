"""`fit(steps=, validate_every=)`, against single steps and against unbroken runs."""

import itertools
import signal
import warnings
import weakref

import numpy as np
import pytest

from fluxlet import data, optim
from fluxlet.train.callbacks import Callback, CSVLogger, EarlyStopping
from tests.processes import handling
from tests.train.toys import NUMBERS, ONE, Scripted, StopAt, mean_trainer, shuffled

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(scope="module")
def _one_trainer(tmp_path_factory):
    trainer = mean_trainer(optim.Chain(optim.AccumGrad(2), optim.Momentum(0.5)), ema=0.5)
    trainer.save(path := tmp_path_factory.mktemp("steps") / "start")
    return trainer, path


@pytest.fixture
def new(_one_trainer):
    """Gives a Trainer as a new process would have it, but around a step that is compiled."""
    trainer, path = _one_trainer

    def new():
        trainer.load(path)
        trainer._resumer = type(trainer._resumer)(trainer._step)
        return trainer

    return new


def result(trainer):
    weights = [float(model["w"].value) for model in (trainer.model, trainer.ema.model)]
    return weights, trainer.steps, repr(list(trainer.history)), trainer.history.steps


class Losses(Callback):
    """With batches of one number, each step's loss is that number."""

    def __init__(self):
        self.seen, self.rows = [], []

    def on_step(self, trainer, metrics):
        self.seen.append(metrics["loss"])

    def on_epoch(self, trainer, metrics):
        self.rows.append(trainer.steps)


def counting():
    yield from map(np.float32, itertools.count())


def five():
    yield from NUMBERS[:5]


class ByEpoch:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(NUMBERS[:5], self.epoch)[:, None])


LOADERS = {
    "shuffled": lambda: data.DataLoader(NUMBERS[:5], shuffle=True, seed=0),
    "threads": lambda: data.DataLoader(NUMBERS[:5], shuffle=True, seed=0, workers=2),
    "stream": lambda: data.DataLoader(counting, shuffle=True, buffer_size=4, seed=0),
    "stream that ends": lambda: data.DataLoader(five),
    "iterator of rows": lambda: data.DataLoader(counting()),
    "list": lambda: list(NUMBERS[:5, None]),
    "set_epoch": ByEpoch,
    "iterator of batches": lambda: (np.array([n]) for n in counting()),
}


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"steps": 12}, [5, 10, 12]),
        ({"steps": 10}, [5, 10]),
        ({"steps": 12, "validate_every": 4}, [4, 8, 12]),
        ({"steps": 12, "validate_every": 7}, [7, 12]),
        ({"epochs": 2, "validate_every": 4}, [4, 8, 10]),
        ({"epochs": 2, "validate_every": 5}, [5, 10]),
        ({"steps": 0}, []),
    ],
)
@pytest.mark.parametrize("kind", ["list", "stream that ends"])
def test_each_validation_makes_a_row_of_the_steps_since_the_last(new, kind, options, rows, capsys):
    losses = Losses()
    history = new().fit(LOADERS[kind](), validation=ONE, callbacks=[losses], **options)
    assert (losses.rows, losses.seen) == (rows, [n % 5 for n in range(max(rows, default=0))])
    means = [np.mean(losses.seen[a:b]) for a, b in itertools.pairwise([0, *rows])]
    assert list(history) == [{"loss": pytest.approx(mean), "val_loss": 1} for mean in means]
    assert history.steps == (rows or None)
    assert capsys.readouterr().err.count("val_loss") == len(rows)


@pytest.mark.parametrize("kind", LOADERS)
def test_several_calls_on_one_loader_are_one_long_call(new, kind):
    whole, parts, loader, trainer = Losses(), Losses(), LOADERS[kind](), new()
    for steps in (3, 2, 0, 4, 4):
        trainer.fit(loader, steps=steps, callbacks=[parts], progress=False)
    new().fit(LOADERS[kind](), steps=13, validate_every=6, callbacks=[whole], progress=False)
    assert parts.seen == whole.seen
    assert len(set(whole.seen[:5])) == 5


def test_a_loader_that_is_left_mid_pass_gives_others_whole_passes(new):
    trainer, loader, losses = new(), data.DataLoader(NUMBERS[:5]), Losses()
    for _ in range(2):
        trainer.fit(loader, steps=2, validation=loader, callbacks=[losses], progress=False)
        assert trainer.evaluate(loader)["loss"] == trainer.history[-1]["val_loss"] == 2
    trainer.fit(loader, callbacks=[losses], progress=False)
    assert losses.seen == [0, 1, 2, 3, 0, 1, 2, 3, 4]


def test_such_a_history_is_shown_by_its_steps(new, tmp_path):
    trainer = new()
    assert trainer.fit(ONE * 2, progress=False).steps is None
    callbacks = [StopAt(6), CSVLogger(tmp_path / "log")]
    history = trainer.fit(ONE, steps=9, validate_every=3, callbacks=callbacks, progress=False)
    assert repr(history[1:]).split() == ["step", "loss", "5", "1", "6", "1"]
    assert (tmp_path / "log").read_text().split() == ["step,loss", "2,1.0", "5,1.0"]


class Killed(BaseException):
    pass


class Fuse(Callback):
    """A callback and a validation loader, which saves as for SIGTERM at its `count`th use."""

    def __init__(self, trainer, count, path):
        self.trainer, self.count, self.path = trainer, count, path

    def __iter__(self):
        self.on_step(self.trainer, {})
        yield from ONE

    def on_step(self, trainer, metrics):
        self.count -= 1
        if not self.count:
            trainer.save(self.path)
            raise Killed


def script(trainer, kind, path, count=0):
    loader, fuse = LOADERS[kind](), Fuse(trainer, count, path)
    options = {"validation": fuse, "callbacks": [fuse], "checkpoint": path, "progress": False}
    trainer.fit(loader, steps=7, validate_every=3, **options)
    trainer.optimizer.scale_lr(0.5)
    trainer.fit(loader, steps=4, **options)
    trainer.fit(shuffled(batch_size=5), 2, validate_every=3, **options)
    trainer.fit(shuffled(1, 5), steps=1, **options)
    return result(trainer), fuse.count


@pytest.mark.parametrize("kind", LOADERS)
def test_a_script_that_is_killed_anywhere_ends_the_same_when_run_again(new, kind, tmp_path):
    expected, count = script(new(), kind, tmp_path / "unbroken")
    for point in range(1 + list(LOADERS).index(kind), 1 - count, len(LOADERS)):
        with pytest.raises(Killed):
            script(new(), kind, tmp_path / str(point), point)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Resuming by reading and dropping")
            assert script(new(), kind, tmp_path / str(point))[0] == expected, point
    assert script(new(), kind, tmp_path / "unbroken") == (expected, 0)


@pytest.mark.filterwarnings("ignore:fit made no update")
@pytest.mark.parametrize("first_saves", [True, False])
@pytest.mark.parametrize("kill", [2, 4, 6, 7, 9, 11])
def test_a_rerun_finds_its_place_in_an_iterator_that_calls_share(new, kill, first_saves, tmp_path):
    def script(count):
        trainer, batches, losses = new(), iter(NUMBERS[:, None]), Losses()
        fuse, path = Fuse(trainer, count, tmp_path / "run"), tmp_path / "run"
        options = {"callbacks": [losses, fuse], "checkpoint": path, "progress": False}
        trainer.fit(batches, steps=1, **options if first_saves else {"progress": False})
        trainer.fit(batches, steps=3, **options)
        trainer.fit(ONE, 2, **options)
        trainer.fit(batches, steps=2, **options)
        trainer.fit(batches, **options)
        return losses.seen

    with pytest.raises(Killed):
        script(kill - (not first_saves))
    with pytest.warns(UserWarning, match="Resuming by reading and dropping"):
        assert script(0) == [0, 1, 2, 3, 1, 1, 4, 5, 6, 7, 8, 9][kill:]


@pytest.mark.filterwarnings("ignore:fit made no update")
def test_a_rerun_warns_once_that_a_new_iterator_may_continue_a_skipped_one(new, tmp_path):
    def script(calls):
        trainer, stream = new(), iter(NUMBERS[:, None])
        for _ in range(calls):
            trainer.fit(itertools.islice(stream, 2), checkpoint=tmp_path / "run", progress=False)

    script(2)
    with pytest.warns(UserWarning, match="skipped 4 batches of the iterators") as caught:
        script(4)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:fit made no update")
def test_a_rerun_neither_reads_nor_keeps_an_iterator_that_it_skips(new, tmp_path):
    def batches(rows):
        read.append(len(rows))
        yield rows

    for _ in range(2):
        trainer, read, shards = new(), [], []
        for size in range(1, 5):
            shards.append(weakref.ref(rows := NUMBERS[:size].copy()))
            trainer.fit(batches(rows), checkpoint=tmp_path / "run", progress=False)
    assert (read, [shard() is None for shard in shards]) == ([], [True, True, True, False])


class Rewinding:
    def __iter__(self):
        self.rest = iter(NUMBERS[:3, None])
        return self

    def __next__(self):
        return next(self.rest)


@pytest.mark.filterwarnings("ignore:fit made no update")
def test_a_rerun_drops_no_earlier_epochs_from_an_iterator_that_starts_again(new, tmp_path):
    def script(calls):
        trainer, loader, losses = new(), Rewinding(), Losses()
        for _ in range(calls):
            trainer.fit(loader, callbacks=[losses], checkpoint=tmp_path / "run", progress=False)
        return losses.seen

    assert script(2) == [0, 1, 2, 0, 1, 2]
    assert script(3) == [0, 1, 2]


def test_a_save_between_reading_a_batch_and_training_on_it_loses_none(new, tmp_path):
    def rows(signalled):
        for n in itertools.count():
            if signalled and not n:
                signal.raise_signal(signal.SIGUSR1)
            yield np.float32(n)

    def save(*_):
        trainer.save(tmp_path / "run")
        raise Killed

    trainer, losses = new(), Losses()
    with handling(signal.SIGUSR1, save), pytest.raises(Killed):
        trainer.fit(data.DataLoader(rows(True), prefetch=0), steps=3)
    loader = data.DataLoader(rows(False), prefetch=0)
    new().fit(loader, steps=3, callbacks=[losses], checkpoint=tmp_path / "run")
    assert losses.seen == [0, 1, 2]


def test_raising_steps_or_loading_trains_on(new, tmp_path):
    options = {"validate_every": 4, "progress": False}
    (trainer := new()).fit(shuffled(), steps=12, **options)
    expected = result(trainer)
    new().fit(shuffled(), steps=4, checkpoint=tmp_path / "a", **options)
    new().fit(shuffled(9), steps=12, checkpoint=tmp_path / "a", **options)
    assert result(trainer) == expected
    new().fit(shuffled(), steps=12, callbacks=[StopAt(7)], checkpoint=tmp_path / "b", **options)
    new().load(tmp_path / "b")
    trainer.fit(shuffled(9), steps=5, **options)
    assert result(trainer) == expected


def test_early_stopping_counts_validations_and_a_rerun_stays_stopped(new, tmp_path):
    for _ in range(2):
        options = {"callbacks": [EarlyStopping(patience=1)], "checkpoint": tmp_path / "run"}
        trainer = new()
        trainer.fit(shuffled(), steps=99, validate_every=3, validation=Scripted(2, 1, 3), **options)
        assert (trainer.steps, len(trainer.history)) == (9, 3)


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_of_the_other_unit_is_refused(new, order, tmp_path):
    first, second = [{"steps": 3}, {"epochs": 2}][::order]
    new().fit(shuffled(), checkpoint=tmp_path / "run", **first)
    before = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match="not known what is left"):
        new().fit(shuffled(), checkpoint=tmp_path / "run", **second)
    assert (tmp_path / "run").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2, "steps": 3}, "epochs or steps"),
        ({"steps": -1}, "steps"),
        ({"steps": 2.5}, "steps"),
        ({"validate_every": 0}, "validate_every"),
        ({"steps": 4, "validation": iter(ONE)}, "validation is an iterator"),
        ({"steps": 4}, "ran out after 1 of 4 steps"),
    ],
)
def test_what_cannot_be_done_is_refused(new, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new().fit(ONE if "epochs" in options else iter(ONE), progress=False, **options)

"""Steps in a loop against the same steps one at a time, which must leave the very same bits."""

import contextlib
import copy
import math
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data, losses, nn, optim
from fluxlet.core.compiler import loop
from fluxlet.train import quiet_steps
from tests.processes import handling
from tests.train.toys import classifier, examples, mean_trainer, snapshot

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU loops")

NUMBERS = np.random.default_rng(0).normal(size=601).astype(np.float32)


@pytest.fixture(autouse=True)
def groups(monkeypatch):
    """The length of each loop that is run. Every step counts as small, however long it takes."""
    monkeypatch.setattr(quiet_steps, "_SMALL", math.inf)
    monkeypatch.setattr(quiet_steps, "_SAVED", 1e9)
    lengths, run = [], loop.Loop.run

    def noting(self, binding, stacks, turns):
        lengths.append(turns)
        return run(self, binding, stacks, turns)

    monkeypatch.setattr(loop.Loop, "run", noting)
    return lengths


class EachStep(fl.callbacks.Callback):
    def on_step(self, trainer, metrics):
        pass


def outcome(trainer):
    """All that a checkpoint would keep of the arrays, and what the Trainer reports."""
    state = {name: np.asarray(b.value).tobytes() for name, b in trainer._step.state().items()}
    return snapshot(trainer), state, repr(list(trainer.history)), trainer.steps, trainer.skipped


def both_ways(train, groups):
    """`train(callbacks)` gives a Trainer. It must loop, and end as it does without."""
    singly = outcome(train([EachStep()]))
    assert not groups
    looped = train([])
    assert (outcome(looped), bool(groups)) == (singly, True)
    return looped


def test_a_whole_run_has_the_same_bits_and_one_loop_serves_every_length(groups, monkeypatch):
    compiled, compile_loop = [], loop.Loop.__init__
    monkeypatch.setattr(loop.Loop, "__init__", lambda *a: compiled.append(compile_loop(*a)))
    x, y = examples(8 * 70 + 3)
    y[::5] = -100

    def scored(model, x, y):
        logits = model(x)
        noise = jax.random.normal(fl.next_key())
        metrics = {"f1": fl.metrics.F1(logits, y), "noise": noise}
        return losses.cross_entropy(logits, y), metrics

    def train(callbacks):
        rule = optim.AdamW(lambda step: 0.01 / (1 + 0.01 * step))
        trainer = fl.Trainer(classifier(dropout=0.25), scored, rule)
        loader = data.DataLoader((x.astype(np.float64), y.astype(np.int64)), 8, shuffle=True)
        for _ in range(2):
            trainer.fit(loader, 2, callbacks=callbacks, progress=False)
            trainer.optimizer.scale_lr(0.5)
        assert loader.state_dict()["epoch"] == 4
        return trainer

    trainer = both_ways(train, groups)
    assert (len(compiled), trainer.compilations) == (1, 2)
    assert len(set(groups)) > 3
    assert sum(groups) > 170


def test_loops_end_with_each_row_and_with_the_steps_asked_for(groups):
    averages = []

    def train(callbacks):
        fl.seed(0)
        trainer = mean_trainer(optim.Momentum(0.1), ema=0.9, track=["lr", "grad_norm"])
        loader = data.DataLoader(NUMBERS[:90], shuffle=True)
        for steps in (125, 60):
            trainer.fit(loader, steps=steps, validate_every=70, callbacks=callbacks, progress=False)
        averages.append(float(trainer.ema.model["w"].value))
        return trainer

    trainer = both_ways(train, groups)
    assert (trainer.steps, len(trainer.history), averages[0]) == (185, 3, averages[1])


def test_accumulation_and_loss_scaling_loop(groups):
    def train(callbacks):
        rule = optim.Chain(optim.AccumGrad(3), optim.Momentum(0.1))
        fl.seed(0)
        weighted = lambda model, x, y, w: w.max() * losses.cross_entropy(model(x), y)  # noqa: E731
        trainer = fl.Trainer(nn.Dense(4, 3), weighted, rule, precision="f16")
        (x, y), weights = examples(4 * 170), np.ones(4 * 170, np.float32)
        weights[4 * 120] = 1000  # It overflows.
        loader = data.DataLoader((jnp.asarray(x), y, weights), 4)
        trainer.fit(loader, callbacks=callbacks, progress=False)
        return trainer

    assert both_ways(train, groups).skipped


def test_a_list_loops_over_each_run_of_like_batches(groups):
    sizes = [2] * 110 + [3] * 4 + [2, 3] * 3 + [2] * 20
    batches = [{"x": NUMBERS[i : i + n], "power": 1 + (i >= 130)} for i, n in enumerate(sizes)]

    def train(callbacks):
        fl.seed(0)
        w = fl.Param(np.float32(1))
        error = lambda w, batch: ((w - batch["x"] ** batch["power"]) ** 2).mean()  # noqa: E731
        trainer = fl.Trainer(w, error, optim.Momentum(0.1))
        trainer.fit(batches, callbacks=callbacks, progress=False)
        return trainer

    both_ways(train, groups)
    assert groups == [49, 10, 9]


def numbers_trainer():
    fl.seed(0)
    return fl.Trainer(fl.Param(np.float32(1)), lambda w, x: ((w - x) ** 2).mean(), optim.Adam(0.1))


@pytest.mark.usefixtures("quick_compilation")
class TestWhatEndsALoop:
    def test_steps_that_are_not_finite_are_skipped_and_then_refused(self, groups):
        x = NUMBERS.copy()
        x[[120, 130, 131]] = x[170:] = np.nan

        def train(callbacks):
            trainer = numbers_trainer()
            with pytest.raises(FloatingPointError, match="the last 80 steps"):
                trainer.fit(data.DataLoader(x), callbacks=callbacks, progress=False)
            return trainer

        trainer = both_ways(train, groups)
        assert (trainer.steps, trainer.skipped) == (250, 83)

    @pytest.mark.parametrize("kind", [data.DataLoader, lambda x: list(x[:, None])])
    def test_the_batches_before_an_unreadable_one_are_trained_on(self, groups, kind):
        x = np.arange(200)
        x[170] = 2**40

        def train(callbacks):
            trainer = numbers_trainer()
            with pytest.raises(ValueError, match="does not fit"):
                trainer.fit(kind(x), callbacks=callbacks, progress=False)
            return trainer

        assert both_ways(train, groups).steps == 170

    def test_checkpoints_are_the_same_and_resume_in_the_middle_of_an_epoch(self, groups, tmp_path):
        class Keeping(fl.Trainer):
            def save(self, path):
                super().save(path)
                files[self.steps] = tmp_path.joinpath(path).read_bytes()

        def train(name, *callbacks):
            fl.seed(0)
            trainer = Keeping(fl.Param(np.float32(1)), lambda w, x: ((w - x) ** 2).mean(), rule)
            loader = data.DataLoader(NUMBERS, 4, shuffle=True)
            saving = {"checkpoint": tmp_path / name, "checkpoint_every": 37}
            trainer.fit(loader, 2, callbacks=callbacks, progress=False, **saving)
            return outcome(trainer)

        rule, files = optim.Adam(0.1), {}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(quiet_steps, "_SMALL", 0)
            singly = train("singly")
        single_files, files = files, {}
        assert not groups
        assert (train("looped"), files) == (singly, single_files)
        assert groups
        groups.clear()
        tmp_path.joinpath("resumed").write_bytes(files[111])
        assert (train("resumed"), bool(groups)) == (singly, True)

    def test_tensorboard_gets_its_steps_and_a_subclass_all(self, groups, tmp_path):
        pytest.importorskip("tensorboardX")

        class Noting(fl.callbacks.TensorBoard):
            def _write(self, trainer, prefix, metrics):
                written.append((trainer.steps, metrics))
                return super()._write(trainer, prefix, metrics)

        class Listening(Noting):
            def on_step(self, trainer, metrics):
                super().on_step(trainer, metrics)

        runs = []
        for kind in (Listening, Noting):
            written = []
            loader = data.DataLoader(NUMBERS, 4)
            numbers_trainer().fit(loader, callbacks=[kind(tmp_path, every=7)], progress=False)
            runs.append((written, max(groups, default=0)))
        assert runs == [(written, 0), (written, 6)]

    @pytest.mark.parametrize("stops", [True, False])
    def test_a_signal_in_a_loop_is_handled_when_all_agree(self, monkeypatch, tmp_path, stops):
        def handler(*_):
            trainer.save(tmp_path / "run")
            if not stops:
                raise KeyboardInterrupt
            trainer.stop()

        def signalled(self, *arguments):
            signal.raise_signal(signal.SIGINT)
            return run(self, *arguments)

        unbroken, trainer, run = numbers_trainer(), numbers_trainer(), loop.Loop.run
        unbroken.fit(data.DataLoader(NUMBERS, 2, shuffle=True, seed=0), progress=False)
        with monkeypatch.context() as patch, handling(signal.SIGINT, handler):
            patch.setattr(loop.Loop, "run", signalled)
            with contextlib.nullcontext() if stops else pytest.raises(KeyboardInterrupt):
                trainer.fit(data.DataLoader(NUMBERS, 2, shuffle=True, seed=0), progress=False)
        assert trainer.steps == 99 + stops
        trainer.load(tmp_path / "run")
        trainer.fit(data.DataLoader(NUMBERS, 2, shuffle=True), progress=False)
        assert outcome(trainer) == outcome(unbroken)

    @pytest.mark.parametrize("change", ["stop", "attribute"])
    def test_a_handler_that_waited_for_a_step_acts_before_the_loop(self, groups, tmp_path, change):
        class Scaled(fl.Module):
            def __init__(self):
                self.w, self.scale = fl.Param(np.float32(0)), 1

        class Signalling(fl.Trainer):
            def save(self, path):
                if self.steps == 120:
                    signal.raise_signal(signal.SIGINT)

        def handler(*_):
            trainer.stop() if change == "stop" else setattr(trainer.model, "scale", 0)

        trainer = Signalling(Scaled(), lambda m, x: -m.w * m.scale, optim.Descent(1))
        with handling(signal.SIGINT, handler):
            trainer.fit([NUMBERS] * 140, checkpoint=tmp_path / "run", checkpoint_every=60)
        assert (trainer.model.w.value, bool(groups)) == (121 if change == "stop" else 120, True)


@pytest.mark.usefixtures("quick_compilation")
class TestWhatNeverLoops:
    @pytest.mark.parametrize("kind", ["generator", "data set", "collate", "subclass"])
    def test_a_loader_that_runs_the_users_code_sees_each_step(self, groups, kind):
        trainer, seen = mean_trainer(optim.Descent()), []

        def look(x):
            seen.append(trainer.steps)
            return np.float32(x)

        class Looking(data.DataLoader):
            def __iter__(self):
                return (look(x) for x in super().__iter__())

        x = NUMBERS[:120]
        loaders = {
            "generator": (look([number]) for number in x),
            "data set": data.DataLoader(data.map_obs(look, x), prefetch=0),
            "collate": data.DataLoader(x, collate=look, prefetch=0),
            "subclass": Looking(x),
        }
        trainer.fit(loaders[kind], progress=False)
        assert (seen, groups) == (list(range(120)), [])

    @pytest.mark.parametrize("is_pure", [False, True])
    def test_a_loss_that_calls_python_does_so_once_a_step(self, groups, capsys, is_pure):
        def show(x):
            print(np.asarray(x)[0])
            return x

        def calling(w, x):
            if is_pure:
                return (w * jax.pure_callback(show, x, x)).sum()
            jax.debug.callback(show, x)
            return (w * x).sum()

        trainer = fl.Trainer(fl.Param(np.float32(0)), calling, optim.Descent())
        trainer.fit(data.DataLoader(np.arange(120)), progress=False)
        assert (capsys.readouterr().out.split(), groups) == (list(map(str, range(120))), [])

    def test_python_floats_keep_their_weak_type(self, groups):
        trainer = fl.Trainer(fl.Param(np.float32(0)), lambda w, x: w * x, optim.Descent(1))
        trainer.fit([1.0] * 120, progress=False)
        assert (trainer.model.value, groups) == (-120, [])

    def test_a_loop_with_other_bits_is_never_used(self, groups, monkeypatch):
        def wrong(stacks, number):
            return [array * (1 + 2**-20) for array in right(stacks, number)]

        right = loop._row
        monkeypatch.setattr(loop, "_row", wrong)
        trainers = numbers_trainer(), numbers_trainer()
        for trainer, callbacks in zip(trainers, ([], [EachStep()]), strict=True):
            trainer.fit(data.DataLoader(NUMBERS, 4), callbacks=callbacks, progress=False)
        assert (outcome(trainers[0]), groups) == (outcome(trainers[1]), [])

    @pytest.mark.parametrize("why", ["slow", "brief", "large state", "large batches"])
    def test_nothing_is_compiled_that_would_not_pay(self, monkeypatch, why):
        monkeypatch.setattr(quiet_steps, "Loop", None)
        if why in ("slow", "brief"):
            monkeypatch.setattr(quiet_steps, "_SMALL" if why == "slow" else "_SAVED", 1e-9)
        w = fl.Param(np.zeros(2**20 + 1 if why == "large state" else 1, np.float32))
        x = np.ones(2**17 if why == "large batches" else 1, np.float32)
        trainer = fl.Trainer(w, lambda w, x: w[0] * x[0], optim.Descent(1))
        trainer.fit([x] * 110, progress=False)
        assert w.value[0] == -110

    def test_a_copy_of_a_trainer_leaves_the_loop_behind(self, groups):
        trainer = numbers_trainer()
        trainer.fit(data.DataLoader(NUMBERS, 4), progress=False)
        twin = copy.deepcopy(trainer)
        for each in (trainer, twin):
            each.fit(data.DataLoader(NUMBERS, 4), progress=False)
        assert (snapshot(twin), bool(groups)) == (snapshot(trainer), True)

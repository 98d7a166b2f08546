import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data, optim
from fluxlet.train.means import Means
from tests.oracle import assert_close, normal
from tests.train.toys import NUMBERS, StopAt, classifier, examples, loss, mean_trainer, snapshot

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_fit_learns_and_reports(capsys):
    trainer = fl.Trainer(classifier(), loss, optim.Adam(0.03))
    loader = data.DataLoader(examples(160), 16, shuffle=True)
    history = trainer.fit(loader, 4, validation=data.DataLoader(examples(160, seed=1), 160))
    assert history.keys() == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["val_accuracy"][-1] > 0.85
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 4
    for part in ("epoch 4/4", "10/10", f"val_loss {history['val_loss'][-1]:.4g}", "samples/s"):
        assert part in lines[-1]
    assert len(trainer.fit(loader, 2, progress=False)) == 6
    assert (trainer.steps, trainer.compilations, capsys.readouterr().err) == (60, 1, "")


def test_a_terminal_gets_a_live_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("fluxlet.train.progress._REFRESH_SECONDS", 0)
    # The bar shows only the steps that have finished, which on a busy machine might be none.
    at_hand = Means.result_at_hand
    monkeypatch.setattr(Means, "result_at_hand", lambda means: means.settle() or at_hand(means))
    mean_trainer(optim.Descent()).fit(data.DataLoader(NUMBERS, 5))
    frames = capsys.readouterr().err.split("\r")
    assert any("1/2" in frame and "loss 2," in frame for frame in frames)
    assert "loss 4.5," in frames[-1]


def test_evaluate_counts_every_item_and_weights_the_last_batch_by_its_size():
    x = normal(10_000)
    x[-16:] += 100
    trainer = mean_trainer(optim.Descent())
    assert_close(trainer.evaluate(data.DataLoader(x, 128))["loss"], x.astype(np.float64).mean())
    assert trainer.fit(data.DataLoader(NUMBERS, 4), progress=False)["loss"] == [4.5]


def test_an_array_of_text_gives_a_batch_its_size():
    trainer = fl.Trainer(fl.Param(np.float32(1)), lambda w, names, x: w * x, optim.Descent())
    batches = [(np.array(["a", "b", "c"]), 1.0), (np.array(["d"]), 5.0)]
    assert trainer.evaluate(batches) == {"loss": 2}


def test_evaluate_runs_in_test_mode_changes_nothing_and_shows_nan():
    model, (x, y) = classifier(dropout=0.5), examples(16)
    trainer = fl.Trainer(model, loss, optim.Adam())
    before = snapshot(trainer)
    assert_close(trainer.evaluate([(x, y)])["loss"], fl.jit(loss)(model, x, y)[0])
    assert np.isnan(trainer.evaluate([(x, y), (x * np.nan, y)])["loss"])
    assert snapshot(trainer) == before


def test_a_dict_is_one_argument_and_a_list_is_unpacked():
    w = fl.Param(np.float32(1))
    by_name = fl.Trainer(w, lambda w, batch: w * batch["x"].mean(), optim.Descent())
    assert by_name.evaluate(data.DataLoader({"x": NUMBERS}, 4)) == {"loss": 4.5}
    by_position = fl.Trainer(w, lambda w, a, b: w * (a - b).mean(), optim.Descent())
    assert by_position.evaluate([[NUMBERS + 2, NUMBERS]]) == {"loss": 2}


@pytest.mark.parametrize("devices", [None, "all"])
def test_a_batch_of_a_registered_class_is_weighted_by_its_size(devices):
    @fl.register
    class Batch:
        def __init__(self, x):
            self.x = x

    w = fl.Param(np.float32(1))
    trainer = fl.Trainer(w, lambda w, batch: w * batch.x.mean(), optim.Descent(), devices=devices)
    assert trainer.evaluate([Batch(NUMBERS[:8]), Batch(NUMBERS[8:])]) == {"loss": 4.5}


def test_fit_takes_a_pytorch_loader():
    torch = pytest.importorskip("torch")
    dataset = torch.utils.data.TensorDataset(torch.arange(10))
    trainer = mean_trainer(optim.Descent(1))
    history = trainer.fit(torch.utils.data.DataLoader(dataset, 5), 2, progress=False)
    assert (history["loss"], trainer.model["w"].value) == ([4.5, 4.5], -18)


def test_fit_warns_of_skipped_steps_and_leaves_them_out_of_the_mean():
    batches = [np.float32([g]) for g in (1, np.nan, 3)]
    w = fl.Param(np.float32(1))
    trainer = fl.Trainer(w, lambda w, x: (w * x[0], {"hits": x[0] > 0}), optim.Descent(0))
    with pytest.warns(RuntimeWarning, match="epoch 1/1: skipped 1 step") as caught:
        history = trainer.fit(batches, progress=False)
    assert (history[0], caught[0].filename) == ({"loss": 2, "hits": 1}, __file__)


def test_finding_the_loss_scale_is_no_cause_for_a_warning():
    trainer = mean_trainer(optim.Descent(), precision="f16")
    trainer.fit([np.float32([8])] * 5, progress=False)
    assert trainer.skipped == 3


def test_a_stop_ends_the_call_and_the_next_runs_whole_epochs():
    trainer, loader = mean_trainer(optim.Descent()), data.DataLoader(NUMBERS, 2)
    assert trainer.fit(loader, 3, callbacks=[StopAt(7)], progress=False)["loss"] == [4.5, 1.5]
    assert trainer.fit(loader, 1, progress=False)["loss"] == [4.5, 1.5, 4.5]
    assert trainer.steps == 12


def test_a_workers_exception_reaches_the_caller_and_the_trainer_goes_on():
    def read(x):
        if x == 7:
            raise KeyError("no such picture")
        return x

    trainer = mean_trainer(optim.Descent())
    with pytest.raises(KeyError, match="no such picture"):
        trainer.fit(data.DataLoader(data.map_obs(read, NUMBERS), 2, workers=2), progress=False)
    trainer.fit(data.DataLoader(NUMBERS, 2), progress=False)
    assert trainer.steps == 3 + 5


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loader": (NUMBERS, NUMBERS)}, TypeError, "wrap it as data.DataLoader"),
        ({"loader": NUMBERS, "epochs": NUMBERS}, TypeError, "wrap it as data.DataLoader"),
        ({"loader": data.map_obs(abs, NUMBERS)}, TypeError, "wrap it as data.DataLoader"),
        ({"validation": (NUMBERS, NUMBERS)}, TypeError, "validation must be"),
        ({"loader": 3}, TypeError, "iterable of batches"),
        ({"loader": iter([NUMBERS]), "epochs": 2}, TypeError, "is an iterator"),
        ({"loader": []}, ValueError, "no batches"),
        ({"loader": [np.array([2**31])]}, ValueError, "does not fit"),
        ({"epochs": -1}, ValueError, "epochs must be at least 0"),
        ({"epochs": 1.5}, TypeError, "epochs must be an integer"),
        ({"callbacks": [print]}, TypeError, "Callback objects"),
        ({"checkpoint_every": 5}, ValueError, "needs a checkpoint"),
        ({"checkpoint": "."}, IsADirectoryError, "."),
    ],
)
def test_bad_arguments_are_refused_before_any_step(arguments, error, message):
    trainer = mean_trainer(optim.Descent())
    with pytest.raises(error, match=message):
        trainer.fit(**{"loader": [NUMBERS], "progress": False} | arguments)
    assert trainer.steps == 0

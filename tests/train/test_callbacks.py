import csv
import math
import struct

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import optim
from fluxlet.train.callbacks import Callback, CSVLogger, EarlyStopping, ReduceOnPlateau, TensorBoard
from tests.train.toys import ONE, Scripted, mean_trainer

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_callbacks_get_floats_in_order():
    events = []

    class Recorder(Callback):
        def on_step(self, trainer, metrics):
            events.append((trainer.steps, metrics))

        def on_epoch(self, trainer, metrics):
            events.append((len(trainer.history), metrics))

        def on_end(self, trainer):
            events.append("end")

    batches = [np.float32([1]), np.float32([3])]
    mean_trainer(optim.Descent()).fit(batches, validation=ONE, callbacks=[Recorder()])
    assert events == [(1, {"loss": 1}), (2, {"loss": 3}), (1, {"loss": 2, "val_loss": 1}), "end"]
    assert type(events[0][1]["loss"]) is float


def test_early_stopping_restores_the_best_and_a_rerun_stays_stopped(tmp_path):
    for _ in range(2):
        trainer = mean_trainer(optim.Descent(1))
        history = trainer.fit(
            ONE,
            9,
            validation=Scripted(5, 3, 2.95, np.nan, 1),
            callbacks=[EarlyStopping(patience=2, min_delta=0.1, restore_best=True)],
            checkpoint=tmp_path / "run",
        )
        assert (len(history), trainer.steps, trainer.model["w"].value) == (4, 4, -2)


def test_early_stopping_resumes_with_its_best_state(tmp_path):
    for epochs, validation in ((2, Scripted(1, 2)), (9, Scripted(2, 0))):
        trainer, stopping = (
            mean_trainer(optim.Descent(1)),
            EarlyStopping(None, 2, restore_best=True),
        )
        options = {"callbacks": [stopping], "checkpoint": tmp_path / "run"}
        trainer.fit(ONE, epochs, validation=validation, **options)
    assert (trainer.steps, trainer.model["w"].value) == (3, -1)


def test_a_callback_that_served_one_trainer_starts_afresh_with_the_next():
    stopping = EarlyStopping(patience=1, restore_best=True)
    for start, losses in ((0, (1, 2)), (100, (9, 8, 10))):
        trainer = mean_trainer(optim.Descent(1), start=start)
        trainer.fit(ONE, 9, validation=Scripted(*losses), callbacks=[stopping])
    assert (trainer.steps, trainer.model["w"].value) == (3, 98)


def test_the_direction_follows_the_name_and_a_missing_metric_is_named():
    names = ("val_accuracy", "val_F1", "val_loss", "score_loss", "previous_mse")
    assert [EarlyStopping(name).mode for name in names] == ["max", "max", "min", "min", "min"]
    with pytest.raises(ValueError, match="'val_psnr' better"):
        EarlyStopping("val_psnr")
    with pytest.raises(ValueError, match=r"watches 'val_loss'.*validation="):
        mean_trainer(optim.Descent()).fit(ONE, callbacks=[EarlyStopping("val_loss")])


def test_a_plateau_lowers_the_rate_to_its_floor_without_compiling():
    trainer, plateau = (
        mean_trainer(optim.Descent(8)),
        ReduceOnPlateau(None, 2, factor=0.25, min_lr=1),
    )
    trainer.fit(ONE, 6, callbacks=[plateau])
    assert (trainer.model["w"].value, trainer.optimizer.lr) == (-(8 + 8 + 8 + 2 + 2 + 1), 1)
    assert trainer.compilations == 1


def test_the_csv_has_each_epoch_once_and_keeps_names_as_text(tmp_path):
    for epochs in (1, 3):
        w = fl.Param(np.float32(0))
        trainer = fl.Trainer(w, lambda w, x: (w * 1, {'=a,"b"': x[0]}), optim.Descent(1))
        logger = CSVLogger(tmp_path / "logs" / "run.csv")
        trainer.fit(ONE, epochs, callbacks=[logger], checkpoint=tmp_path / "run")
    with logger.path.open(newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading == ["epoch", "loss", '\'=a,"b"']
    assert np.float64(rows).tolist() == [[1, 0, 1], [2, -1, 1], [3, -2, 1]]


def test_tensorboard_logs_steps_and_epochs(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    mean_trainer(optim.Descent(0.5)).fit(ONE * 3, callbacks=[TensorBoard(tmp_path, every=2)])
    (file,) = tmp_path.iterdir()
    content, found = file.read_bytes(), []
    while content:  # A record is its length, a checksum, the event and a checksum.
        (length,) = struct.unpack_from("<Q", content)
        event = events.Event.FromString(content[12 : 12 + length])
        found += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
        content = content[16 + length :]
    assert found == [("step/lr", 2, 0.5), ("step/loss", 2, 1), ("epoch/loss", 3, 1)]


def test_history_reads_by_name_or_epoch_and_plots(tmp_path):
    history = fl.History([{"loss": 2.0}, {"loss": 1.0, "val_loss": 1.5, "$cost$": 3.0}])
    assert (history["loss"], history[0]) == ([2, 1], {"loss": 2})
    assert math.isnan(history["val_loss"][0])
    with pytest.raises(KeyError, match="the history has"):
        history["accuracy"]
    pytest.importorskip("matplotlib")
    loss_panel, cost_panel = history.plot(tmp_path / "history.png").axes
    assert [line.get_ydata()[1] for line in loss_panel.lines] == [1, 1.5]
    assert cost_panel.get_title() == "$cost$"
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_the_best_is_restored_when_the_epochs_run_out_and_a_longer_rerun_trains_on(tmp_path):
    for epochs, losses, best in ((3, (2, 1, 3), -2), (3, (), -2), (4, (0,), -4)):
        trainer = mean_trainer(optim.Descent(1))
        options = {"callbacks": [EarlyStopping(restore_best=True)], "checkpoint": tmp_path / "run"}
        trainer.fit(ONE, epochs, validation=Scripted(*losses), **options)
        assert trainer.model["w"].value == best


def test_a_metric_that_a_callback_adds_reaches_later_callbacks_and_the_history(tmp_path):
    class Score(Callback):
        def on_epoch(self, trainer, metrics):
            metrics["score"] = np.float32(-trainer.steps)

    callbacks = [logger := CSVLogger(tmp_path / "log"), Score(), EarlyStopping("score", 1)]
    trainer = mean_trainer(optim.Descent())
    history = trainer.fit(ONE, 9, callbacks=callbacks, checkpoint=tmp_path / "run")
    assert history["score"] == [-1, -2]
    assert logger.path.read_text().split() == ["epoch,loss,score", "1,1.0,-1.0", "2,1.0,-2.0"]


def test_tensorboard_keeps_the_steps_of_quick_calls(tmp_path):
    pytest.importorskip("tensorboardX")
    trainer, board = mean_trainer(optim.Descent()), TensorBoard(tmp_path)
    for _ in range(4):
        trainer.fit(ONE, callbacks=[board])
    assert sum(file.read_bytes().count(b"epoch/loss") for file in tmp_path.iterdir()) == 4

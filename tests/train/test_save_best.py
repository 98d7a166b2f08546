import numpy as np
import pytest
from safetensors.numpy import load_file

import fluxlet as fl
from fluxlet import optim
from fluxlet.train.callbacks import EarlyStopping, SaveBest
from tests.train.toys import ONE, Scripted, classifier, examples, loss, mean_trainer

pytestmark = pytest.mark.usefixtures("quick_compilation")


def fit(trainer, losses, *callbacks, epochs=None, **options):
    """The weight is minus the number of epochs so far."""
    options |= {"validation": Scripted(*losses), "callbacks": callbacks, "progress": False}
    trainer.fit(ONE, epochs or len(losses), **options)


def saved(path):
    return fl.load(path, {"w": fl.Param(0.0)})["w"].value


def test_the_file_holds_the_best_of_the_whole_run(tmp_path):
    trainer, path = mean_trainer(optim.Descent(1)), tmp_path / "new" / "best"
    fit(trainer, [np.nan, 5, 3, 4, np.nan, 3], SaveBest(path))
    assert saved(path) == -3
    fit(trainer, [4], again := SaveBest(path, "val_loss"))
    assert (saved(path), again.best) == (-3, 3)
    fit(mean_trainer(optim.Descent(1)), [9], again)  # Another run starts afresh.
    assert saved(path) == -1


def test_a_resumed_run_keeps_its_best_even_in_another_folder(tmp_path):
    def run(folder, epochs, *losses):
        options = {"epochs": epochs, "checkpoint": folder / "run"}
        fit(mean_trainer(optim.Descent(1)), losses, SaveBest(folder / "best"), **options)
        return saved(folder / "best")

    assert run(tmp_path / "a", 2, 1, 2) == -1
    folder = (tmp_path / "a").rename(tmp_path / "b")
    assert run(folder, 3, 1.5) == -1
    (folder / "best").unlink()
    with pytest.warns(RuntimeWarning, match="is gone"):
        assert run(folder, 4, 7) == -4


def test_the_best_of_one_metric_is_no_mark_for_another(tmp_path):
    """The training loss is 1, which no validation reaches."""
    for epochs, losses, monitor in ((1, (7,), "loss"), (3, (6, 5), "val_loss")):
        trainer = mean_trainer(optim.Descent(1))
        callbacks = SaveBest(tmp_path / "best", monitor), EarlyStopping(monitor, 1)
        fit(trainer, losses, *callbacks, epochs=epochs, checkpoint=tmp_path / "run")
    assert (trainer.steps, saved(tmp_path / "best")) == (3, -3)
    fit(trainer, [9], SaveBest(tmp_path / "best", "loss"))
    fit(trainer, [8], callbacks[0])  # The weights that scored 5 are gone.
    assert saved(tmp_path / "best") == -5


def test_weights_that_early_stopping_puts_back_are_not_taken_for_new_ones(tmp_path):
    trainer = mean_trainer(optim.Descent(1))
    stopping = EarlyStopping(patience=1, min_delta=0.5, restore_best=True)
    fit(trainer, [2, 1.75], stopping, SaveBest(tmp_path / "best"))
    assert (trainer.model["w"].value, saved(tmp_path / "best")) == (-1, -2)


def test_it_leaves_out_what_the_trainer_does_and_gathers_shards(tmp_path):
    model, batches = classifier(), [examples(8)]
    fl.freeze(model[0])
    options = {"save": "trainable", "devices": "all", "shard": "params"}
    trainer = fl.Trainer(model, loss, optim.Adam(0.1), **options)
    trainer.fit(batches, callbacks=[SaveBest(tmp_path / "best", "accuracy")], progress=False)
    assert "layers.0.weight" not in load_file(tmp_path / "best")
    loaded = fl.load(tmp_path / "best", classifier())
    np.testing.assert_array_equal(loaded[2].weight.value, model[2].weight.value)


def test_a_path_that_cannot_serve_is_refused_before_any_step(tmp_path):
    trainer = mean_trainer(optim.Descent(1))
    with pytest.raises(ValueError, match="different paths"):
        fit(trainer, [1], SaveBest(tmp_path / "run"), checkpoint=tmp_path / "run")
    with pytest.raises(IsADirectoryError):
        fit(trainer, [1], SaveBest(tmp_path))
    assert trainer.steps == 0

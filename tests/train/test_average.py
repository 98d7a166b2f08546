"""`Trainer(ema=)`, against the formula in float64."""

import copy
import pickle
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import fluxlet as fl
from fluxlet import data, optim
from fluxlet.core.tracing.collector import collector_paused
from tests.oracle import assert_close
from tests.train.toys import Scripted, StopAt, classifier, examples, loss, mean_trainer

pytestmark = pytest.mark.usefixtures("quick_compilation")

ONE, NAN = np.float32([1]), np.float32([np.nan])


def average(trainer, name="w"):
    return float(trainer.ema.model[name].value)


def bits(model):
    return {path: np.asarray(array).tobytes() for path, array in fl.state(model).items()}


def test_it_moves_once_for_each_update():
    trainer = mean_trainer(optim.Chain(optim.AccumGrad(2), optim.Descent(1)), ema=0.5)
    trainer.model["w"].set_value(8.0)  # As a load after the Trainer was made.
    seen = []
    for batch in (ONE, NAN, ONE, NAN, ONE):
        trainer.step(batch)
        seen.append(average(trainer))
    trainer.ema.decay = 0.75
    for _ in range(2):  # The second has nothing to apply.
        trainer.optimizer.flush()
    assert (seen, average(trainer)) == ([8, 8, 7.5, 7.5, 7.5], 0.75 * 7.5 + 0.25 * 6)
    assert trainer.compilations == 1
    with pytest.raises(RuntimeError, match="moves inside its step"):
        trainer.ema.update()


def test_an_average_that_the_user_has_filled_is_kept():
    trainer = mean_trainer(optim.Descent(1), ema=0.5)
    fl.load_state(trainer.ema.model, {"w": np.float32(5)})
    trainer.step(ONE)
    assert average(trainer) == 2


def test_sharded_it_follows_the_formula_and_resumes_to_the_bit(tmp_path):
    class Oracle(fl.callbacks.Callback):
        def on_step(self, trainer, metrics):
            for path, value in fl.state(trainer.model).items():
                share = 0.25 if path in fl.params(trainer.model).paths else 1
                expected[path] += share * (np.asarray(value) - expected[path])

    def run(*callbacks, seed=0):
        options = {"ema": 0.75, "devices": "all", "shard": "params"}
        trainer = fl.Trainer(classifier(seed=seed), loss, optim.Adam(0.1), **options)
        loader = data.DataLoader(examples(24), 8, shuffle=True)
        trainer.fit(loader, steps=5, callbacks=callbacks, checkpoint=tmp_path / str(len(callbacks)))
        return trainer

    expected = {path: np.float64(value) for path, value in fl.state(classifier()).items()}
    unbroken = run(Oracle(), StopAt(-1))
    for path, value in fl.state(unbroken.ema.model).items():
        assert_close(value, expected[path])
    assert unbroken.ema.model[0].weight.sharding == unbroken.model[0].weight.sharding
    run(StopAt(2))
    assert bits(run(StopAt(-1), seed=1).ema.model) == bits(unbroken.ema.model)
    alone = fl.Trainer(fl.load_state(classifier(), expected), loss, optim.Adam())
    scores = unbroken.evaluate([examples(8)], model=unbroken.ema.model)
    assert_close(scores["loss"], alone.evaluate([examples(8)])["loss"])


def two_weights(dtype=np.float32, **options):
    model = {"w": fl.Param(np.ones((), dtype)), "base": fl.Param(np.ones((), dtype)).freeze()}
    total = lambda m: (m["w"] + m["base"]).astype(np.float32)  # noqa: E731
    return fl.Trainer(model, total, optim.Descent(1), **options)


def test_a_frozen_param_takes_no_room_until_it_trains_and_is_then_followed_for_good(tmp_path):
    trainer = two_weights(ema=0.5, save="trainable")
    trainer.step()
    trainer.model["base"].set_value(4.0)
    assert trainer.ema.model["base"].value is trainer.model["base"].value
    trainer.save(tmp_path / "run")
    assert [name for name in load_file(tmp_path / "run") if "ema/" in name] == ["trainer/ema/w"]
    for change, expected in ((fl.unfreeze, 3.5), (fl.freeze, 3.25)):
        change(trainer.model["base"])
        trainer.step()
        assert average(trainer, "base") == expected
    trainer.load(tmp_path / "run")
    trainer.step()
    assert (average(trainer), average(trainer, "base")) == (-0.25, 4)


def test_one_that_was_taken_earlier_has_the_frozen_weights_of_now(tmp_path):
    trainer = two_weights(ema=1)
    best = fl.callbacks.SaveBest(tmp_path / "best", model=(taken := trainer.ema.model))
    trainer.step()
    for base in (4.0, 6.0):
        trainer.model["base"].set_value(base)
        assert trainer.evaluate([()], model=taken)["loss"] == 1 + base
    trainer.model["base"].set_value(8.0)
    trainer.fit([()], callbacks=[best], progress=False)
    assert load_file(tmp_path / "best") == {"w": 1, "base": 8}


def test_what_is_given_in_place_of_its_model_is_refused_at_once():
    trainer = two_weights(ema=0.5)
    for slip in (trainer.ema, "ema"):
        with pytest.raises(TypeError, match=r"such as trainer\.ema\.model"):
            fl.callbacks.SaveBest("best", model=slip)
        with pytest.raises(TypeError, match=r"such as trainer\.ema\.model"):
            trainer.evaluate([()], model=slip)


def test_in_half_precision_it_keeps_its_digits_through_files_and_copies(tmp_path):
    trainer = two_weights(jnp.bfloat16, ema=0.999)
    trainer.step()
    trainer.save(tmp_path / "run")
    (loaded := two_weights(jnp.bfloat16, ema=0.5)).load(tmp_path / "run")
    for twin in (loaded, copy.deepcopy(trainer)):
        twin.step()
        assert_close(twin.ema.state()["w"].value, 0.999 * 0.999 - 0.001, 1e-6)
        assert average(twin) == 0.99609375
    assert average(trainer) == 1


@pytest.mark.parametrize(("dtype", "patience"), [(np.float32, 2), (jnp.bfloat16, 9)])
def test_restore_best_takes_it_back_too_even_after_resuming(dtype, patience, tmp_path):
    for epochs, losses in ((3, (2, 1, 3)), (4, (3,)), (4, ())):
        trainer = mean_trainer(optim.Descent(1), dtype=dtype, ema=0.999)
        stopping = fl.callbacks.EarlyStopping(patience=patience, restore_best=True)
        options = {"callbacks": [stopping], "checkpoint": tmp_path / "run", "progress": False}
        trainer.fit([ONE], epochs, validation=Scripted(*losses), **options)
        assert (trainer.steps, trainer.model["w"].value) == (epochs, -2)
        assert_close(1000 * trainer.ema.state()["w"].value, -0.999 - 2, 1e-5)
    trainer.step(ONE)
    assert_close(1000 * stopping.best_average["w"], -0.999 - 2, 1e-5)


def plain_loss(w):
    return w.value


def test_it_is_pickled_with_its_trainer_and_freed_with_it():
    trainer = fl.Trainer(fl.Param(0.0), plain_loss, optim.Descent(1), ema=0.5)
    twin = pickle.loads(pickle.dumps(trainer))
    twin.model.set_value(2.0)
    twin.step()
    assert (twin.ema.model.value, trainer.ema.model.value) == (1.5, 0)
    with collector_paused():
        kept, twin = weakref.ref(twin.ema.model), None
        assert kept() is None


def test_a_file_and_a_trainer_of_which_only_one_has_an_average(tmp_path):
    path, options = tmp_path / "run", {"checkpoint": tmp_path / "run", "progress": False}
    mean_trainer(optim.Descent(1)).fit([ONE], 2, **options)
    trainer = mean_trainer(optim.Descent(1), ema=0.5)
    with pytest.warns(UserWarning, match="begins at the file's weights"):
        trainer.fit([ONE], 3, **options)
    assert average(trainer) == -2.5
    with pytest.warns(UserWarning, match="ema.decay is 0.9 in the script, but 0.5"):
        mean_trainer(optim.Descent(1), ema=0.9).fit([ONE], 3, **options)
    before, trainer = path.read_bytes(), mean_trainer(optim.Descent(1))
    with pytest.warns(UserWarning, match="which is not loaded"):
        trainer.load(path)
    for each in (trainer, mean_trainer(optim.Descent(1))):
        with pytest.raises(ValueError, match=r"Make the Trainer with ema=0\.5"):
            each.fit([ONE], 9, **options)
    assert (trainer.steps, trainer.ema, path.read_bytes()) == (3, None, before)


@pytest.mark.parametrize("decay", [True, 99.9, "0.9"])
def test_the_decay_is_checked(decay):
    with pytest.raises((TypeError, ValueError), match="decay"):
        mean_trainer(optim.Descent(), ema=decay)

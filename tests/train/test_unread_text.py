import numpy as np
import pytest

import fluxlet as fl
from fluxlet import data, losses, nn, optim

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.arange(6, dtype=np.float32)[:, None] / 6
WORDS = ["a", "bb", "ccc", "dddd", "eeeee", "ffffff"]
COLUMNS = {
    "strings": WORDS,
    "an array": np.array(WORDS),
    "tokens": [list(word) for word in WORDS],
    "some missing": [None, *WORDS[1:]],
    "dates": np.arange(6).astype("datetime64[D]"),
}


def trainer_of(loss, **options):
    return fl.Trainer(nn.Dense(1, 1, init=nn.init.ones), loss, optim.Descent(0.1), **options)


@pytest.mark.parametrize(
    ("name", "devices"), [*((name, None) for name in COLUMNS), ("an array", "all")]
)
def test_a_column_that_the_loss_never_reads_compiles_nothing(name, devices):
    traces = []

    def loss(model, batch):
        traces.append(len(batch["text"]))
        return losses.mse(model(batch["x"]), 2 * batch["x"])

    loader = data.DataLoader({"text": COLUMNS[name], "x": X}, 2)
    trainer, weight, bias = trainer_of(loss, devices=devices), 1.0, 0.0
    trainer.fit(loader, validation=loader, progress=False)
    assert (trainer.compilations, traces) == (1, [2, 2])
    for x in X.reshape(3, 2):
        error = (weight - 2) * x + bias
        weight, bias = weight - 0.2 * (error * x).mean(), bias - 0.2 * error.mean()
    assert trainer.model.weight.value.item() == pytest.approx(weight)


def catching(texts):
    try:
        return len(texts[0])
    except Exception:
        return -1


READERS = {
    "an item": lambda texts: len(texts[0]),
    "joined": lambda texts: len("".join(texts)),
    "compared": lambda texts: texts == ["bb"],
    "searched": lambda texts: "bb" in texts,
    "printed": lambda texts: len(f"{texts}"),
    "its type": lambda texts: isinstance(texts, list),
    "as an array": lambda texts: int(np.char.str_len(texts)[0]),
    "by a method in C": lambda texts: list.count(texts, "bb"),
    "with errors caught": catching,
}


@pytest.mark.parametrize("name", READERS)
def test_a_loss_that_reads_the_text_gets_each_batch_s_own(name):
    read = READERS[name]
    trainer = trainer_of(lambda model, texts: 0 * model.bias.sum() + read(texts))
    for texts in (["a"], ["bb"]):
        assert trainer.step(texts) == read(texts)


def test_reading_one_column_leaves_another_unread():
    trainer = trainer_of(lambda model, task, names: 0 * model.bias.sum() + len(task[0]))
    assert [trainer.step(["abc"], [word]) for word in WORDS] == [3] * 6
    assert trainer.compilations == 1


def test_an_error_of_the_loss_is_its_own_and_marks_nothing_as_read():
    trainer = trainer_of(lambda model, batch: model(batch["x"]).sum())
    with pytest.raises(KeyError, match="x") as caught:
        trainer.step({"text": ["a"]})
    assert caught.value.__context__ is None
    for word in WORDS:
        trainer.step({"text": [word], "x": X})
    assert trainer.compilations == 1

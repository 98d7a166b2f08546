"""Small models and data that the Trainer's tests share."""

import itertools

import jax.numpy as jnp
import numpy as np
import optax

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim
from tests.oracle import normal

NUMBERS = np.arange(10, dtype=np.float32)
ONE = [np.float32([1])]
FEW, MANY, NONE = (np.int32([row]) for row in ([0, -100, -100, -100], [1] * 4, [-100] * 4))


def examples(count, seed=0):
    x = normal(count, 4, seed=seed)
    return x, x[:, :3].argmax(axis=1).astype(np.int32)


def classifier(dropout=0.0, seed=0):
    fl.seed(seed)
    layers = [nn.Dense(4, 8, bias=False), nn.BatchNorm(8, ops.relu), nn.Dense(8, 3)]
    return nn.Chain(*layers, *[nn.Dropout(dropout)] * (dropout > 0))


def loss(model, x, y):
    logits = model(x)
    return losses.cross_entropy(logits, y), {"accuracy": losses.accuracy(logits, y)}


def mse(model, x, y):
    return losses.mse(model(x), y)


def mean_trainer(rule, start=0.0, dtype=np.float32, **options):
    """One weight, whose loss and gradient are the mean of the batch."""
    w = fl.Param(np.array(start, dtype))
    return fl.Trainer(
        {"w": w}, lambda m, x: (x * (1 + m["w"] - m["w"].detach())).mean(), rule, **options
    )


def logits(*values):
    """A model that gives every token the same two scores."""
    return fl.Param(np.float32(values or [0, 0]))


def token_scores(logits, labels):
    return jnp.broadcast_to(logits.value, (*labels.shape, 2))


def shuffled(seed=0, batch_size=2):
    return data.DataLoader(NUMBERS, batch_size, shuffle=True, seed=seed)


def snapshot(trainer):
    """Every array of the model and the optimiser, as bytes."""
    arrays = fl.state({"model": trainer.model, "optimizer": trainer.optimizer.state})
    return {name: np.asarray(array).tobytes() for name, array in arrays.items()}


class Scripted:
    """A loader whose one batch is the next of `values` at each pass."""

    def __init__(self, *values):
        self.values = list(values)

    def __iter__(self):
        yield np.float32([self.values.pop(0)])


class StopAt(fl.callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, metrics):
        if trainer.steps == self.step:
            trainer.stop()


def convolutional(seed=0):
    fl.seed(seed)
    convolution = nn.Conv((3, 3), 2, 8, padding="same", bias=False)
    body = [convolution, nn.BatchNorm(8, ops.relu), nn.MaxPool((2, 2)), nn.flatten]
    return nn.Chain(*body, nn.Dropout(0.25), nn.Dense(72, 3))


def pictures(count):
    return normal(count, 6, 6, 2), np.arange(count, dtype=np.int32) % 3


def picture_run(checkpoint=None, callbacks=(), source=None, seed=0, **options):
    """Batches of 20, 20 and 7. The Trainer, and what must not depend on the devices."""
    rule = optim.Chain(optim.ClipGlobalNorm(1), optim.AdamW(0.01, eps=1e-3))
    trainer = fl.Trainer(convolutional(seed), loss, rule, **options)
    loader = data.DataLoader(source or pictures(47), 20, shuffle=True)
    saving = {"checkpoint": checkpoint, "checkpoint_every": checkpoint and 1}
    history = trainer.fit(loader, 2, callbacks=callbacks, **saving)
    return trainer, {"history": history["loss"]} | trainer.evaluate(data.DataLoader(pictures(7), 7))


def optax_run(folder, **options):
    """With a Param that is thawed, and then has its state taken away again by a load."""
    model = [fl.Param(np.ones((2, 8), np.float32)), fl.Param(np.ones((1, 8), np.float32)).freeze()]
    rule = optim.from_optax(optax.sgd(optax.linear_schedule(0.5, 0.1, 4), 0.9))
    trainer = fl.Trainer(model, lambda m, x: ((m[0][0] * m[1] - x) ** 2).mean(), rule, **options)
    rows, found = data.DataLoader(np.arange(128, dtype=np.float32).reshape(16, 8) / 99, 8), []
    trainer.save(folder / "optax")
    for _ in range(2):
        trainer.load(folder / "optax")
        fl.unfreeze(model)
        found += trainer.fit(rows, 2, progress=False)["loss"]
    return {"optax": found}


def stream_run(folder, **options):
    """Stopped after 3 of 5 steps over an endless stream, and run again. What all must agree on."""

    def endless():
        yield from (np.full(8, n % 11, np.float32) for n in itertools.count())

    for stop in (3, None):
        w, rule = fl.Param(np.zeros(8, np.float32)), optim.Descent(0.5)
        trainer = fl.Trainer(w, lambda w, x: ((w - x) ** 2).mean(), rule, ema=0.5, **options)
        best = fl.callbacks.SaveBest(folder / "best", model=trainer.ema.model)
        saving = {"callbacks": [StopAt(stop), best], "checkpoint": folder / "stream"}
        trainer.fit(
            data.DataLoader(endless, 8), steps=5, validate_every=2, progress=False, **saving
        )
    rows = data.DataLoader(np.arange(11, dtype=np.float32), 8, shuffle=True)
    return {
        "rows": trainer.history["loss"],
        "best": fl.load(folder / "best", fl.Param(np.zeros(8, np.float32))).value.tolist(),
        "predicted": trainer.predict(rows, lambda w, x: x + w[0], model=trainer.ema.model).tolist(),
    }

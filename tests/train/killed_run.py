"""A training script in two phases, which `test_checkpoint.py` kills and runs again."""

import sys

import jax

import fluxlet as fl
from fluxlet import data, optim
from tests.train.toys import classifier, examples, loss


def run(checkpoint, callbacks=(), seed=0):
    model = classifier(dropout=0.2, seed=seed)
    rate = optim.schedules.cosine(0.05, 30)
    rule = optim.Chain(optim.AccumGrad(3), optim.ClipGlobalNorm(1), optim.AdamW(rate))
    trainer = fl.Trainer(model, lambda m, x, y: loss(m, x + noise(), y), rule, precision="f16")
    options = {"checkpoint": checkpoint, "checkpoint_every": 2, "progress": False}
    first = data.DataLoader(examples(56), 8, shuffle=True, workers=2)
    trainer.fit(first, 2, callbacks=callbacks, **options)
    fl.freeze(model[0])
    trainer.optimizer.scale_lr(0.5)
    second = data.DataLoader(examples(40, seed=1), 8, shuffle=True)
    plateau = fl.callbacks.ReduceOnPlateau(patience=2, min_delta=9)
    trainer.fit(second, 4, callbacks=[plateau, *callbacks], **options)
    return trainer


def noise():
    return 0.1 * jax.random.normal(fl.next_key())


class Announce(fl.callbacks.Callback):
    """Says when a step is done, and waits at `last` so that the kill cannot come too late."""

    def __init__(self, last):
        self.last = last

    def on_step(self, trainer, metrics):
        print(trainer.steps, flush=True)
        if trainer.steps >= self.last:
            sys.stdin.read()


if __name__ == "__main__":
    run(sys.argv[1], [Announce(int(sys.argv[2]))])

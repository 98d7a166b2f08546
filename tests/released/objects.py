"""What is pickled with each release, and what the copies must then compute.

`python -m tests.released.objects FOLDER`, run on a release, writes the files that it lacks.
Pickles name the functions and classes of this file, so those must stay.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim
from fluxlet.optim import schedules
from tests.nn.cases import CASES, output
from tests.oracle import normal
from tests.released import resuming

X, Y = normal(12, 4, seed=1), normal(12, 2, seed=2)


class Own(fl.Module):
    """A user's model, with a tie, a Buffer, a frozen layer and transformed layers."""

    def __init__(self):
        self.first = fl.remat(nn.Dense(4, 4, ops.gelu))
        self.tied = nn.Dense(4, 4, init=self.first.function.weight.T)
        self.compiled = fl.jit(fl.freeze(nn.Dense(4, 4)))
        self.mapped = fl.vmap(nn.Dense(4, 2))
        self.offset = fl.Buffer(np.float32([1, 2]))

    def __call__(self, x):
        return self.mapped(self.compiled(self.tied(self.first(x)))) + self.offset


def loss(model, x, y):
    return losses.mse(model(x), y), {"error": losses.mae(model(x), y)}


def loader():
    return data.DataLoader((X, Y), 4)


def network():
    # A bias before the norm would have only rounding for a gradient, which Adam makes a full step.
    return nn.Chain(nn.Dense(4, 6, bias=False), nn.BatchNorm(6), ops.relu, nn.Dense(6, 2))


def models():
    """Pairs of a model and its input."""
    found = {case.code: (case.build(), case.x) for case in CASES}
    found["a user's"] = Own(), X
    found["bf16"] = fl.bf16(nn.Dense(4, 2)), X
    found["pinned"] = fl.trainmode(nn.BatchNorm(4)), X
    found["GPT2"] = fl.models.GPT2(11, 8, 4, 2, 1), np.array([[1, 5, 2]])
    found["ResNet's block"] = fl.models.ResNet(18).layer1[0].bn1, normal(1, 2, 2, 64)
    return found


def rules():
    bare = [getattr(optim, name) for name in optim.__all__]
    kinds = [cls for cls in bare if isinstance(cls, type) and issubclass(cls, optim.Rule)]
    found = {
        "Chain": optim.Chain(optim.ClipGlobalNorm(1.0), optim.AdamW(schedules.cosine(0.1, 9))),
        "Groups": optim.Groups((is_bias, optim.Descent(0.1)), default=optim.Adam(0.01)),
        "AccumGrad": optim.Chain(optim.AccumGrad(2), optim.Momentum(0.1)),
    }
    made = (optim.Rule, optim.Chain, optim.Groups, optim.AccumGrad)
    return found | {cls.__name__: cls(0.1) for cls in kinds if cls not in made}


def is_bias(path, _):
    return path.endswith("bias")


def trainers():
    """Each has trained for an epoch and a step."""
    settings = {
        "plain": (optim.Adam(0.01), {}),
        "scheduled": (rules()["Chain"], {}),
        "accumulating": (optim.Chain(optim.AccumGrad(3), optim.Momentum(0.1)), {}),
        "f16": (optim.Descent(0.01), {"precision": "f16"}),
    }
    found = {key: fl.Trainer(network(), loss, r, **more) for key, (r, more) in settings.items()}
    for trainer in found.values():
        stopping = fl.callbacks.EarlyStopping("loss", patience=5)
        trainer.fit(loader(), callbacks=[stopping], progress=False)
        trainer.step(X[:4], Y[:4])
    return found


def optimisers():
    """Triples of a model, its optimiser and its average, after a step."""
    model = network()
    optimizer, average = optim.setup(rules()["Chain"], model), optim.EMA(model, 0.5)
    found = {"with an average": (model, optimizer, average)}
    stepped(found["with an average"])
    return found


def called(pair):
    return [output(*pair)]


def applied(rule):
    model = nn.Dense(4, 2, init=normal(4, 2))
    optimizer = optim.setup(rule, model)
    for _ in range(2):
        optimizer.update(fl.gradient(lambda m: losses.mse(m(X), Y), model))
    return [param.value for param in fl.params(model)]


def fitted(trainer):
    history = trainer.fit(loader(), progress=False)
    return [trainer.steps, history["loss"], history["error"], trainer.model(X)]


def stepped(triple):
    model, optimizer, average = triple
    optimizer.update(fl.gradient(lambda m: losses.mse(m(X), Y), model))
    average.update()
    return [model(X), average.model(X)]


KINDS = {
    "models": (models, called),
    "rules": (rules, applied),
    "trainers": (trainers, fitted),
    "optimisers": (optimisers, stepped),
    "paused_trainers": (resuming.paused_trainers, resuming.continued),
    "running_trainers": (resuming.running_trainers, resuming.continued_from_file),
}
"""For each file, what makes its objects and what uses one."""


def results(kind, thing):
    return [np.asarray(x).astype(np.float64) for x in KINDS[kind][1](thing)]


def write(folder):
    fl.seed(0)
    for kind, (make, _) in KINDS.items():
        if Path(folder, f"{kind}.pickle").exists():
            continue
        stored = {name: pickle.dumps(thing) for name, thing in make().items()}
        entries = {
            name: (raw, [x.tolist() for x in results(kind, pickle.loads(raw))])
            for name, raw in stored.items()
        }
        Path(folder, f"{kind}.pickle").write_bytes(pickle.dumps(entries))


if __name__ == "__main__":
    from tests.released import objects  # So that the pickles do not name `__main__`.

    objects.write(sys.argv[1])

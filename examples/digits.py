"""Trains a small ResNet on scikit-learn's handwritten digits. Needs the `digits` extra."""

import argparse

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--width", type=int, default=32, help="channels in each convolution")
options = parser.parse_args()


def conv(before, after, activation=None):
    convolution = nn.Conv((3, 3), before, after, padding="same", bias=False)
    return nn.Chain(convolution, nn.BatchNorm(after, activation))


def residual(width):
    body = nn.Chain(conv(width, width, ops.relu), conv(width, width))
    return nn.Chain(nn.SkipConnection(body), ops.relu)


def loss(model, images, labels):
    logits = model(images)
    return losses.cross_entropy(logits, labels), {"accuracy": losses.accuracy(logits, labels)}


fl.seed(0)
model = nn.Chain(
    conv(1, options.width, ops.relu),
    residual(options.width),
    nn.MaxPool((2, 2)),
    residual(options.width),
    nn.GlobalMeanPool(),
    nn.Dense(options.width, 10),
)
print(model)

train, held_out = data.digits()
# Without a last, smaller batch the step compiles once.
loader = data.DataLoader(train, batch_size=32, shuffle=True, partial=False)
rate = optim.schedules.one_cycle(1e-2, options.epochs * len(loader))
trainer = fl.Trainer(model, loss, optim.AdamW(rate))
trainer.fit(loader, epochs=options.epochs)
result = trainer.evaluate(data.DataLoader(held_out, batch_size=120))
print(f"held-out accuracy {result['accuracy']:.2%}")

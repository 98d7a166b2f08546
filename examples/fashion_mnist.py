"""Trains a convolutional network on the 60,000 images of Fashion-MNIST."""

import argparse

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder with the data set's four files")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--precision", choices=["bf16", "f16"], help="by default float32")
options = parser.parse_args()


def conv(channels):
    convolution = nn.Conv((3, 3), ..., channels, padding="same", bias=False)
    return nn.Chain(convolution, nn.BatchNorm(channels, ops.relu))


def loss(model, images, labels):
    logits = model(images)
    return losses.cross_entropy(logits, labels), {"accuracy": losses.accuracy(logits, labels)}


fl.seed(0)
model = nn.Chain(
    conv(16),
    nn.MaxPool((2, 2)),
    conv(32),
    conv(32),
    nn.MaxPool((2, 2)),
    nn.flatten,
    nn.Dropout(0.2),
    nn.Dense(..., 128, ops.relu),
    nn.Dense(128, 10),
)
fl.autosize(model, (1, 28, 28, 1))

train, test = data.fashion_mnist(options.data)
loader = data.DataLoader(train, batch_size=100, shuffle=True)
rate = optim.schedules.one_cycle(5e-3, options.epochs * len(loader))
trainer = fl.Trainer(model, loss, optim.AdamW(rate), precision=options.precision)
trainer.fit(loader, epochs=options.epochs)
print(f"test accuracy {trainer.evaluate(data.DataLoader(test, batch_size=100))['accuracy']:.2%}")

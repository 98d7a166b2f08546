"""Squeezes Fashion-MNIST through 32 numbers and saves a picture. Needs the `plot` extra."""

import argparse

import numpy as np
from matplotlib.image import imsave

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", help="a folder with the data set's four files")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--output", default="autoencoder.png")
options = parser.parse_args()


def loss(model, images):
    return losses.binary_cross_entropy(model(images), images)


fl.seed(0)
model = nn.Chain(
    encoder=nn.Chain(
        nn.Conv((4, 4), 1, 16, ops.relu, stride=2, padding="same"),
        nn.Conv((4, 4), 16, 32, ops.relu, stride=2, padding="same"),
        nn.flatten,
        nn.Dense(7 * 7 * 32, 32),
    ),
    decoder=nn.Chain(
        nn.Dense(32, 7 * 7 * 32, ops.relu),
        lambda x: x.reshape(-1, 7, 7, 32),
        nn.ConvTranspose((4, 4), 32, 16, ops.relu, stride=2, padding="same"),
        nn.ConvTranspose((4, 4), 16, 1, stride=2, padding="same"),
    ),
)

(train, _), (test, _) = data.fashion_mnist(options.data)
trainer = fl.Trainer(model, loss, optim.Adam(3e-3))
trainer.fit(data.DataLoader(train, batch_size=100, shuffle=True), epochs=options.epochs)
print(f"test loss {trainer.evaluate(data.DataLoader(test, batch_size=100))['loss']:.4f}")

originals = test[:12]
rebuilt = np.asarray(ops.sigmoid(fl.jit(model)(originals)))
picture = np.block([list(row[..., 0]) for row in (originals, rebuilt)])
imsave(options.output, np.kron(picture, np.ones((3, 3))), cmap="gray", vmin=0, vmax=1)
print(f"saved {options.output}: originals above, reconstructions below")

"""Trains a new head for Fashion-MNIST on a frozen, pretrained ResNet. Needs the `models` extra."""

import argparse

import jax
import numpy as np

import fluxlet as fl
from fluxlet import data, losses, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="timm/resnet18.a1_in1k", help="a Hugging Face id or a folder"
)
parser.add_argument("--data", help="a folder with Fashion-MNIST's four files")
parser.add_argument("--images", type=int, default=10_000, help="how many to train and test on")
parser.add_argument("--size", type=int, default=96, help="the size that images are enlarged to")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--output", default="fashion_resnet.safetensors")
parser.add_argument("--folder", help="also writes the model here, for fl.models.load")
options = parser.parse_args()

# ImageNet's, by which the pretrained network's inputs were normalised.
MEAN = np.float32([[[[0.485, 0.456, 0.406]]]])
STD = np.float32([[[[0.229, 0.224, 0.225]]]])


def loss(model, grey, labels):
    large = jax.image.resize(grey, (len(grey), options.size, options.size, 1), "bilinear")
    logits = model((large - MEAN) / STD)  # Broadcasting gives each colour the grey.
    return losses.cross_entropy(logits, labels), {"accuracy": losses.accuracy(logits, labels)}


fl.seed(0)
model = fl.models.load(options.model, classes=10)
fl.freeze(model)  # No backward pass through it, and its BatchNorm statistics hold.
fl.unfreeze(model.fc if isinstance(model, fl.models.ResNet) else model.head)

train, test = (
    (x[: options.images], y[: options.images]) for x, y in data.fashion_mnist(options.data)
)
trainer = fl.Trainer(model, loss, optim.Adam(3e-3))
trainer.fit(data.DataLoader(train, batch_size=50, shuffle=True), epochs=options.epochs)
print(f"test accuracy {trainer.evaluate(data.DataLoader(test, batch_size=50))['accuracy']:.1%}")
fl.save(options.output, model)
if options.folder:
    fl.models.save(options.folder, model)

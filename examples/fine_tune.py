"""Fine-tunes a network that knows the digits 0 to 4, so that it tells 5 to 9 apart."""

import argparse

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=8, help="in each of the three phases")
epochs = parser.parse_args().epochs


def five_digits(split, first):
    images, labels = split
    chosen = (first <= labels) & (labels < first + 5)
    return data.DataLoader((images[chosen], labels[chosen] - first), batch_size=32, shuffle=True)


def loss(model, images, labels):
    logits = model(images)
    return losses.cross_entropy(logits, labels), {"accuracy": losses.accuracy(logits, labels)}


fl.seed(0)
train, test = data.digits()
backbone = nn.Chain(
    nn.Conv((3, 3), 1, 32, padding="same", bias=False),
    nn.BatchNorm(32, ops.relu),
    nn.MaxPool((2, 2)),
    nn.flatten,
    nn.Dense(512, 64, ops.relu),
)
pretraining = fl.Trainer(nn.Chain(backbone, nn.Dense(64, 5)), loss, optim.AdamW(3e-3))
pretraining.fit(five_digits(train, 0), epochs, progress=False)

# A new head on the old backbone. Each update is the clipped mean of two batches' gradients.
model = nn.Chain(backbone, nn.Dense(64, 5))
rule = optim.Chain(optim.AccumGrad(2), optim.ClipGlobalNorm(1.0), optim.AdamW(1e-2))
trainer = fl.Trainer(model, loss, rule)
new_train, new_test = five_digits(train, 5), five_digits(test, 5)

fl.freeze(backbone)
trainer.fit(new_train, epochs, validation=new_test, progress=False)

fl.unfreeze(backbone)
trainer.optimizer.adjust(lr=3e-3)
trainer.optimizer.scale_lr(0.5, within=backbone)
history = trainer.fit(new_train, epochs, validation=new_test, progress=False)

print(history)
print(trainer.optimizer)
print(f"test accuracy {history['val_accuracy'][-1]:.2%}")

"""Train a small convolutional network with the installed Fluxlet, to check an installation.

The argument, "native" or "xla", says what the convolutions must run on.
"""

import sys
from pathlib import Path

import jax
import numpy as np

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim


def loss(model: nn.Chain, x: jax.Array, y: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    logits = model(x)
    return losses.cross_entropy(logits, y), {"accuracy": losses.accuracy(logits, y)}


def stripes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy images whose label says which way their stripes run."""
    labels = np.arange(count) % 2
    across = np.indices((8, 8))[labels, :, :, None] % 2
    noise = np.random.default_rng(count).normal(0, 0.3, across.shape)
    return (across + noise).astype(np.float32), labels


package, environment = Path(fl.__file__).resolve().parent, Path(sys.prefix).resolve()
assert package.is_relative_to(environment), f"{package} is not the installed package"
assert (package / "py.typed").is_file(), "py.typed was not installed"
print(fl.info())

example = np.ones((2, 8, 8, 8), np.float32), np.ones((3, 3, 8, 8), np.float32)
route = "native" if "custom_call @fluxlet" in jax.jit(ops.conv).lower(*example).as_text() else "xla"
assert route == sys.argv[1], f"convolutions run on {route}, not {sys.argv[1]}"
assert route == "native" or "failed at installation" in fl.info().kernels, "no reason is given"

fl.seed(0)
model = nn.Chain(
    nn.Conv((3, 3), 1, 8, padding="same"),
    nn.BatchNorm(8, ops.relu),
    nn.MaxPool((2, 2)),
    nn.Conv((3, 3), 8, 8, ops.relu, padding="same"),
    nn.GlobalMeanPool(),
    nn.Dense(8, 2),
)
trainer = fl.Trainer(model, loss, optim.Adam(1e-2))
trainer.fit(data.DataLoader(stripes(512), 32, shuffle=True), epochs=5, progress=False)
accuracy = trainer.evaluate(data.DataLoader(stripes(128), 32))["accuracy"]
assert accuracy > 0.95, f"held-out accuracy is only {accuracy:.1%}"
print(f"Held-out accuracy {accuracy:.1%} on {route} convolutions")

"""A Wasserstein GAN with a gradient penalty learns a ring of eight clusters of points."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from fluxlet import nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4000)
options = parser.parse_args()

BATCH, NOISE, CRITIC_STEPS = 128, 8, 5
ANGLES = np.arange(8) * np.pi / 4
CENTRES = np.float32(2 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]))


def network(inputs, outputs):
    hidden = (nn.Dense(before, 64, ops.relu) for before in (inputs, 64, 64))
    return nn.Chain(*hidden, nn.Dense(64, outputs))


def normal(*shape):
    return jax.random.normal(fl.next_key(), shape)


def critic_loss(critic, real, fake):
    between = real + jax.random.uniform(fl.next_key(), (BATCH, 1)) * (fake - real)
    slopes = fl.gradient(lambda points: critic(points).sum(), between)
    penalty = (jnp.sqrt((slopes**2).sum(-1) + 1e-12) - 1) ** 2
    return critic(fake).mean() - critic(real).mean() + 0.1 * penalty.mean()


def generator_loss(generator):
    return -critic(generator(normal(BATCH, NOISE))).mean()


def improve_critic(_, centres):
    real, fake = centres + 0.05 * normal(BATCH, 2), generator(normal(BATCH, NOISE))
    loss, grads = fl.value_and_gradient(critic_loss, critic, real, fake)
    critic_optimizer.update(grads)
    return None, loss


@fl.jit
def step():
    centres = jax.random.choice(fl.next_key(), CENTRES, (CRITIC_STEPS, BATCH))
    _, critic_losses = fl.scan(improve_critic, None, centres)
    generator_optimizer.update(fl.gradient(generator_loss, generator))
    return critic_losses.mean()


fl.seed(0)
generator, critic = network(NOISE, 2), network(2, 1)
generator_optimizer, critic_optimizer = (
    optim.setup(optim.Adam(optim.schedules.cosine(1e-3, updates), betas=(0.5, 0.9)), model)
    for model, updates in ((generator, options.steps), (critic, CRITIC_STEPS * options.steps))
)
for done in range(1, options.steps + 1):
    loss = step()
    if done % 500 == 0:
        print(f"step {done}: critic loss {loss:.3f}")

points = np.asarray(fl.jit(lambda: generator(normal(2000, NOISE)))())
distances = np.linalg.norm(points[:, None] - CENTRES, axis=-1)
print(f"{np.mean(distances.min(1) < 0.3):.0%} of the generated points lie within 0.3 of a centre")
print("points by nearest centre:", np.bincount(distances.argmin(1), minlength=8))

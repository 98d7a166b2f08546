"""Losses that arrange embeddings by distance."""

import jax
import jax.numpy as jnp

from fluxlet._checks import check_not_traced
from fluxlet.core.types import ArrayLike
from fluxlet.losses._arguments import paired, reduced
from fluxlet.ops.activations import relu


def contrastive(
    prediction: ArrayLike, target: ArrayLike, *, margin: float = 1.0, reduction: str = "mean"
) -> jax.Array:
    """`(1 - target) * d**2 + target * max(0, margin - d)**2` for the distances `d` of pairs.

    `prediction` holds the distances. `target` is 0 for a similar pair and 1 for a dissimilar one.
    """
    distance, apart = paired("contrastive", prediction, target)
    return reduced((1 - apart) * distance**2 + apart * relu(margin - distance) ** 2, reduction)


def triplet(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> jax.Array:
    """`max(0, |anchor - positive| - |anchor - negative| + margin)`, by the last axis's `p`-norm.

    `eps` is added to each difference, so that equal embeddings have a finite gradient. With `swap`,
    the negative's distance is from the positive wherever that is nearer to it than the anchor.
    """
    check_not_traced("triplet", "p", p)

    def distance(one: ArrayLike, other: ArrayLike) -> jax.Array:
        return jnp.linalg.norm(jnp.subtract(*paired("triplet", one, other)) + eps, p, axis=-1)

    near, far = distance(anchor, positive), distance(anchor, negative)
    if swap:
        far = jnp.minimum(far, distance(positive, negative))
    return reduced(relu(near - far + margin), reduction)

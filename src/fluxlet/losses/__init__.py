"""Losses, called as `loss(prediction, target, *, reduction="mean")`.

`reduction` is `"mean"`, `"sum"` or `"none"`. Classes lie along the last axis. A target is never
broadcast against a prediction, unless it is a scalar. Half precision is widened, so a loss is at
least float32.
"""

from fluxlet.losses._ctc import ctc
from fluxlet.losses.binary import binary_cross_entropy, binary_focal, hinge, squared_hinge
from fluxlet.losses.classification import accuracy, cross_entropy, focal, kl_divergence, nll
from fluxlet.losses.embedding import contrastive, triplet
from fluxlet.losses.regression import huber, mae, mse, msle, poisson
from fluxlet.losses.segmentation import dice, tversky

__all__ = [
    "accuracy",
    "binary_cross_entropy",
    "binary_focal",
    "contrastive",
    "cross_entropy",
    "ctc",
    "dice",
    "focal",
    "hinge",
    "huber",
    "kl_divergence",
    "mae",
    "mse",
    "msle",
    "nll",
    "poisson",
    "squared_hinge",
    "triplet",
    "tversky",
]

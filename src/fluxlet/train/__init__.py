"""The Trainer: compiled steps, epochs, checkpoints and sharding."""

from fluxlet.train import callbacks, distributed
from fluxlet.train.history import History
from fluxlet.train.trainer import Trainer

__all__ = ["History", "Trainer", "callbacks", "distributed"]

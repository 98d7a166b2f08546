"""Code that `Trainer.fit` calls after each step or epoch."""

from fluxlet.train.callbacks.base import Callback
from fluxlet.train.callbacks.loggers import CSVLogger, TensorBoard
from fluxlet.train.callbacks.monitors import EarlyStopping, ReduceOnPlateau, SaveBest

__all__ = ["CSVLogger", "Callback", "EarlyStopping", "ReduceOnPlateau", "SaveBest", "TensorBoard"]

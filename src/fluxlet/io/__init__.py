"""Saving and loading models."""

from fluxlet.io.checkpoint import load, save
from fluxlet.io.export import export
from fluxlet.io.torch.load import load_torch

__all__ = ["export", "load", "load_torch", "save"]

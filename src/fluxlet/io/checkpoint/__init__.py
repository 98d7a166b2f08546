"""Fluxlet's own files, which are safetensors with a manifest."""

from fluxlet.io.checkpoint.reading import load
from fluxlet.io.checkpoint.writing import save

__all__ = ["load", "save"]

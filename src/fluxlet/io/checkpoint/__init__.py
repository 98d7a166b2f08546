"""Fluxlet's own files, which are safetensors with a manifest."""

from fluxlet.io.checkpoint.file import load, save

__all__ = ["load", "save"]

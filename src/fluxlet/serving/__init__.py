"""`fl.inference`: a model compiled over weights that never change."""

from fluxlet.serving.compiled import inference

__all__ = ["inference"]

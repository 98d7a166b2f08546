"""Pretrained models, written with the public layers."""

from fluxlet.models.gpt import GPT2, gpt2
from fluxlet.models.residual import ResNet, resnet

__all__ = ["GPT2", "ResNet", "gpt2", "resnet"]

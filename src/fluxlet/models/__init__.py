"""Pretrained models, written with the public layers."""

from fluxlet.models.text.gpt2 import GPT2, gpt2
from fluxlet.models.vision.resnet import ResNet, resnet

__all__ = ["GPT2", "ResNet", "gpt2", "resnet"]

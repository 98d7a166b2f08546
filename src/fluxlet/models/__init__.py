"""Pretrained models, written with the public layers."""

# Importing an architecture's file registers it.
from fluxlet.models import state_dicts as _state_dicts  # noqa: F401
from fluxlet.models.loading import load
from fluxlet.models.saving import save
from fluxlet.models.text import bert as _bert  # noqa: F401
from fluxlet.models.text import llama as _llama  # noqa: F401
from fluxlet.models.text import t5 as _t5  # noqa: F401
from fluxlet.models.text import whisper as _whisper  # noqa: F401
from fluxlet.models.text.gpt2 import GPT2, gpt2
from fluxlet.models.vision import convnext as _convnext  # noqa: F401
from fluxlet.models.vision import vit as _vit  # noqa: F401
from fluxlet.models.vision.resnet import ResNet, resnet

__all__ = ["GPT2", "ResNet", "gpt2", "load", "resnet", "save"]

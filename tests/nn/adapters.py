"""What the tests of LoRA share."""

import numpy as np

import fluxlet as fl


def moved(model):
    """With adapters that are no longer zero."""
    rng = np.random.default_rng(1)
    for path, param in fl.params(model).items():
        if path.endswith("lora.b"):
            param.set_value(rng.normal(0, 0.3, param.shape))
    return model


def training(model):
    return [path for path, param in fl.params(model).items() if param.trainable]

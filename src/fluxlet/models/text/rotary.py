"""The rotary positions that a configuration asks for."""

import math

import numpy as np

from fluxlet import nn
from fluxlet.models.config import Config

_ORIGINAL = "original_max_position_embeddings"


def rotary_of(config: Config, head_size: int) -> nn.RotaryPositions:
    # Older files have rope_theta and rope_scaling, and newer ones rope_parameters.
    rope = config.section(
        "rope_scaling" if config.settings.get("rope_scaling") else "rope_parameters"
    )
    if config.has(_ORIGINAL):  # transformers lets it override the section's.
        rope.settings[_ORIGINAL] = config.integer(_ORIGINAL, None)
    for settings in (config, rope):
        if settings.has("partial_rotary_factor"):
            settings.require(partial_rotary_factor=1)
    base = (rope if rope.has("rope_theta") else config).number("rope_theta", 10_000)
    scale = rope.choice("rope_type" if rope.has("rope_type") else "type", "default", _SCALINGS)
    if scale is None:
        return nn.RotaryPositions(base)
    rates = base ** -(np.arange(0, head_size, 2) / head_size)
    return nn.RotaryPositions(base, frequencies=scale(rates, rope))


def _linear(rates: np.ndarray, rope: Config) -> np.ndarray:
    return rates / rope.number("factor", None)


def _llama3(rates: np.ndarray, rope: Config) -> np.ndarray:
    """Slows the pairs that made few turns over the original context, and blends in between."""
    turns = rates * rope.integer(_ORIGINAL, None) / (2 * math.pi)
    few, many = rope.number("low_freq_factor", None), rope.number("high_freq_factor", None)
    kept = np.interp(turns, [few, many], [0, 1])
    return kept * rates + (1 - kept) * _linear(rates, rope)


_SCALINGS = {"default": None, "linear": _linear, "llama3": _llama3}

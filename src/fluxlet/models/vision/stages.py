"""The settings that convolutional networks in transformers' layout share."""

from collections.abc import Sequence

from fluxlet.models.config import Config


def stages_of(
    config: Config, widths: Sequence[int], depths: Sequence[int]
) -> list[tuple[int, int]]:
    """Each stage's channels and number of blocks. The arguments are the defaults."""
    widths, depths = config.integers("hidden_sizes", widths), config.integers("depths", depths)
    stored = [config.stored_depth(f"encoder.stages.{index}.layers") for index in range(len(widths))]
    if list(depths) != stored:
        config.refuse("depths", f"depths={stored}, which hidden_sizes and the weights have")
    return [
        (config.checked_size(w, "hidden_sizes"), d) for w, d in zip(widths, depths, strict=True)
    ]

"""Whisper's view of sound: the logarithm of the power in each band of the mel scale."""

import numpy as np

from fluxlet.core.types import ArrayLike
from fluxlet.models.config import Config

_HIGHEST_HZ = 8000
_DECADES = 8  # Anything this much quieter than a clip's peak counts as silence.
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and then logarithmic.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


class LogMel:
    """A waveform to `(frames, mels)`, as a `preprocessor_config.json` prescribes."""

    def __init__(self, config: Config) -> None:
        config.require(dither=0, padding_value=0, padding_side="right")
        self.rate = config.integer("sampling_rate", 16_000)
        self.seconds = config.integer("chunk_length", 30)
        self.span, self.hop = config.integer("n_fft", 400), config.integer("hop_length", 160)
        self.mels = config.integer("feature_size", 80)

    def __call__(self, waveform: ArrayLike) -> np.ndarray:
        samples = self._checked(waveform)
        whole = np.pad(samples, (0, self.seconds * self.rate - len(samples)))
        centred = np.pad(whole, self.span // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.span)[:: self.hop][:-1]
        power = abs(np.fft.rfft(frames * np.hanning(self.span + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(power @ self._filters(), 1e-10))
        return (np.maximum(levels, levels.max() - _DECADES) / 4 + 1).astype(np.float32)

    def _filters(self) -> np.ndarray:
        """`(frequencies, mels)`: overlapping triangles of equal area."""
        highest = _KNEE_MELS + np.log(_HIGHEST_HZ / _KNEE_HZ) / _LOG_STEP
        mels = np.linspace(0, highest, self.mels + 2)
        factors = np.where(
            mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
        )
        corners = np.lib.stride_tricks.sliding_window_view(_KNEE_HZ * factors, 3)
        hertz = np.linspace(0, self.rate // 2, self.span // 2 + 1)
        return np.stack([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners], 1)

    def _checked(self, waveform: ArrayLike) -> np.ndarray:
        samples = np.asarray(waveform)
        if samples.ndim != 1:
            raise ValueError(
                f"Expected a list of waveforms, each (samples,); got one of {samples.shape}. "
                "Write [waveform] for a single one, and average the channels of stereo."
            )
        if not np.issubdtype(samples.dtype, np.floating):
            raise TypeError(
                f"Expected samples as floats from -1 to 1; got {samples.dtype}. Divide 16-bit "
                "ones by 32768."
            )
        if len(samples) > self.seconds * self.rate:
            raise ValueError(
                f"Whisper hears at most {self.seconds} s; got {len(samples)} samples, or "
                f"{len(samples) / self.rate:.1f} s at {self.rate} Hz. Resample the sound to that "
                "rate, and cut a longer one into pieces."
            )
        if not np.isfinite(samples).all():
            raise ValueError("Expected finite samples; the waveform has NaN or infinity.")
        return samples.astype(np.float64)

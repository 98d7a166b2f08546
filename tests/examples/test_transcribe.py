import wave

import numpy as np
import pytest

import fluxlet as fl
from tests.models.folders import save_tokenizer, save_whisper

pytestmark = pytest.mark.usefixtures("quick_compilation")


def tone(rate, seconds):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 4


def write_wav(path, channels, rate, width):
    silence = 128 if width == 1 else 0
    whole = np.round(np.stack(channels, 1) * 2 ** (8 * width - 1)).astype("<i4") + silence
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), width, rate, 0, "NONE", ""))
        file.writeframes(whole.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    save_whisper(folder, max_source_positions=1500, num_mel_bins=80)
    save_tokenizer(folder)
    return fl.models.load(folder)


@pytest.fixture
def transcribe(model, monkeypatch, run):
    """Gives the printed lines, and the waveforms that the model was given."""

    def transcribe(path):
        heard, preprocess = [], type(model).preprocess
        monkeypatch.setattr(
            type(model), "preprocess", lambda m, w: heard.extend(w) or preprocess(m, w)
        )
        monkeypatch.setattr(fl.models, "load", lambda name: model)  # One model compiles once.
        return run("transcribe.py", path, "--tokens", 3).splitlines(), list(heard)

    return transcribe


@pytest.mark.parametrize(
    ("rate", "width", "gains"),
    [(8_000, 1, [1]), (16_000, 2, [1]), (44_100, 3, [2, 0]), (48_000, 4, [0.5, 1.5])],
)
def test_any_wav_is_heard_as_mono_at_16_khz(model, transcribe, tmp_path, rate, width, gains):
    write_wav(tmp_path / "a.wav", [gain * tone(rate, 1) for gain in gains], rate, width)
    lines, [heard] = transcribe(tmp_path / "a.wav")
    np.testing.assert_allclose(heard[99:-99], tone(16_000, 1)[99:-99], atol=0.01)
    [ids] = fl.generate(model, model.preprocess([heard]), 3)
    assert lines == [" ".join(f"w{n}" for n in ids)]


def test_a_long_recording_is_cut_at_a_pause(transcribe, tmp_path):
    sound = np.concatenate([tone(8_000, 27), np.zeros(1_600), tone(8_000, 5)])
    write_wav(tmp_path / "a.wav", [sound], 8_000, 2)
    lines, (first, second) = transcribe(tmp_path / "a.wav")
    assert len(lines) == 2
    assert 27 < len(first) / 16_000 < 27.2
    assert len(first) + len(second) == 2 * len(sound)

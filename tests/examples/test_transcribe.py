import runpy
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import fluxlet as fl
from tests.models.folders import save_whisper

pytestmark = pytest.mark.usefixtures("quick_compilation")

EXAMPLE = Path(__file__).parents[2] / "examples" / "transcribe.py"


def tone(rate, seconds):
    return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 4


def write_wav(path, channels, rate, width):
    whole = np.round(np.stack(channels, 1) * 2 ** (8 * width - 1)).astype("<i4") + 128 * (
        width == 1
    )
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), width, rate, 0, "NONE", ""))
        file.writeframes(whole.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizers, folder = pytest.importorskip("tokenizers"), tmp_path_factory.mktemp("whisper")
    save_whisper(folder, max_source_positions=1500, num_mel_bins=80)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    words.save(str(folder / "tokenizer.json"))
    return fl.models.load(folder)


@pytest.fixture
def transcribe(model, monkeypatch, capsys):
    """Gives the printed lines, and the waveforms that the model was given."""

    def run(path):
        heard, preprocess = [], type(model).preprocess
        monkeypatch.setattr(
            type(model), "preprocess", lambda m, w: heard.extend(w) or preprocess(m, w)
        )
        monkeypatch.setattr(fl.models, "load", lambda name: model)  # One model compiles once.
        monkeypatch.setattr(sys, "argv", ["transcribe.py", str(path), "--tokens", "3"])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out.splitlines(), list(heard)

    return run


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

"""Writes down the speech in a WAV file with Whisper. Needs the `models` extra and SciPy."""

import argparse
import warnings

import numpy as np
from scipy import signal
from scipy.io import wavfile

import fluxlet as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="a WAV file of integer or float samples, at any rate")
parser.add_argument("--model", default="openai/whisper-tiny", help="a Hugging Face id or a folder")
parser.add_argument("--language", help="a code such as fr; by default it is detected")
parser.add_argument("--tokens", type=int, default=224, help="the most for each 30 seconds")
options = parser.parse_args()

warnings.filterwarnings("ignore", "Chunk .* not understood")  # Tags, which recorders add.
rate, samples = wavfile.read(options.file)
if samples.dtype == np.uint8:
    samples = samples / 128 - 1
elif np.issubdtype(samples.dtype, np.integer):  # SciPy shifts 24 bits to the top of 32.
    samples = samples / np.iinfo(samples.dtype).max
mono = samples.mean(1) if samples.ndim == 2 else samples

model = fl.models.load(options.model)
if options.language:
    model.generation_config["language"] = options.language
sound, second = signal.resample_poly(mono, model.sampling_rate, rate), model.sampling_rate

while len(sound):
    end = len(sound)
    if end > 30 * second:  # Whisper hears 30 s at once. Cut at the quietest tenth of the last five.
        loudness = abs(sound[25 * second : 30 * second]).reshape(50, -1).mean(1)
        end = 25 * second + int((loudness.argmin() + 0.5) * second / 10)
    [ids] = fl.generate(model, model.preprocess([sound[:end]]), options.tokens)
    print(model.tokenizer.decode(ids).strip())
    sound = sound[end:]

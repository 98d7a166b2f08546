"""Trains a character-level GPT on a text file, then prints samples.

For a public-domain text, install Debian's bible-kjv and run: bible -f mat1:1-rev22:21 > nt.txt
"""

import argparse
import json
import sys
import unicodedata
from pathlib import Path

import jax
import numpy as np

import fluxlet as fl
from fluxlet import data, losses, nn, ops, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--encoding", help="by default UTF-8, or what a byte-order mark says")
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--context", type=int, default=64, help="characters that the model sees")
parser.add_argument("--width", type=int, default=128, help="a multiple of 8")
parser.add_argument("--blocks", type=int, default=2)
parser.add_argument("--precision", choices=["bf16", "f16"], help="by default float32")
options = parser.parse_args()


class GPT(fl.Module):
    def __init__(self, vocabulary, width, blocks):
        small = nn.init.normal(std=0.02)
        self.embedding = nn.Embedding(vocabulary, width, init=small)
        self.blocks = [
            nn.TransformerBlock(width, 4, activation=ops.gelu_tanh, rotary=True, init=small)
            for _ in range(blocks)
        ]
        self.norm = nn.LayerNorm(width)
        self.head = nn.Dense(width, vocabulary, bias=False, init=self.embedding.weight.T)

    def __call__(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, causal=True)
        return self.head(self.norm(x))


def read_text(path, encoding):
    """The same text whichever system saved it: one kind of line end, one spelling of accents."""
    try:
        raw = path.read_bytes()
        text = raw.decode(encoding or json.detect_encoding(raw))  # Which reads byte-order marks.
    except (OSError, LookupError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    except UnicodeDecodeError as error:
        sys.exit(f"Cannot read {path}: {error}. Name its encoding, as in --encoding cp1252.")
    if "\0" in text:
        sys.exit(f"{path} holds NUL bytes. If it is text, try --encoding utf-16-le.")
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def loss(model, windows):
    return losses.cross_entropy(model(windows[:, :-1]), windows[:, 1:])


@fl.jit
def next_character(model, window):
    return jax.random.categorical(fl.next_key(), model(window)[:, -1] / 0.8)


def sample(model, prompts, length):
    for _ in range(length):
        following = np.asarray(next_character(model, prompts[:, -options.context :]))
        prompts = np.column_stack([prompts, following])
    return prompts[:, -length:]


text, span = read_text(options.file, options.encoding), options.context + 1
if len(text) < 10 * span:
    sys.exit(f"{options.file} has {len(text)} characters, and this context needs {10 * span}.")
alphabet = sorted(set(text))
numbers = {character: number for number, character in enumerate(alphabet)}
ids = np.fromiter(map(numbers.get, text), np.int32)
print(f"{len(ids):,} characters, {len(alphabet)} different")

# The last tenth is held out, and cut into windows that predict each of its characters once.
train, held_out = (
    np.lib.stride_tricks.sliding_window_view(part, span)
    for part in np.split(ids, [-len(ids) // 10])
)
held_out = held_out[:: options.context]
starts = np.random.default_rng(0).integers(len(train), size=16 * options.steps)

fl.seed(0)
model = GPT(len(alphabet), options.width, options.blocks)
rule = optim.AdamW(optim.schedules.one_cycle(4e-3, options.steps))
rule = optim.Chain(optim.ClipGlobalNorm(1.0), rule)
trainer = fl.Trainer(model, loss, rule, precision=options.precision)
trainer.fit(data.DataLoader(train[starts], batch_size=16))
result = trainer.evaluate(data.DataLoader(held_out, batch_size=16))
print(f"held-out loss {result['loss']:.3f} nats a character")

sys.stdout.reconfigure(errors="replace")
for row in sample(model, held_out[[0, -1]], 200):
    print("---\n" + "".join(alphabet[number] for number in row))

"""Tunes a chat model with LoRA to give the last reply of each chat. Needs the `models` extra."""

import argparse
import json
from pathlib import Path

import numpy as np

import fluxlet as fl
from fluxlet import data, losses, nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("chats", type=Path, help='JSON Lines: {"messages": [{"role", "content"}, ...]}')
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--output", type=Path, default="tuned")
options = parser.parse_args()
ROLES = ("system", "user", "assistant", "tool")


def example(number, line):
    try:
        *asked, reply = chat = json.loads(line)["messages"]
        if reply["role"] != "assistant" or any(m["role"] not in ROLES for m in asked):
            raise ValueError(f"roles must be among {ROLES}, and the last the assistant's")
        prompt, ids = (model.preprocess([part])["ids"][0] for part in (asked, chat))
    except (ValueError, KeyError, TypeError) as error:
        parser.error(f'line {number} is not a chat, {{"messages": [...]}} in UTF-8: {error!r}')
    return {"ids": ids[:-1], "next": np.where(np.arange(len(ids)) < len(prompt), -100, ids)[1:]}


def loss(model, batch):  # Padding comes last, so no real token sees it and no mask is needed.
    return losses.cross_entropy(model(batch["ids"]), batch["next"])


fl.seed(0)
model = nn.lora(fl.models.load(options.model), rank=8)
lines = enumerate(options.chats.read_bytes().splitlines(), 1)
if len(examples := [example(number, line) for number, line in lines if line.strip()]) < 2:
    parser.error(f"{options.chats} needs two chats or more, since some are held out")
train, held_out = data.split_obs(examples, at=len(examples) * 9 // 10, shuffle=True)
batching = {"collate": data.pad({"next": -100}), "bucket_by": lambda e: len(e["ids"])}
validation = data.DataLoader(held_out, 4, **batching)
trainer = fl.Trainer(model, loss, optim.AdamW(5e-4), save="trainable")
print(f"held-out loss before: {trainer.evaluate(validation)['loss']:.3f}")
batches = data.DataLoader(train, 4, shuffle=True, **batching)
trainer.fit(batches, options.epochs, checkpoint=f"{options.output}.adapter.safetensors")
print(f"held-out loss after: {trainer.evaluate(validation)['loss']:.3f}")
fl.models.save(options.output, nn.merge_lora(model))

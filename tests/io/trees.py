"""Small trees and hand-made files for the tests of saving."""

import json

import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from fluxlet import nn


def network():
    return nn.Chain(nn.Dense(3, 4), nn.BatchNorm(4), nn.Dropout(0.5), nn.Dense(4, 2))


def autoencoder(tied=True):
    encoder = nn.Dense(3, 3)
    decoder = nn.Dense(3, 3, init=encoder.weight.T) if tied else nn.Dense(3, 3)
    return {"encoder": encoder, "decoder": decoder}


def buffer(values, dtype):
    return fl.Buffer(jnp.asarray(np.asarray(values, dtype), dtype))


def bits(tree):
    """Each saved array's dtype, shape and bytes."""
    arrays = {name: np.asarray(array) for name, array in fl.state(tree).items()}
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in arrays.items()}


def split_file(path):
    """A safetensors file's header and the bytes after it."""
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    return json.loads(raw[8:end]), raw[end:]


def write_file(path, header, body, padding=0):
    text = json.dumps(header).encode() + b" " * padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)

import gzip
import io
import os
import pickle
import zipfile

import numpy as np
import pytest

import fluxlet as fl
from tests.io.trees import autoencoder, bits, split_file, write_file


@pytest.fixture
def refuse(path):
    """Saves a model, and gives a function that expects the file, as it then is, not to load."""
    fl.save(path, autoencoder())
    before = bits(target := autoencoder())

    def check(cause):
        with pytest.raises(ValueError, match=cause) as error:
            fl.load(path, target)
        assert str(path) in str(error.value)
        assert bits(target) == before

    return check


def zipped_pickle():
    with zipfile.ZipFile(memory := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return memory.getvalue()


OTHER_FILES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 99\n",
    "PyTorch pickle": zipped_pickle(),
    "a pickle, as PyTorch writes": pickle.dumps({"weight": [1.0]}, protocol=2),
    "gzip": gzip.compress(b"weights"),
    "web page": b"<!DOCTYPE html><html></html>",
    "not a safetensors file": b"epoch,loss\n1,0.5\n",
    "header claims 1,152,921,504,606,846,984 bytes": (2**60).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("cause", OTHER_FILES)
def test_another_kind_of_file_is_named(path, refuse, cause):
    path.write_bytes(OTHER_FILES[cause])
    refuse(cause)


def test_a_file_cut_anywhere_is_called_truncated(path, refuse):
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        refuse("truncated")


def test_a_flipped_bit_in_any_byte_is_noticed(path, refuse):
    raw, body = path.read_bytes(), len(split_file(path)[1])
    with open(path, "r+b", buffering=0) as file:
        for index, bit in enumerate(np.random.default_rng(0).integers(8, size=len(raw))):
            os.pwrite(file.fileno(), bytes([raw[index] ^ (1 << int(bit))]), index)
            in_array = index >= len(raw) - body
            refuse(r"\.\w+' fails its checksum" if in_array else "damaged|not a safet|newer")
            os.pwrite(file.fileno(), raw[index : index + 1], index)


def test_bytes_after_the_last_array_are_refused(path, refuse):
    path.write_bytes(path.read_bytes() + b"\n")
    refuse("1 bytes follow the last array")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("__metadata__", {"fluxlet.version": "3"}, "newer format version 3.*upgrade"),
        ("__metadata__", {"fluxlet.ties": "{}"}, "header fails its checksum"),
        ("encoder.weight", {"dtype": "I32"}, "header fails its checksum"),
        ("encoder.weight", {"shape": [2**40, 2**40]}, "header is damaged"),
        ("encoder.weight", {"shape": [-3, -3]}, "header is damaged"),
        ("encoder.weight", {"data_offsets": [4, 40]}, "header is damaged"),
        ("encoder.weight", {"data_offsets": "all"}, "header is damaged"),
        ("decoder.bias", {"shape": [2**38], "data_offsets": [48, 48 + 2**40]}, "header claims"),
        ("encoder.weight", {"dtype": "F8_E8M0", "shape": [36]}, "F8_E8M0"),
    ],
)
def test_an_edited_header_is_refused(path, refuse, name, changes, cause):
    header, body = split_file(path)
    header[name] |= changes
    write_file(path, header, body)
    refuse(cause)


def test_what_is_no_file_is_refused_without_waiting(path):
    with pytest.raises(FileNotFoundError):
        fl.load(path, autoencoder())
    with pytest.raises(IsADirectoryError):
        fl.load(path.parent, autoencoder())
    os.mkfifo(path)
    with pytest.raises(ValueError, match="pipe"):
        fl.load(path, autoencoder())

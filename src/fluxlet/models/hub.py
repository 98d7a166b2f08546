"""Finding a pretrained model's configuration and weights, in a folder or on Hugging Face."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from fluxlet.io.atomic_write import FilePath
from fluxlet.io.checkpoint.file import open_checkpoint

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def read_config(name: FilePath) -> dict[str, Any]:
    path = _find(name, "config.json")
    try:
        config = json.loads(path.read_bytes())  # From bytes, any Unicode encoding is recognised.
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"Expected a JSON object in {path}; got {type(config).__name__}.")
    return config


def read_weights(name: FilePath) -> dict[str, np.ndarray]:
    """Views of the file, which take no memory of their own."""
    with open_checkpoint(_find(name, "model.safetensors")) as file:
        return file.mapped()


def require(name: FilePath, config: dict[str, Any], **supported: Any) -> None:
    """Refuses a setting that would change the results without changing the weights' shapes."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise ValueError(
                f"The configuration of {name} has {key}={config[key]!r}; "
                f"Fluxlet builds only {key}={value!r}."
            )


def size(name: FilePath, config: dict[str, Any], key: str, default: int) -> int:
    value = config.get(key, default)
    if type(value) is not int or value < 1:
        raise ValueError(f"Expected a positive integer {key}; {name} has {value!r}.")
    return value


def _find(name: FilePath, filename: str) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise FileNotFoundError(
                f"{folder} has no {filename}. A model's folder holds config.json and "
                "model.safetensors; a pytorch_model.bin is a pickle, which Fluxlet never opens."
            )
        return folder / filename
    if isinstance(name, os.PathLike) or folder.exists() or not _HUB_ID.fullmatch(name):
        raise FileNotFoundError(f"Expected a folder or a Hugging Face id; got {str(name)!r}.")
    return _download(name, filename)


def _download(name: str, filename: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise ImportError(
            f"There is no folder {name!r}, and fetching it from Hugging Face needs the "
            "huggingface_hub package, which Fluxlet's `models` extra installs."
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(name, filename))
    except Exception as error:
        error.add_note(f"There is no folder {name!r}, so it was taken for a Hugging Face id.")
        raise

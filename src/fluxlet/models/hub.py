"""Finding a pretrained model's files, in a folder or on Hugging Face."""

import functools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from fluxlet.io.atomic_write import FilePath

Made = TypeVar("Made")
Settings: TypeAlias = dict[str, Any]
"""What a JSON file holds."""

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
GENERATION = "generation_config.json"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    GENERATION,
    "merges.txt",
    "normalizer.json",
    PREPROCESSOR,
    PROCESSOR,
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
"""The files that say how to prepare a model's inputs and how to generate. None of them is code."""

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Files:
    """The contents of a model's small files, which stay with it so that it can be saved whole."""

    def __init__(self, folder: Path, contents: dict[str, bytes]) -> None:
        self.folder, self.contents = folder, contents
        self.edited: dict[str, Settings] = {}
        """The settings, by file, that were handed out to be changed."""
        self._derived: dict[Callable[[Files], Any], Any] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        paths = [required(folder, CONFIG), *(folder / name for name in COMPANIONS)]
        return cls(folder, {path.name: path.read_bytes() for path in paths if path.is_file()})

    def settings(self, name: str) -> Settings:
        """What a JSON file holds; nothing if the model has no such file."""
        return parsed(self.contents.get(name, b"{}"), self.folder / name)

    def text(self, name: str) -> str:
        return self.contents[name].decode("utf-8-sig")

    def derived(self, make: "Callable[[Files], Made]") -> Made:
        """`make(self)`, computed once."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    def as_edited(self) -> Self:
        texts = {name: json.dumps(settings, indent=2) for name, settings in self.edited.items()}
        return type(self)(self.folder, self.contents | {n: t.encode() for n, t in texts.items()})

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.folder, self.contents), {"edited": self.edited}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A tokeniser is large, and copies of a model may as well share it.

    def __repr__(self) -> str:
        return f"Files({str(self.folder)!r})"


def parsed(data: bytes, path: Path) -> Settings:
    try:
        settings = json.loads(data)  # From bytes, any Unicode encoding is recognised.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read {path} as JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"Expected a JSON object in {path}; got {type(settings).__name__}.")
    return settings


def required(folder: Path, filename: str) -> Path:
    if not (folder / filename).is_file():
        raise FileNotFoundError(
            f"{folder} has no {filename}. A model's folder holds {CONFIG} and {WEIGHTS}, or the "
            f"files that {INDEX} lists; a pytorch_model.bin is a pickle, which Fluxlet never opens."
        )
    return folder / filename


def weight_files(folder: Path) -> list[Path]:
    """The one file of weights, or else those that the index lists."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [required(folder, WEIGHTS)]
    return [required(folder, name) for name in _shards(folder)]


def _shards(folder: Path) -> list[str]:
    listed = parsed((folder / INDEX).read_bytes(), folder / INDEX).get("weight_map")
    names = list(listed.values()) if isinstance(listed, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"Expected a weight_map to files of the same folder in {folder / INDEX}.")
    return list(dict.fromkeys(names))


def located(name: FilePath, revision: str | None = None, *, weights: bool = False) -> Path:
    """The folder `name`, or the one in Hugging Face's cache that has the small files of that id.

    The `weights` are fetched apart, so that a model that cannot be built costs no large download.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise ValueError(f"revision is for a Hugging Face id, but {str(name)!r} is a folder.")
        return folder
    if isinstance(name, os.PathLike) or folder.exists() or not _HUB_ID.fullmatch(name):
        raise FileNotFoundError(f"Expected a folder or a Hugging Face id; got {str(name)!r}.")
    folder = _fetched(name, CONFIG, revision).parent
    # The folder is named after the commit, so all files are of one version.
    fetch = functools.partial(_fetch_if_there, name, folder.name)
    for filename in COMPANIONS:
        fetch(filename)
    if weights and not fetch(WEIGHTS):
        for filename in _shards(folder) if fetch(INDEX) else [WEIGHTS]:
            _fetched(name, filename, folder.name)
    return folder


def _fetched(name: str, filename: str, revision: str | None) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ImportError(
            f"There is no folder {name!r}, and fetching it from Hugging Face needs the "
            "huggingface_hub package, which Fluxlet's `models` extra installs."
        ) from None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except Exception as error:
        error.add_note(f"There is no folder {name!r}, so it was taken for a Hugging Face id.")
        raise


def _fetch_if_there(name: str, commit: str, filename: str) -> bool:
    from huggingface_hub import errors, try_to_load_from_cache

    # The cache also remembers that a commit lacks a file.
    if (known := try_to_load_from_cache(name, filename, revision=commit)) is not None:
        return isinstance(known, str)
    try:
        return _fetched(name, filename, commit).is_file()
    except errors.EntryNotFoundError:
        return False

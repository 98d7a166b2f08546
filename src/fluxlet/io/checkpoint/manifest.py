"""Fluxlet's metadata in a safetensors file: the version, ties, checksums and a Trainer's record."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fluxlet.io.fingerprints import Fingerprint
from fluxlet.io.safetensors.file import CODES, Container, Entry
from fluxlet.io.ties import Tie

VERSION = 2
"""Only a file that leaves out frozen Params needs it. Any other is written as version 1."""

TRAINER_PREFIX = "trainer/"
"""What starts the name of each array that is a Trainer's, and not its model's."""

_PREFIX = "fluxlet."
_VERSION = "fluxlet.version"
_TIES = "fluxlet.ties"
_CHECKSUMS = "fluxlet.checksums"
_LEFT_OUT = "fluxlet.left_out"
_RECORD = "fluxlet.trainer"
_HEADER_CHECKSUM = "fluxlet.header_checksum"


@dataclass
class Manifest:
    """Empty for a file from another writer."""

    ties: dict[str, Tie] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    record: Any = None
    left_out: dict[str, Fingerprint] = field(default_factory=dict)


def encode_manifest(manifest: Manifest, entries: Mapping[str, Entry]) -> dict[str, str]:
    """The metadata. Its length does not depend on the checksums, so they can be filled in last."""
    metadata = {
        _VERSION: str(VERSION if manifest.left_out else 1),
        _TIES: _compact({name: tie._asdict() for name, tie in manifest.ties.items()}),
        _CHECKSUMS: _compact({name: f"{crc:08x}" for name, crc in manifest.checksums.items()}),
    }
    if manifest.left_out:
        prints = {name: [shape, f"{crc:08x}"] for name, (shape, crc) in manifest.left_out.items()}
        metadata[_LEFT_OUT] = _compact(prints)
    if manifest.record is not None:
        metadata[_RECORD] = _compact(manifest.record)
    return metadata | {_HEADER_CHECKSUM: _header_checksum(entries, metadata)}


def decode_manifest(container: Container) -> Manifest:
    """Raises if the file is newer than this library, or its header has changed."""
    metadata = {key: text for key, text in container.metadata.items() if key.startswith(_PREFIX)}
    if not metadata:
        return Manifest()
    version = metadata.get(_VERSION, "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"Cannot load {container.path}: it has the newer format version {version}, and this "
            f"Fluxlet reads up to version {VERSION}; upgrade Fluxlet"
        )
    recorded = metadata.pop(_HEADER_CHECKSUM, None)
    if recorded != _header_checksum(container.entries, metadata):
        raise ValueError(
            f"Cannot load {container.path}: its header fails its checksum, so it is damaged or "
            "has been edited"
        )
    left_out = json.loads(metadata.get(_LEFT_OUT, "{}"))
    return Manifest(
        {name: Tie(**tie) for name, tie in json.loads(metadata[_TIES]).items()},
        {name: int(crc, 16) for name, crc in json.loads(metadata[_CHECKSUMS]).items()},
        json.loads(metadata.get(_RECORD, "null")),
        {name: Fingerprint(tuple(shape), int(crc, 16)) for name, (shape, crc) in left_out.items()},
    )


def _header_checksum(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> str:
    # Offsets are left out, so that another tool may repack the file; the arrays' own checksums
    # catch a wrong one.
    arrays = {name: [CODES[entry.dtype], entry.shape] for name, entry in entries.items()}
    text = json.dumps([arrays, metadata], separators=(",", ":"), sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))

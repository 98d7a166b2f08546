"""What every pretrained architecture states, so that one loader and one writer serve them all."""

from collections.abc import Collection
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from fluxlet import nn
from fluxlet._jax_internals import ArrayType
from fluxlet.core import Module, Param
from fluxlet.core.handles import frames
from fluxlet.models.config import Config
from fluxlet.models.hub import Files, Settings
from fluxlet.tree import Tree

HeadKind: TypeAlias = Literal["language", "sequence", "token", "image"] | None

ARCHITECTURES: dict[str, type["Pretrained"]] = {}
"""By `model_type`."""

_STATISTICS = {"mean": "running_mean", "var": "running_var"}


class Head(NamedTuple):
    """What a model ends in. `classes` is 0 unless it classifies."""

    kind: HeadKind
    classes: int = 0


class Place(NamedTuple):
    """Where a file keeps one of our arrays: `split(file[name].transpose(axes), parts, -1)[part]`.

    The name lacks the architecture's `_prefix`.
    """

    name: str
    axes: tuple[int, ...] | None = None
    part: int = 0
    parts: int = 1


def blank(shape: tuple[int, ...]) -> Param:
    """A Param that has a shape but no numbers yet, and takes no memory. It serves as an `init`."""
    param = Param(np.float32(0))
    frames.write({param: ArrayType(shape, np.dtype(np.float32))})
    return param


def blank_embedding(vocab: int, size: int, padding: int | None = None) -> nn.Embedding:
    return nn.Embedding(vocab, size, padding_idx=padding, init=blank((vocab, size)))


class Pretrained(Module):
    """A model that `fl.models.load` builds and `fl.models.save` writes.

    Attributes:
        labels: The name of each class, if the head classifies.
    """

    _model_types: ClassVar[tuple[str, ...]] = ()
    _heads: ClassVar[dict[HeadKind, str]] = {}
    """transformers' class for each kind of head. The first is for a file that names none."""
    _prefix: ClassVar[str] = ""
    """What starts the stored name of each array outside the head, if there is a head."""
    _spellings: ClassVar[dict[str, str]] = {}
    """Runs of a path's parts, and what the file calls them. They are replaced in this order."""
    _module_spellings: ClassVar[dict[str, tuple[str, ...]]] = {}
    """Runs of a stored name that transformers renames as it loads. Several share out its rows."""
    _unused: ClassVar[tuple[str, ...]] = ()
    """Patterns of stored names that the model does without, such as buffers of constants."""
    _may_be_new: ClassVar[tuple[str, ...]] = ()
    """Layers besides the head that `classes=` makes afresh if the file lacks them."""

    _head_path: str = "head"
    """The name of the attribute that holds the head, or holds None if the model has none."""
    _head_kind: HeadKind = None
    labels: tuple[str, ...] | None = None
    _new_paths: tuple[str, ...] = ()
    """The layers that `classes=` made afresh."""
    _files: Files | None = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        ARCHITECTURES.update(dict.fromkeys(vars(cls).get("_model_types", ()), cls))

    @classmethod
    def _review(cls, config: Config) -> None:
        """Refuses settings that are not implemented, and gives others their usual keys.

        It is first called without the weights' shapes, before those are fetched.
        """
        config.require(quantization_config=None, is_causal=True, add_cross_attention=False)
        if config.settings.get("pruned_heads"):
            config.refuse("pruned_heads", "no pruned_heads")

    @classmethod
    def _from_config(cls, config: Config, head: Head) -> Self:
        """The model, with `blank` as the initialiser of its weights."""
        return cls(config, head)  # type: ignore[call-arg]

    def _parts(self) -> list[tuple[str | None, Tree]]:
        """What is printed: not the loader's own records."""
        return [(name, part) for name, part in vars(self).items() if not name.startswith("_")]

    def _stored_name(self, path: str) -> str:
        name = f".{path}."
        for ours, theirs in self._spellings.items():
            name = name.replace(f".{ours}.", f".{theirs}." if theirs else ".")
        return name[1:-1]

    def _place_of(self, path: str, layer: object) -> Place:
        """For the array at `path`, which is an attribute of `layer`."""
        stem, _, attribute = path.rpartition(".")
        if isinstance(layer, nn.BatchNorm) and attribute in _STATISTICS:
            return Place(self._stored_name(f"{stem}.{_STATISTICS[attribute]}"))
        if isinstance(layer, nn.Dense | nn.Conv) and attribute == "weight":
            # PyTorch has (out, in, *kernel), and we have (*kernel, in, out).
            return Place(self._stored_name(path), (*range(2, layer.weight.ndim), 1, 0))
        return Place(self._stored_name(path))

    def _aliases(self, names: Collection[str]) -> dict[str, str]:
        """Further names that transformers' state dict has for some of the stored `names`."""
        return {}

    def _changed_settings(self) -> Settings:
        """What a saved configuration must say, because the model may have been edited."""
        return {}

    def _head_and_new_paths(self) -> tuple[tuple[str], tuple[str, ...]]:
        return (self._head_path,), self._new_paths

    def _is_in_head(self, path: str) -> bool:
        return f"{path}.".startswith(f"{self._head_path}.")

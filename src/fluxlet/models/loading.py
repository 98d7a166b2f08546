"""Building a pretrained model from its files."""

import fnmatch
import json
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from fluxlet._jax_internals import ArrayType
from fluxlet.core import numpy_rng
from fluxlet.core.handles import frames
from fluxlet.io.atomic_write import FilePath
from fluxlet.models import hub, weights
from fluxlet.models.config import Config
from fluxlet.models.pretrained import ARCHITECTURES, Head, HeadKind, Pretrained
from fluxlet.models.weights import Slot, Stored
from fluxlet.ops.dropout import checked_probability

_SHORT_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
_HEAD_OF_CLASS: dict[str, HeadKind] = {
    "ForCausalLM": "language",
    "ForConditionalGeneration": "language",
    "ForMaskedLM": "language",
    "ForPreTraining": "language",
    "LMHeadModel": "language",
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForImageClassification": "image",
}
_NEW_WEIGHTS_DEVIATION = 0.02


def load(
    name: FilePath,
    *,
    classes: int | None = None,
    dtype: DTypeLike | None = None,
    dropout: float | None = None,
    revision: str | None = None,
) -> Any:
    """A pretrained model, with the head that its files have.

    Args:
        name: A Hugging Face id, or a folder as transformers or `fl.models.save` writes it.
        classes: Gives the model a new, untrained head with this many classes.
        dtype: The type of the weights, such as `"bf16"`; by default float32, whatever is stored.
        dropout: Replaces every rate of dropout.
        revision: A branch, tag or commit of the id.
    """
    return load_as(Pretrained, name, classes, dtype, dropout, revision)


def load_as(
    family: type[Pretrained],
    name: FilePath,
    classes: int | None = None,
    dtype: DTypeLike | None = None,
    dropout: float | None = None,
    revision: str | None = None,
    **settings: object,
) -> Any:
    """`load`, for only the architectures that derive from `family`, and with other `settings`."""
    precision = _checked_precision(dtype)
    classes = None if classes is None else _checked_classes(classes)
    dropout = None if dropout is None else float(checked_probability(dropout, "dropout"))
    # A model that cannot be built is refused before its weights are fetched.
    _architecture(hub.Files.read(hub.located(name, revision)), family)
    files = hub.Files.read(hub.located(name, revision, weights=True))
    architecture = _architecture(files, family)
    with weights.opened(hub.weight_files(files.folder), architecture._prefix) as arrays:
        shapes = {key: stored.entry.shape for key, stored in arrays.items()}
        config = Config(
            files.settings(hub.CONFIG) | settings, files.folder / hub.CONFIG, shapes, dropout
        )
        model = outlined(architecture, config, classes)
        _fill(model, arrays, precision, files.folder, new_head=classes is not None)
    edited = {hub.CONFIG: json.dumps(config.settings).encode()}
    model._files = hub.Files(files.folder, files.contents | edited)
    return model


def outlined(
    architecture: type[Pretrained], config: Config, classes: int | None = None
) -> Pretrained:
    """The model that `config` describes, with blank weights."""
    architecture._review(config)
    kind = _head_kind(architecture, config, replaced=classes is not None)
    labels = None if kind in (None, "language") else _labels(config, classes)
    model = architecture._from_config(config, Head(kind, len(labels or ())))
    model._head_kind, model.labels = kind, labels
    if classes is not None:  # It chooses transformers' loss, and was for the old head.
        config.settings.pop("problem_type", None)
    return model


def _architecture(files: hub.Files, family: type[Pretrained]) -> type[Pretrained]:
    config = Config.read(files, hub.CONFIG)
    # timm's files have an architecture and no type.
    kind = config.settings.get("model_type", config.settings.get("architecture"))
    known = sorted(name for name, cls in ARCHITECTURES.items() if issubclass(cls, family))
    if kind not in known:
        raise ValueError(
            f"Expected a model of the type {' or '.join(map(repr, known))}; "
            f"{config.path} has {kind!r}."
        )
    ARCHITECTURES[kind]._review(config)
    return ARCHITECTURES[kind]


def _head_kind(architecture: type[Pretrained], config: Config, *, replaced: bool) -> HeadKind:
    heads, names = architecture._heads, config.settings.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else next(iter(heads.values()))
    found = [kind for kind, its_class in heads.items() if name == its_class]
    found += [kind for ending, kind in _HEAD_OF_CLASS.items() if name.endswith(ending)]
    if replaced:
        wanted = ["token"] if found[:1] == ["token"] else ["sequence", "image"]
        if not (found := [kind for kind in heads if kind in wanted]):
            raise ValueError(f"{architecture.__name__} has no classification head; drop classes=.")
    if not found or found[0] not in heads:
        config.refuse("architectures", f"architectures among {list(heads.values())}, or classes=")
    return found[0]


def _labels(config: Config, classes: int | None) -> tuple[str, ...]:
    if classes is None and config.has("id2label"):
        names = config.section("id2label").settings
        if not names or names.keys() != set(map(str, range(len(names)))):
            config.refuse("id2label", "an id2label with the keys 0, 1, 2 and so on")
        return tuple(str(names[str(index)]) for index in range(len(names)))
    return tuple(f"LABEL_{index}" for index in range(classes or config.size("num_labels", 2)))


def _fill(
    model: Pretrained,
    arrays: Mapping[str, Stored],
    dtype: np.dtype,
    folder: Path,
    *,
    new_head: bool,
) -> None:
    slots = weights.slots_of(model)
    if new_head:
        model._new_paths = (model._head_path, *_absent(model._may_be_new, slots, arrays))
    new = [slot for slot in slots if any(_is_under(slot, path) for path in model._new_paths)]
    kept = [slot for slot in slots if not any(slot is other for other in new)]
    shapes = _offered(model, arrays, kept, new)
    if lines := weights.misfits(kept, shapes):
        raise ValueError(
            f"Cannot load {folder}: the weights do not fit {hub.CONFIG}.{weights.listed(lines)}"
        )
    weights.fill(kept, arrays, dtype)
    for slot in new:
        weights.put(slot.handle, _drawn(slot).astype(weights.type_for(slot.handle, dtype)))


def _offered(
    model: Pretrained, arrays: Mapping[str, Stored], kept: Sequence[Slot], new: Sequence[Slot]
) -> dict[str, tuple[int, ...]]:
    """The shapes of the stored arrays, but for those that the model may do without."""
    wanted, replaced = ({slot.place.name for slot in slots} for slots in (kept, new))
    drops_head = bool(new) and any(stored.in_base for stored in arrays.values())

    def is_spare(name: str) -> bool:
        is_unused = any(fnmatch.fnmatchcase(name, pattern) for pattern in model._unused)
        return is_unused or name in replaced or (drops_head and not arrays[name].in_base)

    return {n: stored.entry.shape for n, stored in arrays.items() if n in wanted or not is_spare(n)}


def _absent(paths: Sequence[str], slots: Sequence[Slot], arrays: Mapping[str, Stored]) -> list[str]:
    missing = [slot for slot in slots if slot.place.name not in arrays]
    return [path for path in paths if any(_is_under(slot, path) for slot in missing)]


def _is_under(slot: Slot, path: str) -> bool:
    return slot.path.startswith(f"{path}.")


def _drawn(slot: Slot) -> np.ndarray:
    """The first values of a new array. Biases and norms have theirs already."""
    if not isinstance(frames.outline(slot.handle), ArrayType):
        return np.asarray(slot.handle.value)
    return numpy_rng().normal(0, _NEW_WEIGHTS_DEVIATION, slot.handle.shape)


def _checked_precision(dtype: DTypeLike | None) -> np.dtype:
    named = _SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    for name in _SHORT_NAMES.values():
        if jnp.dtype(name) == (jnp.float32 if named is None else named):
            return jnp.dtype(name)
    raise ValueError(f"Expected a dtype among {list(_SHORT_NAMES)}; got {dtype!r}.")


def _checked_classes(classes: object) -> int:
    if isinstance(classes, bool) or not isinstance(classes, numbers.Integral) or int(classes) < 1:
        raise ValueError(f"Expected classes to be a positive integer; got {classes!r}.")
    return int(classes)

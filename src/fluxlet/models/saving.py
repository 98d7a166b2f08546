"""Writing a pretrained model as a folder that transformers opens."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from fluxlet.core import Module, modules
from fluxlet.io.atomic_write import FilePath, replacing
from fluxlet.models import hub, weights
from fluxlet.models.config import Config
from fluxlet.models.loading import outlined
from fluxlet.models.pretrained import Pretrained
from fluxlet.models.wrappers import unwrapped
from fluxlet.nn.quantization import dequantized

# The layers' options that change a result and no weight's shape.
_OPTIONS = (
    *("activation", "eps", "heads", "window", "scale"),
    *("base", "frequencies", "interleaved"),
    *("stride", "padding", "dilation", "flip", "ceil_mode"),
)


def save(folder: FilePath, model: Pretrained) -> None:
    """Writes a model from `fl.models.load` to a folder that both `load` and transformers open.

    The folder gets the configuration, the weights in the model's dtype, and the tokeniser's and
    preprocessor's files. No file is replaced until all are written. Quantized weights are written
    as the floats that they stand for.
    """
    model = dequantized(unwrapped(model))
    if not isinstance(model, Pretrained) or model._files is None:
        raise TypeError(
            "fl.models.save(folder, model) writes what fl.models.load returned; got a "
            f"{type(model).__name__} that has no configuration. Use fl.save for any other model."
        )
    files = model._files.as_edited()
    target, settings = Path(folder).expanduser(), _settings(model, files)
    _check_is_as_configured(model, settings)
    _check_no_leftovers(target, files)
    text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    with ExitStack() as drafts:
        for name, data in (files.contents | {hub.CONFIG: text.encode()}).items():
            file = drafts.enter_context(replacing(target / name))
            file.write(data)
            file.flush()
        # Last, so that it is the first to be completed: it is the likeliest to fill the disk.
        file = drafts.enter_context(replacing(target / hub.WEIGHTS))
        weights.write(file, weights.by_stored_name(model))


def _settings(model: Pretrained, files: hub.Files) -> hub.Settings:
    settings = files.settings(hub.CONFIG)
    for outdated in ("torch_dtype", "num_labels", "id2label", "label2id"):
        settings.pop(outdated, None)
    settings["architectures"] = [model._heads[model._head_kind]]
    settings["dtype"] = weights.slots_of(model)[0].handle.dtype.name
    if model.labels is not None:
        names = list(map(str, model.labels))
        settings["id2label"] = {str(index): name for index, name in enumerate(names)}
        settings["label2id"] = {name: index for index, name in enumerate(names)}
    return settings | model._changed_settings()


def _check_is_as_configured(model: Pretrained, settings: hub.Settings) -> None:
    """A reader builds the model from `settings`, so any other edit would be lost."""
    slots = weights.slots_of(model)
    shapes = {slot.place.name: slot.stored_shape for slot in slots if not slot.tied}
    twin = outlined(type(model), Config(dict(settings), "the model's configuration", shapes))
    expected = weights.slots_of(twin)
    lines = _other_layers(model, twin) or weights.misfits(expected, shapes)
    lines = lines or _other_options(model, twin)
    lines += [
        f"{s.place.name} is no longer tied" for s in expected if s.tied and s.place.name in shapes
    ]
    if lines:
        raise ValueError(
            "Cannot save: the model is no longer the one that its configuration describes. Save "
            "nn.merge_lora(model) if it has adapters, and get a new head from "
            f"fl.models.load(name, classes=n).{weights.listed(lines)}"
        )


def _other_layers(model: Pretrained, twin: Pretrained) -> list[str]:
    ours, built = modules(model), modules(twin)
    kinds: Sequence[tuple[str, type, type]] = [
        (path, type(ours.get(path)), type(built.get(path))) for path in built | ours
    ]
    return [f"{path} is a {a.__name__}, not a {b.__name__}" for path, a, b in kinds if a is not b]


def _other_options(model: Pretrained, twin: Pretrained) -> list[str]:
    built = modules(twin)
    return [
        f"{path}.{name} is {ours}, not {theirs}"
        for path, layer in modules(model).items()
        for name in _OPTIONS
        if (ours := _option(layer, name)) != (theirs := _option(built[path], name))
    ]


def _option(layer: object, name: str) -> object:
    """A function by its name, since a pickle may hold a copy of it. A layer is compared apart."""
    value = getattr(layer, name, None)
    return None if isinstance(value, Module) else getattr(value, "__name__", value)


def _check_no_leftovers(folder: Path, files: hub.Files) -> None:
    others = [n for n in hub.COMPANIONS if n not in files.contents and (folder / n).exists()]
    if others:
        raise FileExistsError(
            f"{folder} holds {', '.join(others)}, which this model lacks and would be read with. "
            "Choose another folder, or remove them."
        )

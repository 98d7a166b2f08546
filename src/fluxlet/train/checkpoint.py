"""A Trainer's checkpoint: the model as `fl.save` writes it, with all else that a run needs."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fluxlet.core import Buffer, Handle, assign, atomic, flags, load_flags, peek
from fluxlet.core.handles.random import PROCESS_STREAM
from fluxlet.io.checkpoint.file import open_checkpoint, write_checkpoint
from fluxlet.optim.engine import checkpoint
from fluxlet.train.batch_arguments import is_array
from fluxlet.train.journal import Journal
from fluxlet.train.progress import Means
from fluxlet.train.step import Step

Path = str | os.PathLike

_CALLBACKS, _OPTIMIZER = "callbacks/", "optimizer/"


def full_path(path: Path) -> str:
    """The one spelling of `path` by which a Trainer knows a file."""
    return os.path.abspath(os.path.expanduser(path))


def save(path: Path, step: Step, journal: Journal) -> None:
    """Write everything about a Trainer to `path`."""
    arrays: dict[str, Any] = _buffers(step)
    states = [[name, _encoded(state, arrays, name)] for name, state in journal.callback_states]
    record = {
        "steps": step.guard.counts().steps,
        "flags": flags(step.model),
        "generator": PROCESS_STREAM.bits.state,
        "optimizer": checkpoint.describe(step.optimizer),
        "history": journal.rows,
        "spent": journal.spent,
        "batches": journal.batches,
        "sums": journal.means.sums(),
        "calls": journal.calls,
        "callbacks": states,
    }
    collective = step.layout.spans_processes
    write_checkpoint(path, step.model, arrays=arrays, record=record, collective=collective)


def steps_in(path: Path) -> int:
    """The steps that the Trainer saved at `path` had made."""
    with open_checkpoint(path) as file:
        return _record(file, path)["steps"]


def load(path: Path, step: Step) -> Journal:
    """Fill a Trainer's model, optimiser and step from `path`, or raise and change nothing."""
    with open_checkpoint(path) as file:
        record, buffers = _record(file, path), _buffers(step)
        fill_model = file.prepare(step.model)
        saved = {name.removeprefix(_OPTIMIZER): entry for name, entry in file.arrays.items()}
        unused = _prefixed(checkpoint.unused_slots(step.optimizer, saved))
        shapes = _prefixed(checkpoint.full_shapes(step.optimizer)) | dict.fromkeys(unused, (0,))
        try:
            commits = checkpoint.prepare(step.optimizer, record["optimizer"])
            _check_arrays(file.arrays, buffers, shapes)
            journal = _journal(record, file)
        except ValueError as error:
            raise ValueError(f"{os.fspath(path)} does not fit this Trainer: {error}") from None
        commits += [slot.reset for slot in dict.fromkeys(unused.values()) if slot.in_use]
        with atomic():
            load_flags(step.model, record["flags"])
            fill_model()
            for name, buffer in buffers.items():
                if name not in unused:
                    assign({buffer: file.read(name, like=peek(buffer))}, owned=True)
            for commit in commits:
                commit()
            step.optimizer._prepare()
            PROCESS_STREAM.bits.state = record["generator"]
    return journal


def _prefixed(named: Mapping[str, Any]) -> dict[str, Any]:
    return {_OPTIMIZER + name: value for name, value in named.items()}


def _buffers(step: Step) -> dict[str, Buffer]:
    return step.state() | _prefixed(step.optimizer.state)


def _record(file: Any, path: Path) -> dict[str, Any]:
    if file.record is None:
        raise ValueError(
            f"{os.fspath(path)} holds a model but not a Trainer. Read its weights with "
            "fl.load(path, model), and give the Trainer's checkpoint another name."
        )
    return file.record


def _check_arrays(
    saved: Mapping[str, Any], buffers: Mapping[str, Buffer], shapes: Mapping[str, tuple]
) -> None:
    if ("loss_scale" in saved) != ("loss_scale" in buffers):
        raise ValueError("only one of the two has precision='f16'")
    faults = [f"{name} is missing" for name in buffers if name not in saved]
    for name, entry in saved.items():
        if name in buffers:
            dtype, shape = buffers[name].dtype, shapes.get(name, buffers[name].shape)
            if (entry.dtype, entry.shape) != (dtype, shape):
                faults.append(
                    f"{name} is {entry.dtype}{list(entry.shape)}, not {dtype}{list(shape)}"
                )
        elif not name.startswith(_CALLBACKS):
            faults.append(f"{name} is extra")
    if faults:
        raise ValueError("; ".join(faults))


def _journal(record: Mapping[str, Any], file: Any) -> Journal:
    return Journal(
        rows=record["history"],
        spent=record["spent"],
        batches=record["batches"],
        means=Means(finite_only=True, sums=record["sums"]),
        calls=record["calls"],
        callback_states=[(name, _decoded(state, file)) for name, state in record["callbacks"]],
    )


def _encoded(value: Any, arrays: dict[str, Any], owner: str) -> Any:
    """A callback's state as JSON. Its arrays are added to `arrays`."""
    if isinstance(value, Handle | np.generic) or is_array(value):
        name = f"{_CALLBACKS}{len(arrays)}"
        arrays[name] = value.value if isinstance(value, Handle) else value[...]
        return {"array": name}
    if isinstance(value, Mapping):
        return {"dict": [_encoded(list(pair), arrays, owner) for pair in value.items()]}
    if isinstance(value, list | tuple):
        parts = [_encoded(part, arrays, owner) for part in value]
        return parts if isinstance(value, list) else {"tuple": parts}
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{owner}.state_dict() holds a {type(value).__name__}; a checkpoint keeps only "
            "numbers, strings and arrays, in lists, tuples and dicts"
        )
    return value


def _decoded(value: Any, file: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(part, file) for part in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return file.read(content)
    return (dict if kind == "dict" else tuple)(_decoded(content, file))

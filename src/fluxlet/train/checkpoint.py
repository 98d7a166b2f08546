"""A Trainer's checkpoint: the model as `fl.save` writes it, with all else that a run needs."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from fluxlet.core import Buffer, Handle, Names, assign, atomic, flags, load_flags, peek
from fluxlet.core.arrays import is_array
from fluxlet.core.handles.random import PROCESS_STREAM
from fluxlet.io.atomic_write import FilePath
from fluxlet.io.checkpoint.reading import Checkpoint, open_checkpoint
from fluxlet.io.checkpoint.writing import write_checkpoint
from fluxlet.optim.engine.checkpoint import PreparedLoad, describe, prepare_load
from fluxlet.train.step import Step
from fluxlet.tree import Tree

Record = dict[str, Any]
"""JSON about a run. Only `"callbacks"`, a list of names and states, may hold arrays."""

T = TypeVar("T")

_AVERAGE, _CALLBACKS, _OPTIMIZER = "ema/", "callbacks/", "optimizer/"


def full_path(path: FilePath) -> str:
    """The one spelling of `path` by which a Trainer knows a file."""
    return os.path.abspath(os.path.expanduser(path))


def save_trainer(path: FilePath, step: Step, progress: Record) -> None:
    """Write the model, the optimiser and the state of `step` to `path`, with `progress`."""
    arrays: dict[str, Any] = _buffers(step)
    if step.ema:
        arrays |= {_AVERAGE + path: handle for path, handle in step.ema.state().items()}
    left_out = step.base.left_out(step.model) if step.base else {}
    # A callback that keeps the model's state holds these very arrays.
    frozen = {id(peek(h)): path for path, h in left_out.items() if h is h.base}
    states = [
        [name, _encoded(state, arrays, name, frozen)] for name, state in progress["callbacks"]
    ]
    record = {
        "steps": step.guard.counts().steps,
        "flags": flags(step.model),
        "generator": PROCESS_STREAM.bits.state,
        "optimizer": describe(step.pipeline),
        **({"ema": {"decay": step.ema.decay}} if step.ema else {}),
        **progress,
        "callbacks": states,
    }
    collective = step.strategy.spans_processes
    write_checkpoint(
        path, step.model, arrays=arrays, record=record, collective=collective, without=left_out
    )


def save_weights(path: FilePath, step: Step, model: Tree) -> None:
    """Write `model` as `fl.save` does, without the Params that `save_trainer` leaves out."""
    left_out = step.base.left_out(model) if step.base else {}
    write_checkpoint(path, model, collective=step.strategy.spans_processes, without=left_out)


def steps_in(path: FilePath) -> int:
    """The steps that the Trainer saved at `path` had made."""
    with open_checkpoint(path) as file:
        return _record(file, path)["steps"]


def load_trainer(path: FilePath, step: Step, parse: Callable[[Record], T]) -> T:
    """Fill `step` from `path`, and return its progress, parsed; or raise and change nothing."""
    with open_checkpoint(path) as file:
        record, buffers = _record(file, path), _buffers_in(file, step)
        fill_model = file.prepare(step.model)
        with _naming(path):
            optimizer = _prepare_optimizer(step, file)
            names = Names(step.model)
            states = [(name, _decoded(state, file, names)) for name, state in record["callbacks"]]
            progress = parse(record | {"callbacks": states})
            fill_average = _prepare_average(step, file, path)
        with atomic():
            step.forget_count()
            load_flags(step.model, record["flags"])
            fill_model()
            step.weighting.reset()
            for name, buffer in buffers.items():
                if name.removeprefix(_OPTIMIZER) not in optimizer.unused:
                    assign({buffer: file.read(name, like=peek(buffer))}, owned=True)
            optimizer.finish()
            fill_average()
            PROCESS_STREAM.bits.state = record["generator"]
    return progress


def check_keeps_average(path: FilePath, step: Step) -> None:
    """Raise if saving `step` to `path` would lose the average of the weights that is there."""
    with open_checkpoint(path) as file:
        if (saved := _record(file, path).get("ema")) and not step.ema:
            raise ValueError(
                f"{os.fspath(path)} holds an average of the weights, which fit would replace by "
                f"none. Make the Trainer with ema={saved['decay']}; or to drop the average, call "
                "trainer.load(path) and choose another checkpoint path."
            )


def check_replaceable(path: FilePath, step: Step) -> None:
    """Raise unless the file at `path` is an earlier state of the run that `step` belongs to."""
    try:
        with open_checkpoint(path) as file:
            file.prepare(step.model, any_base=True)
            with _naming(path):
                _prepare_optimizer(step, file)
            # A run keeps the seed of its random stream for life, and a load takes it over.
            if not np.array_equal(file.read("random")[:-1], np.asarray(step.stream.value)[:-1]):
                raise ValueError("It began with another seed, or another Trainer.")
    except ValueError as error:
        raise ValueError(
            f"{os.fspath(path)} holds another run, which fit would replace. Delete it, or choose "
            f"another checkpoint path.\n{error}"
        ) from None


@contextmanager
def _naming(path: FilePath) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)} does not fit this Trainer: {error}") from None


def _prepare_optimizer(step: Step, file: Checkpoint) -> PreparedLoad:
    shapes = {name.removeprefix(_OPTIMIZER): entry.shape for name, entry in file.arrays.items()}
    optimizer = prepare_load(step.pipeline, file.record["optimizer"], shapes)
    _check_arrays(file.arrays, _buffers_in(file, step), _prefixed(optimizer.shapes))
    return optimizer


def _prepare_average(step: Step, file: Checkpoint, path: FilePath) -> Callable[[], None]:
    """Check the file's average, and return what takes it up once the model is filled."""
    ema, saved = step.ema, file.record.get("ema")
    if ema is None:
        if saved:
            message = (
                "holds an average of the weights, which is not loaded: the Trainer has no ema="
            )
            warnings.warn(f"{os.fspath(path)} {message}", stacklevel=5)
        return lambda: None
    if not saved:
        message = "holds no average of the weights, so trainer.ema begins at the file's weights"
        warnings.warn(f"{os.fspath(path)} {message}", stacklevel=5)
    paths = [name.removeprefix(_AVERAGE) for name in file.arrays if name.startswith(_AVERAGE)]
    if unknown := set(paths) - Names(ema.model).handles.keys():
        raise ValueError(f"its average has {', '.join(sorted(unknown))}, which ours lacks")

    def fill() -> None:
        ema.load(paths, lambda name, like: file.read(_AVERAGE + name, like=like), owned=True)
        ema.decay = saved["decay"] if saved else ema.decay

    return fill


def _prefixed(named: Mapping[str, T]) -> dict[str, T]:
    return {_OPTIMIZER + name: value for name, value in named.items()}


def _buffers(step: Step) -> dict[str, Buffer]:
    return step.state() | _prefixed(step.pipeline.state())


def _buffers_in(file: Checkpoint, step: Step) -> dict[str, Buffer]:
    """Those that `file` must hold. The first release kept no weighting."""
    return {k: v for k, v in _buffers(step).items() if k != "weighting" or k in file.arrays}


def _record(file: Checkpoint, path: FilePath) -> Record:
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
        elif not name.startswith((_AVERAGE, _CALLBACKS)):
            faults.append(f"{name} is extra")
    if faults:
        raise ValueError("; ".join(faults))


def _encoded(value: Any, arrays: dict[str, Any], owner: str, frozen: Mapping[int, str]) -> Any:
    """A callback's state as JSON. Its arrays go to `arrays`, unless `frozen` has their ids."""
    if id(value) in frozen:
        return {"frozen": frozen[id(value)]}
    if isinstance(value, Handle | np.generic) or is_array(value):
        name = f"{_CALLBACKS}{len(arrays)}"
        arrays[name] = value.value if isinstance(value, Handle) else value[...]
        return {"array": name}
    if isinstance(value, Mapping):
        return {"dict": [_encoded(list(pair), arrays, owner, frozen) for pair in value.items()]}
    if isinstance(value, list | tuple):
        parts = [_encoded(part, arrays, owner, frozen) for part in value]
        return parts if isinstance(value, list) else {"tuple": parts}
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{owner}.state_dict() holds a {type(value).__name__}; a checkpoint keeps only "
            "numbers, strings and arrays, in lists, tuples and dicts"
        )
    return value


def _decoded(value: Any, file: Checkpoint, names: Names) -> Any:
    if isinstance(value, list):
        return [_decoded(part, file, names) for part in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "frozen":
        return cast(Handle, names.find(content)).value  # The load has checked that it is there.
    if kind == "array":
        return file.read(content)
    return (dict if kind == "dict" else tuple)(_decoded(content, file, names))

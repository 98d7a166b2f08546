"""A model as plain arrays and a pure function, for the rest of JAX."""

from collections.abc import Callable, Mapping
from typing import NoReturn

import jax

from fluxlet.core.arrays import as_array
from fluxlet.core.handles.frames import Cell, Frame
from fluxlet.core.handles.handle import Handle
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.handles.random import STREAM, RandomStream, using_stream
from fluxlet.core.model.modes import mode
from fluxlet.core.model.params import params_among, trainable_visits
from fluxlet.core.model.paths import Names
from fluxlet.core.tracing.packing import pack
from fluxlet.core.types import Contents, Outline
from fluxlet.tree import Tree

Arrays = dict[str, jax.Array]


def functional(model: Tree) -> tuple[Arrays, Arrays, Callable[..., tuple[Tree, Arrays]]]:
    """`(params, state, apply)`: two dicts of arrays by path, and a pure function of them.

    `apply(params, state, *args, training=False)` returns the output and the next state, and leaves
    the model alone. `state` holds the Buffers, the random state and the Params that do not train.
    To put the results back, use `fl.load_state(model, params | state)`.

    ```pycon
    >>> params, state, apply = fl.functional(nn.Dense(3, 1))
    >>> jax.grad(lambda params: apply(params, state, jnp.ones((2, 3)))[0].sum())(params)["bias"]
    Array([2.], dtype=float32)

    ```
    """
    live = {param for param in params_among(trainable_visits(model)) if param.trainable}
    stream, named = RandomStream(), Names(model).handles
    trained = {path: handle for path, handle in named.items() if handle.base in live}
    others = {path: handle for path, handle in named.items() if path not in trained}
    others[STREAM] = stream

    def call(
        args: tuple[object, ...], kwargs: dict[str, object], training: bool, frame: Frame
    ) -> tuple[Tree, Arrays]:
        with mode(training), using_stream(stream):
            arrays, packing = pack(model(*args, **kwargs), made_in=frame)
        if changed := [path for path, param in trained.items() if param.base in frame.written]:
            raise ValueError(f"apply cannot change {', '.join(changed)}; make it an fl.Buffer.")
        return packing.unpack(arrays), _values(others)

    def apply(
        params: Arrays, state: Arrays, /, *args: object, training: bool = False, **kwargs: object
    ) -> tuple[Tree, Arrays]:
        frame = _ClosedFrame()
        frame.values = _cells(trained, params, "params") | _cells(others, state, "state")
        return frame.run(call, args, kwargs, training, frame)

    with LOCK:
        return _values(trained), _values(others), apply


class _ClosedFrame(Frame):
    """A frame that has no values but those it was given."""

    def fetch(self, cell: Cell) -> NoReturn:
        raise ValueError(
            f"The model uses {cell!r}, which is not in its tree, so apply could not be pure. "
            "Hold it in an attribute of a Module."
        )

    def outline(self, cell: Cell) -> Outline:
        return self.values[cell] if cell in self.values else self.fetch(cell)


def _values(named: Mapping[str, Handle]) -> Arrays:
    return {path: handle.value for path, handle in named.items()}


def _cells(named: Mapping[str, Handle], arrays: Arrays, title: str) -> dict[Cell, Contents]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"{title} must be the dict that fl.functional gave; got {arrays!r}.")
    if differing := sorted(named.keys() ^ arrays.keys()):
        raise ValueError(f"{title} differs from what fl.functional gave in {', '.join(differing)}.")
    cells: dict[Cell, Contents] = {}
    for path, handle in named.items():
        array = as_array(arrays[path])
        if array.shape != handle.shape:
            raise ValueError(f"{path} must have the shape {handle.shape}; got {array.shape}.")
        cells[handle.base] = array if handle is handle.base else array.T
    return cells

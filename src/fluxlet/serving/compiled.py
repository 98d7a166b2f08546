"""`fl.inference`, and what it does in each trace."""

import functools
import threading
from typing import Self

import jax
import numpy as np
from jax.typing import DTypeLike

from fluxlet._jax_internals import EAGER, current_trace, evaluate_part
from fluxlet.core import Jit, Param, as_array, eagerly
from fluxlet.core.arrays import is_wide, type_of
from fluxlet.core.handles import frames
from fluxlet.core.model.module import is_reference
from fluxlet.core.rewriting.operation import keeping_operations
from fluxlet.core.tracing.packing import pack
from fluxlet.core.types import Function
from fluxlet.serving.constants import Store
from fluxlet.serving.folding import fold
from fluxlet.serving.program import Program
from fluxlet.serving.snapshot import Snapshot
from fluxlet.train.step import compute_dtype
from fluxlet.tree import Tree


def inference(model: Function, *, precision: str | None = None) -> "Inference":
    """`model` compiled in test mode over a snapshot of its weights, which it prepares only once.

    Later training or edits of `model` do not change the result. Arguments are as for `fl.jit`,
    except that they may not hold Modules or handles. A model that writes to a Buffer is refused.

    Args:
        model: A model, a method of one, or a function that calls one.
        precision: `"bf16"` or `"f16"` reads the Params in half precision, as a Trainer does.

    ```pycon
    >>> model = nn.Dense(2, 1, init=nn.init.zeros)
    >>> predict = fl.inference(model)
    >>> model.bias.set_value([5.0])
    >>> predict(jnp.ones((1, 2))).item()
    0.0

    ```
    """
    return Inference(model, precision)


class Inference:
    """A compiled snapshot of a model, as `fl.inference` returns it."""

    def __init__(self, model: Function, precision: str | None) -> None:
        if not callable(model):
            raise TypeError(f"Expected a function or a model; got a {type(model).__name__}.")
        if frames.current_frame() or current_trace() is not EAGER:
            raise ValueError(
                "fl.inference cannot take its snapshot inside a transform, where weights have no "
                "values. Call it outside; its result can be used inside."
            )
        dtype, self._precision = compute_dtype(precision), precision
        self._name = getattr(model, "__name__", type(model).__name__)
        self._snapshot = Snapshot(model)
        # A compiled function takes NumPy's floats as float64 if it can reach such a Param.
        is_float64 = any(isinstance(c, Param) and is_wide(c) for c in self._snapshot.arrays)
        float64_marker = Param(as_array(np.zeros(()), np.float64)) if is_float64 else None
        run = functools.partial(_Compiler(self._snapshot, dtype).run, float64_marker)
        self._compiled = Jit(run, name=self._name)

    def __call__(self, /, *args: object, **kwargs: object) -> Tree:
        return self._compiled(*args, **kwargs)

    @property
    def compilations(self) -> int:
        """The number of programs made so far: one for each kind of arguments."""
        return self._compiled.compilations

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """JAX's lowering of the program for these arguments, which is not run."""
        return self._compiled.lower(*args, **kwargs)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        precision = f", precision={self._precision!r}" if self._precision else ""
        return f"inference({self._name}{precision})"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Only the weights are kept, since their packing depends on the processor."""
        if not self._snapshot.is_whole:
            raise TypeError(
                f"{self!r} cannot be pickled, because it reaches weights through a function or a "
                "plain object. Save the model, and call fl.inference after loading it."
            )
        return Inference, (self._snapshot.model, self._precision)


class _Compiler:
    """`fl.jit` does not look inside this, so no edit can outdate a program."""

    def __init__(self, snapshot: Snapshot, dtype: DTypeLike | None) -> None:
        self._snapshot, self._dtype = snapshot, dtype
        self._store, self._lock = Store(), threading.RLock()

    def run(self, _float64_marker: Param | None, /, *args: object, **kwargs: object) -> Tree:
        arrays, arguments = pack((args, kwargs))
        for value in filter(is_reference, arguments.others):
            raise TypeError(
                f"The result of fl.inference takes arrays, but got a {type(value).__name__}. "
                "Use fl.jit to pass a model or a cache, or fl.generate to generate text."
            )
        kinds = list(map(type_of, arrays))
        with eagerly(), self._lock:
            staged = self._snapshot.stage(arguments, kinds, self._dtype)
            known = list(map(self._snapshot.array_of, staged.reads))
            pairs = zip(staged.reads, known, strict=True)
            types = [type_of(frames.outline(cell) if x is None else x) for cell, x in pairs]
            with keeping_operations():
                closed = jax.make_jaxpr(staged.pure)(kinds, types)
            inputs, reads = closed.jaxpr.invars[: len(kinds)], closed.jaxpr.invars[len(kinds) :]
            weights = {v: x for v, x in zip(reads, known, strict=True) if x is not None}
            program = Program(closed, weights)
            with keeping_operations(False):
                fold(program)
                equations, cells = self._store.split(program)
        streams = {v: cell for v, cell in zip(reads, staged.reads, strict=True) if v not in weights}
        values = dict(zip(inputs, arrays, strict=True))
        values |= {value: frames.read(cell) for value, cell in (cells | streams).items()}
        outputs = evaluate_part(program.jaxpr, equations, values, program.outputs)
        count = len(outputs) - len(staged.writes)
        frames.write(dict(zip(staged.writes, outputs[count:], strict=True)))
        return staged.packing.unpack(outputs[:count])

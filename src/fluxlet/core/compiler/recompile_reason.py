"""Saying why a function had to be compiled again."""

from collections.abc import Sequence

import jax
import numpy as np

from fluxlet.core.compiler.program import Program
from fluxlet.core.handles.frames import Cell
from fluxlet.core.model.printing import value_text
from fluxlet.core.tracing.dependencies import Watch
from fluxlet.core.tracing.staging import Signature, signature
from fluxlet.core.tracing.tokens import Same, Token
from fluxlet.core.types import ArraySignature
from fluxlet.tree.traversal import SCALARS


def reason(tokens: list[Token], program: Program, watch: Watch) -> str:
    """What differs between `watch` and the `tokens` for which `program` was traced."""
    if change := _token_change(watch, tokens):
        return change
    cells = program.cells_in(watch)
    if cells is None:
        return "it was given other Params or Buffers"
    change = _cell_change(cells, program.assumed, watch) or _token_change(
        *program.unreached_change()
    )
    return change or "it changes a mode, a freeze flag or an attribute of a Module"


def _token_change(watch: Watch, before: list[Token]) -> str | None:
    for position, (old, new) in enumerate(zip(before, watch.tokens, strict=False)):
        if old != new:
            name = watch.label(position)
            if old[0] is new[0] and len(old) == 3 and old[1] == new[1]:
                return f"the mode of {name} changed"
            return _sentence(name, _token_text(old), _token_text(new))
    return None


def _cell_change(cells: Sequence[Cell], assumed: Sequence[Signature], watch: Watch) -> str | None:
    for cell, old in zip(cells, assumed, strict=True):
        new = signature(cell)
        if new != old:
            position = watch.position(cell)
            name = repr(cell) if position is None else watch.label(position)
            if new[0] == old[0]:
                return f"{name} was frozen, unfrozen or given to an optimiser"
            return _sentence(name, _array_text(old[0]), _array_text(new[0]))
    return None


def _sentence(name: str, old: str, new: str) -> str:
    return f"{name} changed" if old == new else f"{name} changed from {old} to {new}"


def _token_text(token: Token) -> str:
    kind, value, *_ = token
    if kind is jax.Array:
        return _array_text(value)
    if kind == "again":
        return "a tie"
    if isinstance(value, Same):
        return value_text(value.target)
    if kind is float:
        return value
    if kind is np.ndarray:
        return f"{value[1]}{list(value[0])}"
    if isinstance(value, range):
        return f"a {kind.__name__} of {len(value)}"
    return value_text(value) if kind in SCALARS else f"a {kind.__name__}"


def _array_text(described: ArraySignature | None) -> str:
    if described is None:
        return "None"
    shape, dtype, weak, sharding = described
    text = f"a Python {dtype}" if weak and not shape else f"{dtype}{list(shape)}"
    return text if sharding is None else f"{text} on {sharding}"

"""Frames that change what handles read or write as, without a transform of their own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from fluxlet.core.arrays import type_of
from fluxlet.core.handles import frames
from fluxlet.core.handles.frames import Cell, Frame
from fluxlet.core.handles.param import Param
from fluxlet.core.handles.random import RandomStream
from fluxlet.core.types import Contents, Operand, Outline

BEFORE_CAST = "fluxlet_param"


class held_writes(Frame):
    """A `with` block whose writes are seen inside it, and outside only after `commit`."""

    def commit(self, where: Operand | None = None) -> None:
        """Apply the writes; if the scalar `where` is false, only those to random state."""
        frames.write({cell: _chosen(cell, new, where) for cell, new in self.written.items()})


class params_as(Frame):
    """A `with` block in which floating Params read as `then(value.astype(dtype))`.

    Either may be None. Gradients keep the dtypes of the Params themselves. If `marked`, each
    cast's operand has the name `BEFORE_CAST`, by which a rewrite rule knows it.
    """

    def __init__(
        self,
        dtype: DTypeLike | None,
        then: Callable[[jax.Array], jax.Array] | None = None,
        *,
        marked: bool = False,
    ) -> None:
        super().__init__()
        self.dtype, self.then, self.marked = dtype, then, marked

    def fetch(self, cell: Cell) -> Contents:
        value = super().fetch(cell)
        if self.dtype is not None and _is_cast(cell, value):
            named = checkpoint_name(value, BEFORE_CAST) if self.marked else value
            value = named.astype(self.dtype)
        return self.then(value) if self.then and isinstance(cell, Param) else value

    def outline(self, cell: Cell) -> Outline:
        like = super().outline(cell)
        if self.dtype is None or not _is_cast(cell, like):
            return like
        return type_of(like).update(dtype=jnp.dtype(self.dtype))

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if error[0] is None:
            frames.write({cell: _restored(cell, new) for cell, new in self.written.items()})


def _is_cast(cell: Cell, like: Outline) -> bool:
    return (
        isinstance(cell, Param)
        and not cell.full_precision
        and jnp.issubdtype(like.dtype, jnp.floating)
    )


def _restored(cell: Cell, new: Contents) -> Contents:
    return new.astype(frames.outline(cell).dtype) if _is_cast(cell, new) else new


def _chosen(cell: Cell, new: Contents, where: Operand | None) -> Contents:
    if where is None or new is None or isinstance(cell, RandomStream):
        return new
    old = frames.read(cell)
    return jnp.where(where, new, jnp.zeros_like(new) if old is None else old)

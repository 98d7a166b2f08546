"""Keeping a batch's columns of text out of the compiled step, unless the loss reads them.

Text is static, so each new column would compile the step again. The step gets a `Withheld` in its
place, and the loss a stand-in; if the loss touches that, the step is called again with the text.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

import numpy as np

from fluxlet.core import Jit
from fluxlet.data.collate import FieldPath, is_text
from fluxlet.train.batch_arguments import JAX_TYPES, Arguments, Withheld, is_jax_array, parts_of
from fluxlet.tree import Tree, isleaf

_NOT_NUMBERS = "OSUTMm"  # Objects, text, dates and durations.


class BatchJit(Jit):
    """A compiled function of a batch, which calls the loss inside `standing_in`."""

    _read: frozenset[FieldPath] = frozenset()

    def __call__(self, /, *batch: object, **options: object) -> Tree:
        if not _holds_text(batch):
            return Jit.__call__(self, *batch, **options)
        return self.with_needed_text(partial(Jit.__call__, self, **options), batch)

    def with_needed_text(self, trace: Callable[..., Tree], batch: Arguments) -> Tree:
        """`trace(*batch)`, which traces this function, with only the text that the loss reads."""
        read = self._read
        while True:
            try:
                result = trace(*_withheld(batch, read))
            except _TextNeeded as needed:
                read |= needed.paths
            else:
                self._read = read  # Only now: a loss that fails for another reason proves nothing.
                return result


@contextmanager
def standing_in(batch: Arguments) -> Iterator[Arguments]:
    """`batch` for the loss, with a stand-in for each column that was withheld."""
    withheld: list[FieldPath] = []
    touched: list[FieldPath] = []

    def stand_in(node: Tree, path: FieldPath) -> Tree:
        if not isinstance(node, Withheld):
            return node
        withheld.append(path)
        return _stand_in(node.length, lambda: touched.append(path))

    try:
        yield _replaced(stand_in, batch)
    except Exception:
        if not withheld:
            raise
        # A function written in C may refuse a stand-in without touching it.
        raise _TextNeeded(touched or withheld) from None
    if touched:  # The loss caught the stand-in's error.
        raise _TextNeeded(touched)


class _TextNeeded(Exception):
    def __init__(self, paths: Iterable[FieldPath]) -> None:
        self.paths = frozenset(paths)


def _stand_in(length: int, report: Callable[[], None]) -> object:
    """An object that has a length, and reports and refuses every other use."""

    def refuse(*_: object) -> NoReturn:
        report()
        raise TypeError("a Trainer passes a column of text only once the loss has read it")

    uses = "getattribute getitem iter contains eq ne lt le gt ge hash repr str format add radd mul"
    methods = {f"__{use}__": refuse for use in uses.split()}
    return type("UnreadText", (), methods | {"__len__": lambda _: length})()


def _holds_text(values: Iterable[Tree]) -> bool:
    """A quick test, since it runs at every step."""
    for x in values:
        if type(x) in JAX_TYPES:
            continue
        if isinstance(x, np.ndarray):
            if x.dtype.kind in _NOT_NUMBERS:
                return True
        elif isleaf(x):
            if not is_jax_array(x) and isinstance(x, (str, bytes)):
                return True
        elif type(x) is dict:
            if _holds_text(x.values()):
                return True
        elif (parts := parts_of(x)) and _holds_text(parts.values):
            return True
    return False


def _withheld(batch: Arguments, read: Collection[FieldPath]) -> Arguments:
    def withhold(node: Tree, path: FieldPath) -> Tree:
        return Withheld(node) if path and path not in read and _is_column(node) else node

    return _replaced(withhold, batch)


def _is_column(node: Tree) -> bool:
    if isinstance(node, np.ndarray):
        return node.ndim > 0 and node.dtype.kind in _NOT_NUMBERS
    return type(node) in (list, tuple) and is_text(list(node))


def _replaced(f: Callable[[Tree, FieldPath], Tree], node: Tree, path: FieldPath = ()) -> Tree:
    """`node`, with the outermost parts that `f` changes changed; the rest are the same objects."""
    if (new := f(node, path)) is not node or not (parts := parts_of(node)):
        return new
    pairs = zip(parts.keys, parts.values, strict=True)
    values = [_replaced(f, value, (*path, key)) for key, value in pairs]
    return node if list(map(id, values)) == list(map(id, parts.values)) else parts.build(values)

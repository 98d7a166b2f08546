"""Telling in microseconds that no container has been edited."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import call, is_
from typing import TypeVar

import numpy as np

Result = TypeVar("Result")

_BOUNDARY = (object(),)

ABSENT = object()
"""What a getter gives for a variable or attribute that does not exist."""


class Snapshot:
    """What some live collections hold, and what some getters return, compared by identity."""

    def __init__(self) -> None:
        self._collections: list[Iterable[object]] = []
        self._getters: list[Callable[[], object]] = []
        self._items: list[object] = []
        self._results: list[object] = []
        self._contents: list[tuple[np.ndarray, bytes]] = []

    def add(self, collection: Iterable[object]) -> None:
        """Watch a list, a set or a view of a dict."""
        # The boundary shows a change of length, and an item that has moved to the next list.
        self._collections += (collection, _BOUNDARY)
        self._items += (*collection, *_BOUNDARY)

    def get(self, getter: Callable[[], Result]) -> Result:
        """Watch the result of `getter`, and return it."""
        result = getter()
        self._getters.append(getter)
        self._results.append(result)
        return result

    def contents(self, array: np.ndarray) -> bytes:
        """Watch the bytes of `array`, and return them."""
        self._contents.append((array, array.tobytes()))
        return self._contents[-1][1]

    def extend(self, other: "Snapshot") -> None:
        self._collections += other._collections
        self._items += other._items
        self._getters += other._getters
        self._results += other._results
        self._contents += other._contents

    def intact(self) -> bool:
        for array, contents in self._contents:
            if array.tobytes() != contents:
                return False
        try:
            return all(map(is_, chain.from_iterable(self._collections), self._items)) and all(
                map(is_, map(call, self._getters), self._results)
            )
        except (ValueError, ReferenceError):  # A closed-over variable or a Module is gone.
            return False

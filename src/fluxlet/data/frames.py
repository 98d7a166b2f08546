"""Data frames and their columns as arrays."""

from typing import Any, TypeAlias

import numpy as np

Frame: TypeAlias = Any
"""Anything with `to_numpy`, such as a pandas `DataFrame` or `Series`."""

_NUMBERS = "biuf"


def frame_as_array(frame: Frame) -> np.ndarray:
    """The rows of `frame`: as numbers, with NaN for the missing, if every column holds numbers."""
    array = frame.to_numpy()
    # pandas gives objects for booleans beside numbers, and for its nullable dtypes.
    if array.dtype != object or not hasattr(frame, "iloc"):
        return array
    columns = [_column(c) for _, c in frame.items()] if array.ndim == 2 else [_column(frame)]
    if not columns or any(column.dtype.kind not in _NUMBERS for column in columns):
        return array
    return np.stack(columns, axis=1).reshape(array.shape)


def _column(column: Frame) -> np.ndarray:
    if column.dtype == object:  # As a CSV file's booleans are, if some are missing.
        column = column.convert_dtypes()
    array = column.to_numpy()
    if array.dtype == object and column.dtype.kind in _NUMBERS:
        return column.to_numpy(np.float64, na_value=np.nan)
    return array

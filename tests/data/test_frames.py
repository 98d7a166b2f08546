import numpy as np
import pandas as pd
import pytest

from fluxlet import data

COLUMNS = {
    "boolean": ([True, False], [1, 0]),
    "nullable boolean": (pd.array([True, None], "boolean"), [1, np.nan]),
    "nullable integer": (pd.array([None, 3], "Int64"), [np.nan, 3]),
    "nullable with none missing": (pd.array([2, 3], "Int8"), [2, 3]),
    "nullable float": (pd.array([0.25, None], "Float32"), [0.25, np.nan]),
    "booleans as read from a file": (np.array([np.nan, True], object), [np.nan, 1]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_columns_of_any_numeric_kind_make_an_array_of_numbers(name):
    column, expected = COLUMNS[name]
    frame = pd.DataFrame({"x": [0.5, 1.5], "y": column}, index=[7, 3])
    ((rows, alone),) = data.DataLoader((frame, frame["y"]), 2)
    assert (rows.dtype.kind, alone.dtype.kind in "bif") == ("f", True)
    np.testing.assert_array_equal(rows, np.transpose([[0.5, 1.5], expected]))
    np.testing.assert_array_equal(alone, expected)
    np.testing.assert_array_equal(data.split_obs(frame, 1)[1], rows[1:])


def test_a_frame_with_text_is_refused_with_the_way_to_batch_it():
    frame = pd.DataFrame({"x": [0.5, 1.5], "digits": ["1", "2"]})
    with pytest.raises(ValueError, match=r"dict\(frame\)"):
        list(data.DataLoader(frame, 2))
    (batch,) = data.DataLoader(dict(frame), 2)
    assert (batch["x"].tolist(), batch["digits"]) == ([0.5, 1.5], ["1", "2"])

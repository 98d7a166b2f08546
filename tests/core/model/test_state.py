import numpy as np
import pytest

import fluxlet as fl
from tests.core.models import Counter, Linear, Stack, X, values
from tests.oracle import assert_close


def test_load_state_lists_every_problem_and_changes_nothing():
    model = Stack(Linear(), Linear(), Counter())
    before, state = values(model), fl.state(Stack(Linear(seed=1), Linear(3, 2), abs, Counter()))
    with pytest.raises(ValueError, match="does not fit") as caught:
        fl.load_state(model, state)
    for line in ("missing: layers.2.calls", "extra: layers.3.calls", "mismatched: layers.1.bias"):
        assert line in str(caught.value)
    with pytest.raises(ValueError, match="mismatched"):
        fl.load_state(model, state, strict=False)
    np.testing.assert_equal(values(model), before)
    fl.load_state(model, {"layers.2.calls": 4, "other": 1}, strict=False)
    assert int(model.layers[2].calls) == 4


def test_either_name_fills_a_tie_and_both_must_agree():
    p = fl.Param(np.zeros((4, 3)))
    tree = {"decoder": p.T, "encoder": p}
    assert list(fl.state(tree)) == ["encoder"]
    fl.load_state(tree, {"decoder": X.T})
    assert_close(p, X)
    fl.load_state(tree, {"decoder": 2 * X.T, "encoder": 2 * X})
    with pytest.raises(ValueError, match="decoder and encoder are tied"):
        fl.load_state(tree, {"decoder": X.T, "encoder": 3 * X})
    assert_close(p, 2 * X)

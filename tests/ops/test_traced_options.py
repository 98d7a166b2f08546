import numpy as np
import pytest

import fluxlet as fl
from fluxlet import losses, ops


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("dropout", lambda x, number: ops.attention(x, x, x, dropout=number)),
        ("scale", lambda x, number: ops.upsample(x, (1, number))),
        ("p", lambda x, number: losses.triplet(x, x, x, p=number)),
    ],
)
def test_an_option_that_cannot_be_traced_says_so(name, call):
    with pytest.raises(TypeError, match=f"must know its {name} to compile.*Close over"):
        fl.jit(call)(np.ones((1, 2, 2, 2)), 0.5)

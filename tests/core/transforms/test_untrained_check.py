import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from fluxlet.core import untrained
from tests.core.models import Linear, X


def test_what_will_not_train_is_listed():
    class Box:
        def __init__(self):
            self.layers = [Linear()]

    model = Linear()
    model.table, model.ids, model.pool, model.box = X, np.arange(3), {Linear()}, Box()
    hidden, teacher = Linear(), fl.freeze(Linear())
    model.calls = [lambda x: hidden(x), lambda x: teacher(x), hidden.__call__, jnp.tanh]
    assert list(untrained(model)) == ["table", "pool", "box", "calls.0", "calls.2"]
    assert list(fl.state(model)) == ["weight", "bias"]

import jax.numpy as jnp
import numpy as np

import fluxlet as fl
from fluxlet.core import held_writes, params_as
from tests.core.models import (
    Counter,
    Linear,
    X,
    jax_gradients,
    total,
)
from tests.oracle import assert_close


def test_params_can_be_seen_in_half_precision():
    model = Linear()

    def loss(model):
        with params_as(jnp.bfloat16):
            assert model.weight.dtype == model.weight.value.dtype == jnp.bfloat16
            return total(model, X.astype(jnp.bfloat16))

    grad = fl.gradient(loss, model)["weight"]
    assert grad.dtype == np.float32
    assert_close(grad, jax_gradients(model)[0], tolerance=0.05)


def test_held_writes_are_kept_only_where_asked():
    counter = Counter()

    @fl.jit
    def step(keep):
        with held_writes() as writes:
            fl.gradient(lambda x: counter(x), 1.0, training=True)
        writes.commit(where=keep)

    for keep in (True, False, True):
        step(np.array(keep))
    assert int(counter.calls) == 2

import jax
import pytest

import fluxlet as fl
from fluxlet import optim
from tests.core.models import Linear, Stack, X, total
from tests.oracle import assert_close


class Remembering(Linear):
    def __call__(self, x):
        self.last = super().__call__(x)
        return self.last


class Appending(Linear):
    def __call__(self, x):
        self.last.append(super().__call__(x))
        return self.last[-1]


RUNS = {
    "jit": lambda model: fl.jit(model)(X),
    "gradient": lambda model: fl.gradient(total, model, X),
    "backward": lambda model: fl.backward(total, model, X),
    "step": lambda model: fl.Trainer(model, total, optim.Descent()).step(X),
    "evaluate": lambda model: fl.Trainer(model, total, optim.Descent()).evaluate([(X,)]),
    "vmap": lambda model: fl.vmap(model)(X),
    "scan": lambda model: fl.scan(lambda _, x: (None, model(x)), None, X),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("kind", [Remembering, Appending])
def test_a_traced_value_stored_in_a_layer_is_refused_and_taken_out(run, kind):
    layer = kind()
    layer.last = []
    with pytest.raises(ValueError, match=r"stored a traced value in .*last.*fl\.Buffer"):
        run(Stack(layer))
    assert layer.last == []


def test_a_layer_made_and_dropped_inside_a_gradient_may_hold_traced_values():
    model = Stack(Remembering())
    grads = fl.gradient(lambda model: total(fl.fmap(lambda w: w * 1, model), X), model)
    assert_close(grads["layers.0.bias"], fl.gradient(total, Linear(), X)["bias"])


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x], ids=["computed with", "returned"])
def test_a_value_left_behind_by_an_earlier_compilation_is_named(use, compiled):
    kept = []
    fl.jit(lambda x: kept.append(x * 2))(1.0)
    run = compiled(lambda model: use(kept[0]) + 0 * model.bias.sum(), Linear())
    with pytest.raises(jax.errors.UnexpectedTracerError, match=r"kept\.0, a placeholder"):
        run()

import numpy as np
import pytest

import fluxlet as fl
from fluxlet import nn, optim
from tests.core.models import Counter, Linear, Stack, X, total
from tests.oracle import assert_close


def saliency(model, **options):
    return fl.gradient(lambda x: (model(x) ** 3).sum(), X, **options)


ROUTES = {
    "eager": lambda model: lambda: saliency(model),
    "inside jit": lambda model: fl.jit(lambda: saliency(model)),
    "around jit": lambda model: lambda inner=fl.jit(model): saliency(inner),  # noqa: B008
    "nested": lambda model: lambda: fl.gradient(lambda s: s * saliency(model).sum(), 1.0),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_a_gradient_that_trains_no_param_stores_no_statistic(route):
    model = Stack(nn.BatchNorm(3), Counter())
    run = route(model)
    with pytest.warns(UserWarning, match=r"BatchNorm at layers\.0 of a Stack.*training=False"):
        run(), run()
    assert (model.layers[0].mean.value.tolist(), int(model.layers[1].calls)) == ([0, 0, 0], 0)


def test_statistics_are_stored_if_training_is_asked_for_or_a_param_trains_outside():
    model = Stack(Counter(), Linear())
    saliency(model, training=False)
    saliency(model, training=True)
    fl.gradient(lambda model: saliency(model).sum(), model)
    saliency(fl.trainmode(model))
    assert int(model.layers[0].calls) == 3


def distil(teacher):
    return lambda student, x: ((student(x) - teacher(x)) ** 2).mean()


@pytest.mark.parametrize(
    "run",
    [
        lambda loss, student: fl.gradient(loss, student, X),
        lambda loss, student: fl.gradient(lambda: loss(student, X), fl.params(student)),
        lambda loss, student: fl.Trainer(student, loss, optim.Descent()).step(X),
    ],
    ids=["tree", "params", "Trainer"],
)
def test_a_teacher_that_drops_out_is_named_unless_it_is_pinned(run):
    teacher = fl.freeze(nn.Chain(Linear(), nn.Dropout()))
    student = Stack(nn.Dropout(), Linear())
    with pytest.warns(
        UserWarning, match=r": Dropout at layers\.1 of a Chain\. .*fl\.testmode"
    ) as w:
        run(distil(teacher), student)
    assert len(w) == 1
    run(distil(fl.testmode(teacher)), student)


def test_a_teacher_that_no_mode_affects_is_no_cause_for_a_warning():
    teacher, student = nn.Chain(fl.freeze(nn.BatchNorm(3, eps=0.0)), nn.Dropout(0.0)), Linear()
    expected = fl.gradient(distil(lambda x: x), student, X)["bias"]
    assert_close(fl.gradient(distil(teacher), student, X)["bias"], expected)


def test_a_critic_trains_quietly_when_training_is_given():
    critic = Counter()
    fl.gradient(lambda model: critic(model(X)).sum(), Linear(), training=True)
    assert int(critic.calls) == 1


def test_a_copy_that_the_loss_makes_of_its_model_is_no_stray():
    model = Stack(nn.Dropout(1.0), Linear())
    grads = fl.gradient(lambda model: total(fl.fmap(lambda w: w * 1, model), X), model)
    assert not np.any(grads["layers.1.weight"])


def test_an_average_is_in_test_mode_unless_it_is_pinned_otherwise():
    model = Stack(Counter(), Linear())
    teacher = optim.EMA(model).model
    fl.gradient(distil(teacher), model, X)
    assert (int(model.layers[0].calls), int(teacher.layers[0].calls)) == (1, 0)
    fl.gradient(distil(fl.trainmode(teacher)), model, X)
    assert int(teacher.layers[0].calls) == 1
